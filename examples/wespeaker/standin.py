"""Writes a correct fp32 model that turns any number of frames into one embedding."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
shapes = {"w_conv1": (64, 80, 3), "w_conv2": (64, 64, 3), "w_head": (64, 64)}
weights = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()}

model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
standin (float[1, 80, frames] features) => (float[1, 64] embedding) {
    conv1 = Conv(features, w_conv1)
    relu1 = Relu(conv1)
    conv2 = Conv(relu1, w_conv2)
    relu2 = Relu(conv2)
    pool = ReduceMean<axes = [2], keepdims = 0>(relu2)
    embedding = Gemm(pool, w_head)
}""")
model.graph.initializer.extend(onnx.numpy_helper.from_array(a.astype(np.float32), name) for name, a in weights.items())
for node in model.graph.node:
    node.name = node.output[0]
onnx.save(model, "model.onnx")

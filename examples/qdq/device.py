"""A simulated device: device.py MODEL.onnx INPUTS.npz OUTPUTS.npz.

It dequantizes the last layer's weights with one scale, where the model has one for each channel.
"""

import sys

import numpy as np
import onnx
import onnxruntime

model = onnx.load(sys.argv[1])
weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
for node in model.graph.node:
    if node.name == "w2_dq":
        scales = weights[node.input[1]]
        node.input[1] = "first_scale"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full_like(scales, scales[0]), "first_scale"))
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **{output.name: array for output, array in zip(model.graph.output, outputs, strict=True)})

"""Writes an fp32 model with a cube long before its Softmax, and an input."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
weights = {name: rng.normal(0, 32**-0.5, (32, 32)) for name in ("w_embed", "w_query", "w_score", "w_mask")}
weights |= {"three": np.array(3), "damping": np.array(1e-4)}

model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
standin (float[16, 32] points) => (float[16, 32] mask) {
    embed = Gemm(points, w_embed)
    cube = Pow(embed, three)
    damped = Mul(cube, damping)
    query = MatMul(damped, w_query)
    score = MatMul(query, w_score)
    softmax = Softmax(score)
    root = Sqrt(softmax)
    mask_head = Gemm(root, w_mask)
    mask = Tanh(mask_head)
}""")
model.graph.initializer.extend(onnx.numpy_helper.from_array(a.astype(np.float32), name) for name, a in weights.items())
for node in model.graph.node:
    node.name = node.output[0]
onnx.save(model, "model.onnx")
np.save("points.npy", rng.normal(0, 16, (16, 32)).astype(np.float32))

"""Writes an fp16 model with a few very large activations, an input, and the output of a simulated engine."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
tokens = rng.normal(0, 3, (2, 16, 64)).astype(np.float16)
weights = {name: rng.normal(0, 1 / 8, (64, 64)) for name in ("w_embed", "w_mlp", "w_head")}
weights |= {"position": np.zeros((16, 64)), "two": np.array(2), "epsilon": np.array(1e-5)}
weights["position"][:3, 5] = 400

model = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
standin (float16[batch, 16, 64] tokens) => (float16[batch, 16, 64] features) {
    embed = MatMul(tokens, w_embed)
    stream = Add(embed, position)
    norm_square = Pow(stream, two)
    norm_mean = ReduceMean<axes = [-1]>(norm_square)
    norm_guard = Add(norm_mean, epsilon)
    norm_root = Sqrt(norm_guard)
    norm = Div(stream, norm_root)
    mlp = MatMul(norm, w_mlp)
    relu = Relu(mlp)
    features = MatMul(relu, w_head)
}""")
model.graph.initializer.extend(onnx.numpy_helper.from_array(a.astype(np.float16), name) for name, a in weights.items())
for node in model.graph.node:
    node.name = node.output[0]
onnx.save(model, "model.onnx")
np.save("input.npy", tokens)


def quantize_int8(array):
    """trtexec's range where there is no calibration."""
    return np.rint(np.clip(array, -4, 4) * 127 / 4) * 4 / 127


# This engine keeps the norm in fp32, and runs the first two products in int8.
stream = quantize_int8(tokens.astype(np.float32)) @ weights["w_embed"] + weights["position"]
norm = stream / np.sqrt(np.mean(stream**2, axis=-1, keepdims=True) + 1e-5)
np.save("engine.npy", (np.maximum(quantize_int8(norm) @ weights["w_mlp"], 0) @ weights["w_head"]).astype(np.float16))

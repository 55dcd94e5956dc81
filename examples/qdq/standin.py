"""Writes an fp32 model, its int8 Q/DQ form with one scale that is far too small, and an input."""

import numpy as np
import onnx

rng = np.random.default_rng(0)
x = rng.normal(0, 1, (32, 64)).astype(np.float32)
np.save("x.npy", x)

source_body, quantized_body, constants = "", "", {"zero": np.int8(0), "zeros": np.zeros(64, np.int8)}
for n in range(3):
    weight = (rng.normal(0, 1 / 8, (64, 64)) * rng.uniform(0.5, 2, 64)).astype(np.float32)
    constants[f"w{n}"], constants[f"w{n}_scale"] = weight, np.abs(weight).max(axis=0) / np.float32(127)
    constants[f"x{n}_scale"] = np.abs(x).max() / np.float32(127 * 10 if n == 1 else 127)
    x = np.maximum(x @ weight, 0)
    source_body += f"layer{n} = MatMul(x{n}, w{n})  x{n + 1} = Relu(layer{n}) "
    quantized_body += f"""
        x{n}_q = QuantizeLinear(x{n}, x{n}_scale, zero)
        x{n}_dq = DequantizeLinear(x{n}_q, x{n}_scale, zero)
        w{n}_q = QuantizeLinear<axis = 1>(w{n}, w{n}_scale, zeros)
        w{n}_dq = DequantizeLinear<axis = 1>(w{n}_q, w{n}_scale, zeros)
        layer{n} = MatMul(x{n}_dq, w{n}_dq)
        x{n + 1} = Relu(layer{n})
    """

for path, body in (("source.onnx", source_body), ("int8.onnx", quantized_body)):
    header = '<ir_version: 8, opset_import: ["": 17]> standin (float[32, 64] x0) => (float[32, 64] x3)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    for node in model.graph.node:
        node.name = node.output[0]
    used = {name for node in model.graph.node for name in node.input} & constants.keys()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(constants[n]), n) for n in sorted(used))
    onnx.save(model, path)

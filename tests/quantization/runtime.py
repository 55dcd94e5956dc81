"""A runtime with one fault in its Q/DQ, made by editing the model: runtime.py FAULT MODEL INPUTS OUTPUTS."""

import sys

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def run(fault, model, feeds):
    weights = {tensor.name: tensor for tensor in model.graph.initializer}

    def edit_weight(name, change):
        weights[name].CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(weights[name]))), name))

    for node in model.graph.node:
        if not node.op_type.endswith("uantizeLinear"):
            continue
        if fault == "refuses" and numpy_helper.to_array(weights[node.input[2]]).any():
            sys.exit(f"[E] {node.name}: Non-zero zero point is not supported.")
        if fault == "ignores":
            edit_weight(node.input[2], lambda zero: np.zeros(zero.shape, np.int8))
        if fault == "one-scale" and node.name == "1/w/DequantizeLinear":
            edit_weight(node.input[1], lambda scale: np.full_like(scale, scale.max()))
        if fault == "ties" and node.op_type == "QuantizeLinear":
            edit_weight(node.input[1], lambda scale: scale * np.float32(1 - 1e-6))
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, dict(feeds))
    return dict(zip((output.name for output in model.graph.output), outputs, strict=True))


if __name__ == "__main__":
    fault, model, inputs, outputs = sys.argv[1:]
    np.savez(outputs, **run(fault, onnx.load(model), np.load(inputs)))

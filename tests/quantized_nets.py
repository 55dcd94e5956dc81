"""A small network with Q/DQ nodes of any type and granularity, beside its fp32 source."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from nets import Net

WIDTH, BLOCK = 64, 16
# The type of the codes, the largest code and the zero point.
TYPES = {
    "int8": (np.int8, 127, 0),
    "uint8": (np.uint8, 127, 128),
    "shifted": (np.int8, 100, 20),
    "fp8": (ml_dtypes.float8_e4m3fn, 448, 0),
    "int4": (ml_dtypes.int4, 7, 0),
}


class ModelPair(NamedTuple):
    model: onnx.ModelProto
    source: onnx.ModelProto
    feeds: dict


def create_quantized_pair(
    activations="int8", weights="int8", per="channel", faulty_scope=None, factor=1.0, folded=True
):
    """Three layers. `faulty_scope` is the scope, such as "1/x" or "1/w", whose scale is multiplied by `factor`.

    With `folded` the file holds the weights' codes, and otherwise their floats behind a QuantizeLinear.
    """
    net, source = Net(opset=21), Net(opset=21)
    values = net.normal(32, WIDTH)
    x, source_x = net.input("x", values), source.input("x", values)

    def add_qdq(scope, tensor, max_abs, kind, fold=False, **attributes):
        dtype, max_code, zero_point = TYPES[kind]
        scale = np.asarray(max_abs / max_code * (factor if scope == faulty_scope else 1), np.float32)
        parameters = scale, np.full(scale.shape, zero_point).astype(dtype)
        if fold:
            steps = tensor / (np.repeat(scale, BLOCK, 0) if per == "block" else scale)
            codes = (np.clip(steps if kind == "fp8" else np.rint(steps), -max_code, max_code) + zero_point).astype(
                dtype
            )
        else:
            codes = net.op(f"{scope}/QuantizeLinear", tensor, *parameters, **attributes)
        return net.op(f"{scope}/DequantizeLinear", codes, *parameters, **attributes)

    for layer in range(3):
        weight = net.normal(WIDTH, WIDTH, std=WIDTH**-0.5)
        max_abs, attributes = {
            "tensor": (abs(weight).max(), {}),
            "channel": (abs(weight).max(0), {"axis": 1}),
            "block": (abs(weight).reshape(-1, BLOCK, WIDTH).max(1), {"axis": 0, "block_size": BLOCK}),
        }[per]
        operand = add_qdq(f"{layer}/x", x, abs(values).max(), activations) if activations else x
        product = net.op(
            f"{layer}/MatMul", operand, add_qdq(f"{layer}/w", weight, max_abs, weights, folded, **attributes)
        )
        x = net.op(f"{layer}/Tanh", product)
        source_x = source.op(f"{layer}/Tanh", source.op(f"{layer}/MatMul", source_x, weight))
        values = np.tanh(values @ weight)
    return ModelPair(net.model(x), source.model(source_x), net.feeds)

"""QuantizeLinear and DequantizeLinear, for every integer and small float type and every granularity."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.ops import QUANTIZER_OPS
from whydiff.graph.quantizers import find_folded_activation, is_shifted
from whydiff.tensors.spec import Array

# trtexec gives every layer's output this range when int8 is on and there is no calibration.
UNCALIBRATED_RANGE = 4.0


@dataclass(frozen=True)
class QuantizationParameters:
    """The values that a quantizer can represent. `scale` and `zero` broadcast against the tensor."""

    dtype: ir.DataType
    scale: Array
    zero: Array

    @property
    def codes(self) -> tuple[float, float]:
        limits = (ml_dtypes.finfo if self.dtype.is_floating_point() else ml_dtypes.iinfo)(self.dtype.numpy())
        return float(limits.min), float(limits.max)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return (self.codes[0] - self.zero) * self.scale, (self.codes[1] - self.zero) * self.scale

    def encode(self, array: Array) -> Array:
        steps = array.astype(np.float32, copy=False) / self.scale
        if self.dtype.is_floating_point():
            return np.asarray(np.clip(steps + self.zero, *self.codes)).astype(self.dtype.numpy()).astype(np.float32)
        return np.asarray(np.clip(np.rint(steps) + self.zero, *self.codes))

    def decode(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.float32, copy=False) - self.zero) * self.scale)

    def remove_rounding(self, array: Array) -> Array:
        """What remains of the quantizer without its rounding and clipping."""
        rectifies, ceiling = find_folded_activation(*self.bounds)
        return np.asarray(np.clip(array, 0, ceiling)) if rectifies else array


def get_code_type(node: ir.Node, operands: Sequence[Any]) -> ir.DataType:
    if node.op_type == "DequantizeLinear":
        return (node.inputs[0] and node.inputs[0].dtype) or ir.DataType.from_numpy(operands[0].dtype)
    if len(operands) > 2 and operands[2] is not None:
        return ir.DataType.from_numpy(operands[2].dtype)
    return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)


def get_parameters(node: ir.Node, operands: Sequence[Any]) -> QuantizationParameters:
    shape, scale = operands[0].shape, operands[1]
    zero = operands[2] if len(operands) > 2 and operands[2] is not None else np.zeros((), np.float32)
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)

    def broadcast(parameter: Array) -> Array:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return np.take(parameter, np.arange(shape[axis]) // block, axis)
        return parameter.reshape([-1 if index == axis % len(shape) else 1 for index in range(len(shape))])

    return QuantizationParameters(get_code_type(node, operands), broadcast(scale), broadcast(zero))


def find_dequantizers(node: ir.Node) -> list[ir.Node]:
    """The nodes that undo this quantizer, if they are all that read it and they agree with each other."""
    if node.op_type != "QuantizeLinear" or node.outputs[0].is_graph_output():
        return []
    uses = list(node.outputs[0].uses())
    if not uses or any(use.node.op_type != "DequantizeLinear" or use.idx for use in uses):
        return []
    first = uses[0].node
    if any(value is not None and value.const_value is None for value in first.inputs[1:]):
        return []
    for use in uses[1:]:
        if len(use.node.inputs) != len(first.inputs) or not all(map(_are_equal, use.node.inputs[1:], first.inputs[1:])):
            return []
    return [use.node for use in uses]


def has_zero_point(node: ir.Node) -> bool:
    """Unsigned codes count too: their range is as asymmetric as that of signed ones with the lowest zero point."""
    if node.op_type not in QUANTIZER_OPS:
        return False
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return is_shifted(node) or (codes is not None and codes.dtype in (ir.DataType.UINT8, ir.DataType.UINT4))


def _are_equal(first: ir.Value | None, second: ir.Value | None) -> bool:
    if first is None or second is None or first.const_value is None or second.const_value is None:
        return first is second
    return np.array_equal(constants.read_tensor(first.const_value), constants.read_tensor(second.const_value))


def quantize_uncalibrated(array: Array, limit: float = UNCALIBRATED_RANGE) -> Array:
    parameters = QuantizationParameters(ir.DataType.INT8, np.asarray(limit / 127, np.float32), np.zeros((), np.float32))
    return parameters.decode(parameters.encode(array))

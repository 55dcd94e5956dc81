"""Small operands for one node, cut from its real ones, on which a slow implementation can run."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from whydiff.emulator.plan import Step
from whydiff.tensors.spec import Array

# Elements per axis. Longer axes keep their length modulo this, and so their remainder under strides of 2, 3, 4 and 6.
AXIS_PERIOD = 12
# Elements. Operands up to this size are not cropped.
MAX_UNCROPPED_SIZE = 2048
# Channels per group, and groups, that a cropped convolution or pooling keeps.
CHANNEL_COUNT = 2
WINDOW_OPS = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"})


def crop_operands(step: Step, operands: Sequence[Any]) -> tuple[bytes, list[Any]]:
    """The node's description and operands. They may not fit together, which the caller finds out by running them."""
    if all(np.size(operand) <= MAX_UNCROPPED_SIZE for operand in operands if isinstance(operand, np.ndarray)):
        return step.description, list(operands)
    if step.op in WINDOW_OPS:
        return _crop_window_op(step, list(operands))
    # A long sum can drift, so reductions keep their longest axis. A Resize keeps the axes that it scales.
    first = operands[0]
    if step.op.startswith("Reduce") or step.op == "CumSum":
        longest_axis = int(np.argmax(first.shape))
        shape = [size if axis == longest_axis else _crop_length(size) for axis, size in enumerate(first.shape)]
        return step.description, [_crop_array(first, shape), *operands[1:]]
    if step.op == "Resize" and first.ndim > 2 and "axes" not in step.node.attributes:
        sizes = [np.r_[1, 1, sizes[2:]] if np.size(sizes) > 2 else sizes for sizes in operands[3:]]
        return step.description, [first[:1, :1], *operands[1:3], *sizes]
    return step.description, [
        _crop_array(operand, map(_crop_length, operand.shape)) if isinstance(operand, np.ndarray) else operand
        for operand in operands
    ]


def _crop_length(length: int) -> int:
    return min(length, AXIS_PERIOD + length % AXIS_PERIOD)


def _crop_array(array: Array, shape: Iterable[int]) -> Array:
    return np.array(array[tuple(map(slice, shape))])


def _crop_window_op(step: Step, operands: list[Any]) -> tuple[bytes, list[Any]]:
    """Keeps two windows per axis and the remainder after the last one, which is where padding rules differ."""
    attributes, image, description = step.node.attributes, operands[0], step.description
    channel_count, rank = CHANNEL_COUNT, image.ndim - 2
    kernel_shape = attributes.get_ints("kernel_shape") or operands[1].shape[2:]
    if step.op.startswith("Conv"):
        weights, group_count = operands[1], attributes.get_int("group", 1)
        kept_groups = min(group_count, CHANNEL_COUNT)
        first_axis, second_axis = min(len(weights) // group_count, CHANNEL_COUNT), min(weights.shape[1], CHANNEL_COUNT)
        inputs, outputs = (second_axis, first_axis) if step.op == "Conv" else (first_axis, second_axis)
        channel_count = kept_groups * inputs
        operands[1] = _crop_array(weights, (kept_groups * first_axis, second_axis))
        operands[2:] = [None if bias is None else bias[: kept_groups * outputs] for bias in operands[2:]]
        graph = onnx.GraphProto.FromString(description)
        for attribute in graph.node[0].attribute:
            if attribute.name == "group":
                attribute.i = kept_groups
        description = graph.SerializeToString()
    strides, dilations = (attributes.get_ints(name) or [1] * rank for name in ("strides", "dilations"))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
    lengths = [
        extent + stride + (length - extent) % stride
        for length, extent, stride in zip(image.shape[2:], extents, strides, strict=True)
    ]
    operands[0] = _crop_array(image, (CHANNEL_COUNT, channel_count, *lengths))
    return description, operands

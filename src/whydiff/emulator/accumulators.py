"""What a sum kept in fp16 adds to a product's error, estimated from a sample of its dot products.

Which terms a kernel adds in which order is not documented, so the estimate is a range. A sum in fp32 adds nothing, one
unbroken chain adds the most, and kernels that split long sums into several chains lie between.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.tensors.spec import Array

ACCUMULATING_OPS = frozenset({"MatMul", "Gemm", "Conv"})
# A tensor core adds this many products exactly before it rounds.
BLOCK = 16
# The longest chain in the likeliest case.
LIKELY_CHAIN = 1024
# Rows of each operand. Their 144 dot products estimate the gain to about 10%.
SAMPLED_ROW_COUNT = 12


def count_terms(node: ir.Node, operands: Sequence[Any]) -> int:
    first, second = operands[:2]
    if node.op_type == "Conv":
        return int(math.prod(second.shape[1:]))
    return int(first.shape[0 if node.attributes.get_int("transA", 0) else -1])


def estimate_error_gain(node: ir.Node, operands: Sequence[Any], chain: int | None = LIKELY_CHAIN) -> float:
    """The error of summing in fp16, in units of the error of rounding the result once."""
    if count_terms(node, operands) <= 2 * BLOCK or not (operands[0].size and operands[1].size):
        return 1.0
    first, second = _sample_operands(node, *operands[:2])
    length = first.shape[1]
    chains = math.ceil(length / (chain or length))
    padding = [(0, 0), (0, -length % (BLOCK * chains))]
    first, second = (np.pad(side, padding).reshape(len(side), -1, BLOCK).transpose(1, 0, 2) for side in (first, second))
    blocks = (first @ second.transpose(0, 2, 1)).astype(np.float64)
    partial = np.cumsum(blocks.reshape(chains, -1, *blocks.shape[1:]), axis=1)
    # A block of zeros leaves the sum as it is. Any other rounds it, by an amount in proportion to its size.
    rounded = np.sum(partial**2 * (blocks != 0).reshape(partial.shape))
    ratio = float(rounded / np.sum(partial[:, -1].sum(axis=0) ** 2))
    return math.sqrt(ratio) if math.isfinite(ratio) and ratio > 1 else 1.0


def _sample_operands(node: ir.Node, first: Array, second: Array) -> tuple[Array, Array]:
    """Some rows of each operand, with the summed axis last."""
    if node.op_type == "Conv":
        window = second.shape[2:]
        image = first[0, : second.shape[1]]
        if any(size < window_size for size, window_size in zip(image.shape[1:], window, strict=True)):
            image = np.pad(image, [(0, 0), *((size // 2, size // 2) for size in window)])
        patches = np.lib.stride_tricks.sliding_window_view(image, window, tuple(range(1, image.ndim)))
        positions: Any = np.unravel_index(
            _select_indices(math.prod(patches.shape[1 : image.ndim])), patches.shape[1 : image.ndim]
        )
        chosen = np.moveaxis(patches[(slice(None), *positions)], 1, 0)
        filters = second[_select_indices(len(second))]
        # Kernels keep channels innermost.
        return tuple(np.moveaxis(side, 1, -1).reshape(len(side), -1) for side in (chosen, filters))  # type: ignore[return-value]
    first = first.T if node.attributes.get_int("transA", 0) else first
    second = second if node.attributes.get_int("transB", 0) or second.ndim == 1 else np.swapaxes(second, -1, -2)
    first, second = (np.atleast_2d(side[(0,) * max(side.ndim - 2, 0)]) for side in (first, second))
    return first[_select_indices(len(first))], second[_select_indices(len(second))]


def _select_indices(count: int) -> Array:
    """Indices that cover a range without following any period in it."""
    return (
        np.arange(count)
        if count <= SAMPLED_ROW_COUNT
        else (np.arange(1, SAMPLED_ROW_COUNT + 1) * 0.6180339887 % 1 * count).astype(int)
    )

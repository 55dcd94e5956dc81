"""Operators computed directly from their definitions, for which ONNX gives no function body."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from whydiff.tensors.spec import Array


def compute_average_pool(node: ir.Node, image: Array, output_shape: Sequence[int]) -> Array | None:
    """A window's part beyond the padding, which `ceil_mode` permits, holds no elements. PyTorch counts the same way."""
    attributes, rank = node.attributes, image.ndim - 2
    if attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    pads = attributes.get_ints("pads") or [0] * (2 * rank)
    strides, dilations = (attributes.get_ints(name) or [1] * rank for name in ("strides", "dilations"))
    extents = [
        (size - 1) * step + 1 for size, step in zip(attributes["kernel_shape"].as_ints(), dilations, strict=True)
    ]
    fill = 0.0 if attributes.get_int("count_include_pad", 0) else np.nan
    padded = np.pad(
        image.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill
    )
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=np.nan)
    windows = sliding_window_view(padded, extents, tuple(range(2, image.ndim)))
    starts = (slice(0, size * stride, stride) for size, stride in zip(output_shape[2:], strides, strict=True))
    index = (slice(None), slice(None), *starts, *(slice(None, None, step) for step in dilations))
    return np.nanmean(windows[index], tuple(range(-rank, 0))).astype(image.dtype)

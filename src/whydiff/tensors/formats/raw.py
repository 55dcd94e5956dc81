"""Headerless bytes, whose type and shape come from elsewhere."""

import math
from pathlib import Path

import numpy as np

from whydiff.errors import TensorError
from whydiff.tensors.dtypes import is_text
from whydiff.tensors.shapes import format_shape
from whydiff.tensors.spec import Array, Shape, TensorSpec

RAW_SUFFIXES = (".bin", ".raw", ".dat")


def infer_shape(count: int, spec: TensorSpec) -> Shape | None:
    """The only shape that `spec` allows for so many values, if there is exactly one."""
    if spec.shape is None:
        return None
    fixed = [axis for axis in spec.shape if isinstance(axis, int)]
    dynamic, unit = len(spec.shape) - len(fixed), math.prod(fixed)
    if count == unit or (dynamic == 1 and unit and count % unit == 0):
        return tuple(axis if isinstance(axis, int) else count // max(unit, 1) for axis in spec.shape)
    return None


def read_raw(path: Path, spec: TensorSpec) -> Array:
    dtype, size = spec.dtype, path.stat().st_size
    if spec.is_sequence or is_text(dtype) or dtype.name.startswith(("int4", "uint4", "float4")):
        raise TensorError("sequences, strings and 4-bit types cannot be read from raw bytes. Save it as .npz.")
    with path.open("rb") as file:
        if file.read(6) == b"\x93NUMPY":
            raise TensorError("it begins with a .npy header, which trtexec would read as data. Rename it to .npy.")
    shape = None if size % dtype.itemsize else infer_shape(size // dtype.itemsize, spec)
    if shape is None or (not size and 0 not in (spec.shape or ())):
        raise TensorError(_describe_size_mismatch(size, spec))
    array = np.fromfile(path, dtype).reshape(shape)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise TensorError("it should be bool, but holds bytes other than 0 and 1. Save it as .npy.")
    return array


def _describe_size_mismatch(size: int, spec: TensorSpec) -> str:
    advice = "Save it as .npy, which records type and shape."
    if not size:
        return "it is empty. Save it again."
    if spec.shape is None:
        return f"raw bytes have no shape, and the model declares none. {advice}"
    expected = f"{spec.dtype} {format_shape(spec.shape)}"
    fixed = [axis for axis in spec.shape if isinstance(axis, int)]
    dynamic, unit = len(spec.shape) - len(fixed), math.prod(fixed) * spec.dtype.itemsize
    if dynamic > 1:
        return f"raw bytes have no shape, and {expected} has {dynamic} dynamic axes, so it is ambiguous. {advice}"
    if not dynamic and size == 2 * unit:
        return (
            f"its {size:,} bytes are exactly twice what {expected} takes, so it holds either a wider type or two "
            f"samples. trtexec 10 and 11 silently read the first half of such a file. {advice}"
        )
    return f"it has {size:,} bytes, but {expected} takes {'a multiple of ' if dynamic else ''}{unit:,}. {advice}"

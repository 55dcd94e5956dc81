"""Element types, and the conversions between them that keep a tensor's meaning."""

from typing import Any

import ml_dtypes
import numpy as np

from whydiff.errors import TensorError
from whydiff.tensors.spec import Array

DType = np.dtype[Any]
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)


def is_extension(dtype: DType) -> bool:
    """Whether the type comes from ml_dtypes, so that numpy alone cannot name it."""
    return dtype.type.__module__ == "ml_dtypes"


def is_integer(dtype: DType) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float", "bfloat"))


def is_text(dtype: DType) -> bool:
    return dtype.kind in "OSUT"


def to_native_order(array: Array) -> Array:
    return np.asarray(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")


def restore_extension_dtype(array: Array, expected_dtype: DType = BFLOAT16) -> Array:
    """Restores the ml_dtypes type of an array that was stored as raw bytes."""
    if array.dtype.type is not np.void or array.dtype.names:
        return array
    if is_extension(expected_dtype) and expected_dtype.itemsize == array.itemsize:
        return array.view(expected_dtype)
    return array.view(BFLOAT16) if array.itemsize == BFLOAT16.itemsize else array


def check_tensor_dtype(array: Array) -> None:
    dtype = array.dtype
    if dtype.kind == "O" and not all(isinstance(item, str | bytes) for item in array.flat):
        raise TensorError("it holds Python objects. Give an array of numbers.")
    if not (is_text(dtype) or is_extension(dtype) or dtype.kind in "biufc"):
        raise TensorError(f"its type {dtype} is not a tensor type. Give a plain array of numbers.")


def to_string_array(array: Array) -> Array:
    items = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
    return np.array(items, dtype=object).reshape(array.shape)


def convert_losslessly(array: Array, dtype: DType) -> Array:
    """The same values in another type. Floats may round; any other change is refused."""
    if is_text(array.dtype) and is_text(dtype):
        return to_string_array(array)
    if array.dtype == dtype:
        return array
    if is_text(array.dtype) or is_text(dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise TensorError(f"it is {array.dtype}, but the model takes {dtype}. Save it in the model's type.")
    wide = array.astype(np.float32) if is_extension(array.dtype) else array
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
        round_trip = result.astype(np.float32) if is_extension(dtype) else result
        if is_integer(dtype):
            lost = (round_trip.astype(wide.dtype) != wide) | ((round_trip < 0) != (wide < 0))
            if wide.dtype.kind == "f":
                # A float out of range can saturate, and then come back unchanged.
                lost |= np.isinf(wide) | (wide.astype(np.float64) >= ml_dtypes.iinfo(dtype).max + 1.0)
        elif dtype.kind == "b" or not (is_float(array.dtype) or array.dtype.kind == "c"):
            lost = round_trip.real.astype(np.float64) != wide
        else:
            lost = np.isfinite(wide) & ~np.isfinite(round_trip)
    if lost.any():
        raise TensorError(
            f"it is {array.dtype} and holds {wide[lost][0]}, which the model's {dtype} cannot hold. "
            "Check that it is the intended tensor, or convert it yourself."
        )
    return result

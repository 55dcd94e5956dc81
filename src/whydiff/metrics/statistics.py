"""Summary statistics of one tensor."""

import math
from typing import Any

import numpy as np

from whydiff.tensors.spec import Array

# Elements. A chunk of this size stays in the CPU's L2 cache.
CHUNK_SIZE = 1 << 16


def flatten_sequence(value: Any) -> Any:
    """Concatenates a sequence's tensors, and returns a tensor unchanged. An empty optional is an empty sequence."""
    if value is None or isinstance(value, list):
        return np.concatenate([np.ravel(item) for item in value]) if value else np.zeros(0, np.float32)
    return value


def is_float_array(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.dtype.kind == "f" or "float" in array.dtype.name)


def compute_max_abs(array: Array) -> float:
    """The largest finite magnitude."""
    if not array.size:
        return 0.0
    max_abs = max(float(array.max()), -float(array.min()))
    return max_abs if math.isfinite(max_abs) else compute_max_abs(array[np.isfinite(array)])


def estimate_rms(array: Array) -> float:
    """The root mean square of the finite values among at most CHUNK_SIZE evenly spaced ones."""
    values = array.reshape(-1)[:: 1 + array.size // CHUNK_SIZE].astype(np.float64)
    values = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


def reshape_to_rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1]) if array.ndim and array.size else array.reshape(1, -1)


def sum_row_squares(array: Array) -> Array:
    rows = reshape_to_rows(array)
    return np.einsum("ij,ij->i", rows, rows).astype(np.float64)

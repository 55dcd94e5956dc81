"""Fixed-size summaries of tensors, which preserve L2 distances and are sensitive to element order (CountSketch)."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from whydiff.tensors import Array

# Buckets. The standard deviation of an estimated distance is 1 / sqrt(2 * BUCKET_COUNT) of it, or 9%.
BUCKET_COUNT = 64
# Elements per chunk. The factor is prime, so that the signs do not repeat with a tensor's rows.
CHUNK_SIZE = BUCKET_COUNT * 1021
# Magnitude from which a value is a mask, such as -inf or fp32's minimum. It counts as its sign, or it would dominate.
MIN_MASK_MAGNITUDE = 1e30


class Sketch(NamedTuple):
    size: int
    buckets: Array


@functools.cache
def _create_signs() -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], CHUNK_SIZE)


def compute_sketch(array: Array) -> Sketch:
    """ONNX stores a complex number as two real ones, so it counts as two elements."""
    values, buckets = np.ravel(array), np.zeros(BUCKET_COUNT)
    values = values.view(values.real.dtype) if values.dtype.kind == "c" else values
    for start in range(0, values.size, CHUNK_SIZE):
        chunk = values[start : start + CHUNK_SIZE].astype(np.float64)
        if not (is_regular := np.abs(chunk) < MIN_MASK_MAGNITUDE).all():
            chunk = np.where(is_regular, chunk, np.where(chunk < 0, -1, 1))
        chunk *= _create_signs()[: chunk.size]
        buckets += np.append(chunk, np.zeros(-chunk.size % BUCKET_COUNT)).reshape(-1, BUCKET_COUNT).sum(0)
    return Sketch(values.size, buckets)


def estimate_errors(buckets: Array, expected: Sketch) -> Array:
    """The relative L2 error of each row of `buckets`."""
    errors: Array = np.linalg.norm(buckets - expected.buckets, axis=-1) / (np.linalg.norm(expected.buckets) or 1.0)
    return errors


def estimate_error(actual: Sketch, expected: Sketch) -> float:
    return float(estimate_errors(actual.buckets, expected)) if actual.size == expected.size else np.inf

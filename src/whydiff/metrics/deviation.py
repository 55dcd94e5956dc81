"""The distance between an actual and an expected tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whydiff.metrics.formats import FP16, MIN_MASK_MAGNITUDE, MIN_SATURATING_MASK_MAGNITUDE
from whydiff.metrics.statistics import (
    CHUNK_SIZE,
    compute_max_abs,
    flatten_sequence,
    is_float_array,
    reshape_to_rows,
    sum_row_squares,
)
from whydiff.tensors.spec import Array

# Octaves. Values this far above all others contribute over 99.9% of a norm, and would hide any error in the others.
MIN_MAGNITUDE_GAP = 6
# Standard deviations. A common offset this large, as in timestamps, is what float64 is chosen for. Errors are then
# relative to the values without it.
MIN_FLOAT64_OFFSET = 1e4
# Magnitudes whose squares can be summed without overflow or underflow.
FLOAT32_SQUARE_RANGE = (1e-10, 1e12)
FLOAT64_SQUARE_RANGE = (1e-100, 1e100)


@dataclass(frozen=True)
class Deviation:
    # Relative L2 error. For integers and booleans, the fraction of elements that differ.
    error: float = 0.0
    # The largest L2 error of one row, in units of the RMS row norm.
    max_row_error: float = 0.0
    max_abs: float = 0.0
    cosine: float = 1.0
    size: int = 0
    # What `error` does not express: both shapes, a count of NaN values, or the local limit that was exceeded.
    mismatch: str | None = None
    # Set by NoiseFloor.measure: the largest test statistic over its limit. Above 1, rounding does not explain it.
    error_ratio: float = 0.0


Deviations = dict[str, Deviation]


@dataclass(frozen=True)
class Residual:
    """`actual - expected` for float tensors of one shape, with every value finite."""

    difference: Array
    expected: Array
    # Where `expected` is far above all its other values, such as an attention mask. None if there is no such gap.
    is_extreme: Array | None = None
    # Both arrays are in this unit, which keeps their squares finite.
    unit: float = 1.0

    def split_by_magnitude(self, difference: Array | None = None) -> list[tuple[Array, Array]]:
        """(difference, expected) of the other values, and of the extreme ones relative to their own magnitudes."""
        difference = self.difference if difference is None else difference
        if self.is_extreme is None:
            return [(difference, self.expected)]
        relative = difference[self.is_extreme] / self.expected[self.is_extreme]
        remaining = (np.where(self.is_extreme, 0, array) for array in (difference, self.expected))
        return [(next(remaining), next(remaining)), (relative, np.ones_like(relative))]


def get_max_error(deviations: Mapping[str, Deviation]) -> float:
    return max((deviation.error for deviation in deviations.values()), default=0.0)


def get_max_error_ratio(deviations: Mapping[str, Deviation]) -> float:
    return max((deviation.error_ratio for deviation in deviations.values()), default=0.0)


def create_mismatch(description: str) -> Deviation:
    return Deviation(math.inf, math.inf, math.inf, 0.0, mismatch=description, error_ratio=math.inf)


def measure_error(actual: Any, expected: Any) -> float:
    """`measure_deviation(actual, expected).error`, fast enough for every tensor of a model. Masks may dominate it."""
    if actual is expected:
        return 0.0
    are_arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
    if are_arrays and actual.shape == expected.shape and actual.dtype == expected.dtype == np.float32:
        actual_values, expected_values = actual.reshape(-1), expected.reshape(-1)
        squared_error = squared_norm = 0.0
        for start in range(0, actual.size, CHUNK_SIZE):
            chunk = expected_values[start : start + CHUNK_SIZE]
            difference = actual_values[start : start + CHUNK_SIZE] - chunk
            squared_error += float(np.einsum("i,i", difference, difference))
            squared_norm += float(np.einsum("i,i", chunk, chunk))
        if math.isfinite(squared_error + squared_norm) and squared_norm > FLOAT32_SQUARE_RANGE[0] ** 2:
            return math.sqrt(squared_error / squared_norm)
    return measure_deviation(actual, expected).error


def measure_deviation(actual: Any, expected: Any) -> Deviation:
    return compare_tensors(actual, expected, has_mask=True)[0]


def compare_tensors(actual: Any, expected: Any, has_mask: bool) -> tuple[Deviation, Residual | None]:
    """Compares structure first, then values. `has_mask` permits a mask near fp32's limit to saturate in fp16."""
    if mismatch := describe_structure_mismatch(actual, expected):
        return create_mismatch(mismatch), None
    actual, expected = np.asarray(flatten_sequence(actual)), np.asarray(flatten_sequence(expected))
    if not expected.size:
        return Deviation(), None
    if not is_float_array(expected) and expected.dtype.kind != "c":
        distances = compute_discrete_distances(actual, expected)
        fraction = float(np.mean(distances != 0))
        return Deviation(fraction, max_abs=float(distances.max()), cosine=1 - fraction, size=expected.size), None
    if expected.dtype.kind == "c":
        actual, expected = (np.stack([array.real, array.imag], -1) for array in (actual, expected))
    with np.errstate(all="ignore"):
        residual = _compute_residual(actual, expected, has_mask)
        if isinstance(residual, str):
            return create_mismatch(residual), None
        parts = [_summarize_difference(*part) for part in residual.split_by_magnitude()]
    if not all(math.isfinite(part.error) for part in parts):
        return create_mismatch("the squared error overflows float64"), None
    largest = max(parts, key=lambda part: part.error)
    return replace(largest, size=expected.size, max_abs=largest.max_abs * residual.unit), residual


def compute_discrete_distances(actual: Array, expected: Array) -> Array:
    """The absolute differences, also of 64-bit integers that float64 cannot tell apart. For text, 0 or 1."""
    if expected.dtype.kind not in "iub":
        return np.asarray(actual != expected, np.float64)
    distances = np.abs(actual.astype(np.float64) - expected)
    if expected.itemsize < 8:
        return np.asarray(distances)
    with np.errstate(all="ignore"):
        exact = np.abs(np.subtract(actual.astype(expected.dtype), expected).astype(np.int64))
    return np.where((np.abs(expected.astype(np.float64)) >= 2**53) & (distances < 2**53), exact, distances)


def describe_structure_mismatch(actual: Any, expected: Any) -> str | None:
    """Compares sequence lengths, shapes and text against numbers. A text in place of a number is a failure message."""
    actual, expected = ([] if value is None else value for value in (actual, expected))
    if isinstance(actual, list) != isinstance(expected, list):
        return f"{_describe_structure(actual)} where {_describe_structure(expected)} is expected"
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return f"{_describe_structure(actual)} where {_describe_structure(expected)} is expected"
        mismatches = enumerate(map(describe_structure_mismatch, actual, expected))
        return next((f"sequence item {index} has {text}" for index, text in mismatches if text), None)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype.kind in "OUS") != (expected.dtype.kind in "OUS"):
        return str(actual) if actual.dtype.hasobject and not actual.ndim else "text and numbers are compared"
    if actual.shape != expected.shape:
        return f"{_describe_structure(actual)} where {list(expected.shape)} is expected"
    return None


def _describe_structure(value: Any) -> str:
    return f"a sequence of length {len(value)}" if isinstance(value, list) else f"shape {list(np.shape(value))}"


def _compute_residual(actual: Array, expected: Array, has_mask: bool) -> Residual | str:
    """Returns a description where the tensors disagree on which values are finite."""
    actual_max, expected_max = (np.max([abs(float(a.max())), abs(float(a.min()))]) for a in (actual, expected))
    low, high = FLOAT32_SQUARE_RANGE
    if low < actual_max < high and low < expected_max < MIN_MASK_MAGNITUDE and expected.dtype != np.float64:
        expected = expected.astype(np.float32, copy=False)
        return Residual(np.asarray(actual.astype(np.float32, copy=False) - expected), expected)
    is_double = expected.dtype == np.float64
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_equal = (np.isnan(actual) & np.isnan(expected)) | (np.isinf(expected) & (actual == expected))
    if has_mask:
        is_mask = (np.abs(expected) > MIN_SATURATING_MASK_MAGNITUDE) & np.isfinite(expected.astype(np.float32))
        is_equal |= is_mask & (actual * np.sign(expected) >= 0.9 * FP16.max)
    actual, expected = np.where(is_equal, 0.0, actual), np.where(is_equal, 0.0, expected)
    if count := np.count_nonzero(~np.isfinite(actual)):
        return f"{count:,} of {actual.size:,} values are NaN or Inf"
    if count := np.count_nonzero(~np.isfinite(expected)):
        return f"{count:,} of {actual.size:,} values are finite where NaN or Inf is expected"
    unit = compute_max_abs(expected)
    unit = unit if unit and not FLOAT64_SQUARE_RANGE[0] < unit < FLOAT64_SQUARE_RANGE[1] else 1.0
    difference, expected = np.asarray((actual - expected) / unit), np.asarray(expected / unit)
    if is_double and 0 < expected.std() * MIN_FLOAT64_OFFSET < abs(expected.mean()):
        expected = expected - expected.mean()
    return Residual(difference, expected, _find_extreme_values(expected), unit)


def _find_extreme_values(array: Array) -> Array | None:
    """The values above the lowest gap of MIN_MAGNITUDE_GAP octaves that ends at a mask's magnitude."""
    magnitudes = np.abs(array)
    threshold = MIN_MASK_MAGNITUDE
    while (is_above := magnitudes >= threshold).any() and not is_above.all():
        lowest = magnitudes[is_above].min()
        if magnitudes[~is_above].max() * 2**MIN_MAGNITUDE_GAP < lowest:
            return is_above
        threshold = lowest * 2**MIN_MAGNITUDE_GAP
    return None


def _summarize_difference(difference: Array, expected: Array) -> Deviation:
    row_errors, max_abs = sum_row_squares(difference), compute_max_abs(difference)
    squared_error, squared_norm = float(row_errors.sum()), float(sum_row_squares(expected).sum())
    actual_squared_norm = float(sum_row_squares(np.asarray(expected + difference)).sum())
    if not squared_norm:
        # Against a tensor of zeros, the error is absolute.
        return Deviation(math.sqrt(squared_error / expected.size), max_abs=max_abs, cosine=float(not squared_error))
    norm_product = math.sqrt(squared_norm) * math.sqrt(actual_squared_norm)
    cosine = (squared_norm + actual_squared_norm - squared_error) / (2 * norm_product) if norm_product else 0.0
    max_row_error = math.sqrt(float(row_errors.max()) / (squared_norm / row_errors.size))
    return Deviation(math.sqrt(squared_error / squared_norm), max_row_error, max_abs, min(cosine, 1.0))


def count_corrupted_rows(actual: Any, expected: Array, max_row_error: float) -> tuple[int, int]:
    """The number of rows whose relative L2 error exceeds `max_row_error`, and the number of rows."""
    rows = reshape_to_rows(expected)
    if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
        return len(rows), len(rows)
    if not is_float_array(expected):
        return int((reshape_to_rows(actual) != rows).any(axis=1).sum()), len(rows)
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if is_equal.all():
        return 0, len(rows)
    squared_errors = sum_row_squares(np.where(is_equal, 0, actual - expected))
    squared_norms = sum_row_squares(np.where(np.isfinite(rows), rows, 0))
    # A row below a tenth of the median norm is measured against that tenth.
    limits = max_row_error**2 * np.maximum(squared_norms, 0.1**2 * np.median(squared_norms))
    return int(np.count_nonzero(~(squared_errors <= limits))), len(rows)

"""Statistical tests of one float output's residual against sampled rounding noise.

Each test returns its statistic over its limit. The limits are calibrated on TensorRT engines of healthy models: see
docs/how-it-works.md.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from whydiff.metrics.formats import FP32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.tensors.spec import Array

# Noise floors. Quantization is emulated exactly, so its error varies less than that of float kernels.
QUANTIZED_NOISE_MARGIN = 2.0
# Noise floors. Rounding noise is almost uncorrelated with the signal, so little of it is a gain or an offset.
SYSTEMATIC_MARGIN = 1.5
# Elements. The norm of fewer values varies by over 25% between noise samples.
MIN_STABLE_SIZE = 32
# Elements. A smaller slice is covered by the element test.
MIN_SLICE_SIZE = 8
# Variance factor. A slice that measures quieter than the tensor's average may have been sampled low by this much.
LOW_VARIANCE_FACTOR = 4.0
# Standard deviations that the noise of a slice with one dominant element may reach, beyond NOISE_MARGIN.
HEAVY_TAIL_MARGIN = 12.0
# Of a local limit. It applies where the error also has a structure, or an absolute size, that no noise sample has.
MIN_STRUCTURED_FRACTION = 2 / 3
# Where a smaller fraction of a slice carries its noise, as with scores near 0, its typical element is tested too.
MAX_DOMINANT_FRACTION = 0.1
MIN_TYPICAL_ERROR_SIZE = 64
# The geometric mean of error over noise in a slice. It is about 0.6 for rounding, and a shared error can triple it.
TYPICAL_ERROR_MARGIN = 3.0
# Bounds the logarithm of an error of 0.
MIN_ERROR_RATIO = 0.125
# Of the emulated noise. Fused kernels and wide accumulators leave about this much of it.
MIN_PRECISION_FACTOR = 0.5
# Relative error of a slice in fp32. The least stable rows of Whisper differ by 3 times this between CPU runtimes.
MIN_LOCAL_NOISE = 6e-5
# The probability of a false alarm per output in the test of each element against its own noise samples.
ELEMENT_FALSE_ALARM_RATE = 1e-4


@dataclass(frozen=True, kw_only=True)
class NoiseSamples:
    """What the rounding of one output is known to produce."""

    # One emulated residual per sample, each in the output's shape.
    residuals: Sequence[Array]
    # Relative L2 error that is always allowed for.
    min_noise: float
    # The absolute difference that is always allowed for, in each element.
    resolution: float
    margin: float = NOISE_MARGIN
    # Multiplies the limits where few values carry the noise. 0 where a failure only triggers more samples.
    small_size_factor: float = 0.0
    # Multiplies the limits of the slice and element tests.
    local_factor: float = 1.0


def run_residual_tests(
    difference: Array, expected: Array, noise: NoiseSamples, exempt: Array | None = None
) -> tuple[float, str | None]:
    """The largest error ratio, and a description of any limit that was exceeded other than that of the L2 error.

    `exempt` holds the absolute change of each element that a near-tie can cause. Only the L2 test counts that part.
    """
    scale = math.sqrt(_sum_squares(expected) / expected.size) or 1.0
    difference, expected, *residuals = (
        np.atleast_1d(array / scale).astype(np.float32, copy=False)
        for array in (difference, expected, *noise.residuals)
    )
    floor = max([noise.min_noise, *map(_compute_rms, residuals)])
    effective_size = min([expected.size, *(3 * _count_dominant_values(r * r).item() for r in residuals if r.any())])
    size_factor = 1 + noise.small_size_factor / math.sqrt(effective_size) * (effective_size < MIN_STABLE_SIZE)
    error = _compute_rms(difference)
    ratio = error / (noise.margin * size_factor * floor) if floor else math.inf
    if not ratio <= 1:
        return (ratio if ratio > 1 else math.inf), None
    results: list[tuple[float, str | None]] = [(ratio, None)]
    if effective_size >= MIN_STABLE_SIZE:
        results.append(_test_systematic_error(difference, expected, residuals, floor))
    if exempt is not None:
        difference = np.maximum(np.abs(difference) - np.atleast_1d(2 * exempt / scale), 0).astype(np.float32)
    results += _test_local_errors(difference, expected, residuals, noise, floor, noise.resolution / scale)
    ratio, description = max(results, key=lambda result: result[0])
    return ratio, description if ratio > 1 else None


def estimate_variance(squared_residual: Array, squared_signal: Array) -> Array:
    """The noise variance of each element, as a product of one factor per slice that contains it.

    Zeros without noise, as after a Relu, carry no information. A slice counts as quieter than the average only as far
    as its signal is smaller too, since an error that a whole slice shares is a single sample.
    """
    is_active = (squared_residual > 0) | (squared_signal > 0)
    if not is_active.any():
        return np.zeros((1,) * squared_residual.ndim, np.float32)
    is_dense, noise, signal = is_active.all(), squared_residual, squared_signal
    variance = np.full((1,) * noise.ndim, noise.sum(dtype=np.float64) / np.count_nonzero(is_active), np.float32)
    for axes in _list_slice_axes(noise.shape):
        count = math.prod(noise.shape[axis] for axis in axes) if is_dense else is_active.sum(axes, keepdims=True)
        noise_factor, signal_factor = (_compute_slice_factors(values, axes, count) for values in (noise, signal))
        low_variance_factor = np.minimum(1, LOW_VARIANCE_FACTOR * np.maximum(noise_factor, signal_factor))
        variance = variance * np.maximum(
            noise_factor, np.where(count < MIN_SLICE_SIZE, np.float32(1), low_variance_factor)
        )
        noise, signal = (v / np.where(f > 0, f, 1) for v, f in ((noise, noise_factor), (signal, signal_factor)))
    return variance


def _compute_slice_factors(values: Array, axes: tuple[int, ...], active_count: Array | int) -> Array:
    """Each slice's mean over its active elements, relative to the tensor's."""
    sums = values.sum(axes, keepdims=True).astype(np.float64)
    mean = sums.sum() / np.broadcast_to(active_count, sums.shape).sum()
    return (sums / np.maximum(active_count, 1) / (mean or 1.0)).astype(np.float32)


def _list_slice_axes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The axes that each kind of slice spans, largest slices first: one index of any axis, a plane, and a row."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    kinds = {*(tuple(other for other in axes if other != axis) for axis in axes), tuple(axes[-1:]), tuple(axes[2:])}
    sizes = {kind: math.prod(shape[axis] for axis in kind) for kind in sorted(kinds) if len(kind) < len(axes)}
    return sorted((kind for kind, size in sizes.items() if size >= MIN_SLICE_SIZE), key=lambda kind: -sizes[kind])


def _test_systematic_error(
    difference: Array, expected: Array, residuals: Sequence[Array], floor: float
) -> tuple[float, str]:
    centered = expected - expected.mean()
    squared_norm = _sum_squares(centered) or 1.0

    def measure_projection(residual: Array) -> float:
        """The RMS of the least-squares fit `gain * expected + offset`."""
        covariance = float(np.vdot(residual, centered))
        return math.hypot(float(residual.mean()), covariance / math.sqrt(squared_norm * residual.size))

    limit = max([SYSTEMATIC_MARGIN * floor, *(NOISE_MARGIN * measure_projection(residual) for residual in residuals)])
    error = measure_projection(difference)
    return error / limit, f"a systematic gain or offset of {error:.2g} exceeds the limit of {limit:.2g}"


def _test_local_errors(
    difference: Array, expected: Array, residuals: Sequence[Array], noise: NoiseSamples, floor: float, resolution: float
) -> Iterator[tuple[float, str]]:
    squared_signal, squared_error = expected * expected, difference * difference
    min_variance = np.float32(max(resolution**2, float(np.finfo(np.float32).tiny)))
    min_noise = max(noise.min_noise, MIN_LOCAL_NOISE * (noise.min_noise >= FP32.min_noise_floor))
    min_squares = np.float32(min_noise**2) * squared_signal
    samples = [np.maximum(residual * residual, min_squares) for residual in residuals] or [min_squares]
    variance = np.full(expected.shape, min_variance if expected.any() else floor**2, np.float32)
    for squares in samples:
        np.maximum(variance, estimate_variance(squares, squared_signal), out=variance)
    # A target that is more precise than the emulation overall is held to that in each part too.
    precision_factor = np.float32(np.clip(np.mean(squared_error / variance), MIN_PRECISION_FACTOR**2, 1))
    precision_factor = precision_factor if noise.local_factor == 1 else np.float32(1)
    variance = np.maximum(variance * precision_factor, np.maximum(min_squares, min_variance))
    mean_squares = sum(samples[1:], samples[0]) / len(samples)
    # Samples below the minimum noise do not show the structure of the noise that is allowed for.
    is_sampled = noise.local_factor == 1 and floor > noise.min_noise

    @functools.cache
    def get_log_ratios() -> Array:
        """log(error / noise) per element, with noise in proportion to each element where that is typical."""
        is_nonzero = squared_signal > min_variance
        relative = np.median(mean_squares[is_nonzero] / squared_signal[is_nonzero]) if is_nonzero.any() else 0
        local_variance = np.maximum(np.maximum(mean_squares, relative * squared_signal), min_variance)
        return np.log(np.maximum(squared_error / local_variance, MIN_ERROR_RATIO**2)) / 2

    for axes in _list_slice_axes(expected.shape):
        scores = np.sqrt(squared_error.sum(axes, keepdims=True) / variance.sum(axes, keepdims=True))
        dominant_count = _count_dominant_values(mean_squares, axes)
        limits = noise.local_factor * (NOISE_MARGIN + HEAVY_TAIL_MARGIN / dominant_count**1.5)
        if is_sampled and (scores > limits * MIN_STRUCTURED_FRACTION).any():
            ratios, shared_fraction = _compare_slice_components(difference, expected, residuals, variance, axes)
            is_structured = (ratios > limits) & (dominant_count >= MIN_SLICE_SIZE)
            # Noise that a whole slice shares, as from a normalizer, has the tails of one normal variable per slice.
            shared_margin = shared_fraction * math.sqrt(2 * math.log(scores.size))
            limits = np.where(is_structured, limits * MIN_STRUCTURED_FRACTION, limits + shared_margin)
        yield _describe_largest("slice", scores, limits, axes)
        size = math.prod(expected.shape[axis] for axis in axes)
        if size >= MIN_TYPICAL_ERROR_SIZE and (is_skewed := dominant_count < MAX_DOMINANT_FRACTION * size).any():
            scores = np.where(is_skewed, np.exp(get_log_ratios().mean(axes, keepdims=True)), 0)
            yield _describe_largest("slice", scores, noise.local_factor * TYPICAL_ERROR_MARGIN, axes)

    # Noise also grows with an element's own magnitude, as in probabilities.
    top_count = min(expected.size, max(MIN_SLICE_SIZE, expected.size // 100))
    is_large = squared_signal >= np.partition(squared_signal, -top_count, axis=None)[-top_count]
    relative_variance = max(squares[is_large].sum() for squares in samples) / (squared_signal[is_large].sum() or 1.0)
    np.maximum(variance, np.float32(relative_variance) * precision_factor * squared_signal, out=variance)
    gaussian_max = math.sqrt(2 * math.log(expected.size) + 4)
    sampled_max = max(math.sqrt((squares / variance).max() * precision_factor) for squares in samples)
    limit = noise.local_factor * NOISE_MARGIN * max(gaussian_max, sampled_max)
    # An element whose own samples are well above the model of its slices is known to be noisier.
    variance = np.where(mean_squares > NOISE_MARGIN**2 * variance / 2, mean_squares, variance)
    scores = np.sqrt(squared_error / variance)
    yield _describe_largest("element", scores, limit)
    if is_sampled and scores.max() > limit * MIN_STRUCTURED_FRACTION:
        is_outlier = squared_error > NOISE_MARGIN**2 * max(squares.max() for squares in samples)
        yield _describe_largest("element", scores * is_outlier, limit * MIN_STRUCTURED_FRACTION)

    # Unrelated quantities in one small tensor share no slice. The ratio of a normal variable to the largest of k
    # others exceeds c with a probability of about c**-k.
    if noise.local_factor == 1:
        local_variance = np.where(expected == 0, variance, np.maximum(np.maximum.reduce(samples), min_variance))
        false_alarm_rate = ELEMENT_FALSE_ALARM_RATE if noise.small_size_factor else math.sqrt(ELEMENT_FALSE_ALARM_RATE)
        limit = NOISE_MARGIN * (expected.size / false_alarm_rate) ** (1 / len(samples))
        yield _describe_largest("element", np.sqrt(squared_error / local_variance), limit)


def _compare_slice_components(
    difference: Array, expected: Array, residuals: Sequence[Array], variance: Array, axes: tuple[int, ...]
) -> tuple[Array, float]:
    """Splits each slice's error into a fitted gain and offset, and the remainder.

    Returns the larger of their ratios to noise, and the fraction of the noise variance that the fit accounts for. A
    slice's gain and offset are a single sample, so they are compared with the largest in any slice.
    """
    centered = expected - expected.mean(axes, keepdims=True)
    squared_norms = np.maximum((centered * centered).sum(axes, keepdims=True), np.finfo(np.float32).tiny)
    slice_variance, size = variance.sum(axes, keepdims=True), expected.size // squared_norms.size

    def split_error(error: Array) -> tuple[Array, Array]:
        offset, gain = error.sum(axes, keepdims=True), (error * centered).sum(axes, keepdims=True)
        fitted = offset**2 / size + gain**2 / squared_norms
        return fitted / slice_variance, np.maximum(
            (error * error).sum(axes, keepdims=True) - fitted, 0
        ) / slice_variance

    fitted, remainder = split_error(difference)
    sampled_fits, sampled_remainders = zip(*map(split_error, residuals), strict=True)
    ratios = np.sqrt(np.fmax(fitted / np.max(sampled_fits), remainder / np.mean(sampled_remainders, axis=0)))
    return ratios, float(np.sum(sampled_fits) / ((np.sum(sampled_fits) + np.sum(sampled_remainders)) or 1.0))


def _describe_largest(kind: str, scores: Array, limits: Array | float, axes: tuple[int, ...] = ()) -> tuple[float, str]:
    ratios = scores / limits
    index = np.unravel_index(np.argmax(ratios), ratios.shape)
    subscript = ", ".join(":" if axis in axes else str(position) for axis, position in enumerate(index))
    limit = np.broadcast_to(limits, ratios.shape)[index]
    description = f"the error of {kind} [{subscript}] is {scores[index]:.3g} times its noise; the limit is {limit:.3g}"
    return float(ratios[index]), description


def _count_dominant_values(squares: Array, axes: tuple[int, ...] | None = None) -> Array:
    """Kish's effective sample size: 1 where one value carries the whole sum, and n / 3 for n normal values."""
    total = squares.sum(axes, keepdims=True)
    weights = squares / np.where(total > 0, total, 1)
    concentration = (weights * weights).sum(axes, keepdims=True)
    return 1 / np.where(concentration > 0, concentration, 1)


def _sum_squares(array: Array) -> float:
    values = array.reshape(-1)
    return float(np.einsum("i,i", values, values, dtype=np.float64))


def _compute_rms(array: Array) -> float:
    return math.sqrt(_sum_squares(array) / array.size)

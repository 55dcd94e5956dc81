"""Whether an observed residual has the pattern of an emulated one, and not only its size."""

import math

import numpy as np

from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.residual_tests import MIN_STABLE_SIZE
from whydiff.metrics.statistics import estimate_rms, is_float_array
from whydiff.tensors.spec import Feeds

# The fraction of a residual that an emulated one must account for. TF32 engines have given about 1.
MIN_PATTERN_FRACTION = 0.15
# The smallest such fraction that a run with the emulated roundings is expected to give.
TYPICAL_PATTERN_FRACTION = 0.5
# Of the emulated share. An error with less of it beside a gain and an offset is not rounding.
MIN_RANDOM_FRACTION = 0.1


def is_pattern_confirmed(noise_floor: NoiseFloor, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
    fraction, standard_error = measure_pattern_fraction(noise_floor, actual, emulated, expected)
    return fraction > max(MIN_PATTERN_FRACTION, NOISE_MARGIN * standard_error)


def is_pattern_rejected(noise_floor: NoiseFloor, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
    fraction, standard_error = measure_pattern_fraction(noise_floor, actual, emulated, expected)
    return fraction + NOISE_MARGIN * standard_error < MIN_PATTERN_FRACTION


def is_pattern_plausible(noise_floor: NoiseFloor, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
    """Whether the pattern is confirmed, or the outputs are too small for that."""
    fraction, standard_error = measure_pattern_fraction(noise_floor, actual, emulated, expected)
    limit = max(MIN_PATTERN_FRACTION, NOISE_MARGIN * standard_error)
    return fraction > limit or limit > TYPICAL_PATTERN_FRACTION


def measure_pattern_fraction(
    noise_floor: NoiseFloor, actual: Feeds, emulated: Feeds, expected: Feeds
) -> tuple[float, float]:
    """The fraction of the smaller residual that the other one reproduces, and its standard error.

    It is near 1 where the target makes the emulated roundings or some of them, and near 0 for any other error.
    """
    observed, predicted = (noise_floor.compute_residuals(outputs, expected) for outputs in (actual, emulated))
    # Sums over the outputs, before and after the gain and the offset are removed.
    totals, remainders = np.zeros(3), np.zeros(4)
    for name in observed.keys() & predicted.keys():
        if is_float_array(expected[name]) and (scale := estimate_rms(expected[name])):
            signal = np.nan_to_num(expected[name].ravel().astype(np.float64), posinf=0, neginf=0) / scale
            error, pattern = (residuals[name].ravel() / np.float64(scale) for residuals in (observed, predicted))
            totals += error @ error, pattern @ pattern, error.size
            # Any two errors of gain, or of offset, look alike.
            centered = signal - signal.mean()
            error, pattern = (
                a - a.mean() - centered * (a @ centered) / (centered @ centered or 1.0) for a in (error, pattern)
            )
            remainders += error @ pattern, np.sum((error * pattern) ** 2), error @ error, pattern @ pattern
    error_total, pattern_total, size = totals
    covariance, variance, error_norm, pattern_norm = remainders
    if size >= MIN_STABLE_SIZE and error_norm * pattern_total < MIN_RANDOM_FRACTION**2 * pattern_norm * error_total:
        return 0.0, 0.0
    smaller_norm = min(error_norm, pattern_norm)
    return (covariance / smaller_norm, math.sqrt(variance) / smaller_norm) if smaller_norm else (0.0, math.inf)

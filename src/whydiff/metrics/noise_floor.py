"""The expected rounding error of each output on one sample, and the comparison of outputs against it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from whydiff.metrics.deviation import (
    Deviation,
    Deviations,
    Residual,
    compare_tensors,
    compute_discrete_distances,
    get_max_error_ratio,
)
from whydiff.metrics.formats import FP32, HALF_FORMATS, TYPICAL_ROUNDING_COUNT
from whydiff.metrics.limits import MAX_USABLE_ERROR, NOISE_MARGIN
from whydiff.metrics.ordering import IndexCandidates, Ties, match_tied_items
from whydiff.metrics.residual_tests import (
    MIN_LOCAL_NOISE,
    MIN_STABLE_SIZE,
    QUANTIZED_NOISE_MARGIN,
    NoiseSamples,
    run_residual_tests,
)
from whydiff.metrics.statistics import compute_max_abs, estimate_rms, flatten_sequence, is_float_array
from whydiff.tensors.spec import Array, Feeds
from whydiff.tensors.spool import Spool

# Four units in the last place of 0.5. Kernels for Sigmoid, Erf and Tanh have this absolute error at any result.
FP32_RESOLUTION = 2.0**-23
# Levels. With this standard deviation, an integer pixel may be one or two levels off but not three.
LEVEL_RESOLUTION = 0.25
# Below this expected number of values that cross a level, none may.
MIN_CROSSING_PROBABILITY = 0.05
# Times the error of deciding every near-tie the other way. Their effects can partly cancel.
NEAR_TIE_ERROR_MARGIN = 1.5
# Noise samples. With fewer, the limits are strict, since a failure only triggers the remaining samples.
NOISE_SAMPLE_COUNT = 4
# The fraction of a residual that an emulated one must account for. TF32 engines have given about 1.
MIN_PATTERN_FRACTION = 0.15
# The smallest such fraction that a run with the emulated roundings is expected to give.
TYPICAL_PATTERN_FRACTION = 0.5
# Of the emulated share. An error with less of it beside a gain and an offset is not rounding.
MIN_RANDOM_FRACTION = 0.1
_HALF_FORMATS_BY_NAME = {np.dtype(dtype.numpy()).name: format for dtype, format in HALF_FORMATS.items()}


@dataclass(frozen=True, kw_only=True)
class OutputPrecision:
    """What the graph says about one output. The default is an output with no rounding upstream."""

    # Relative L2 error of one rounding in the coarsest format upstream.
    min_noise: float = 0.0
    # Magnitudes below this are subnormal in a format upstream, and may be flushed to zero.
    min_normal: float = 0.0
    # The absolute error of an approximated function, such as Sigmoid, whose result the output holds.
    absolute_noise: float = 0.0
    # Relative L2 error of the file format that float outputs were saved in.
    storage_noise: float = 0.0
    is_quantized: bool = False
    # An 8-bit or 16-bit integer that is a rounded float, such as a pixel.
    has_levels: bool = False
    # A constant near fp32's limit reaches the output as a mask.
    has_mask: bool = False


@dataclass(frozen=True, kw_only=True)
class NoiseFloor:
    """Arrays are held as functions that load them, so that they can stay on disk."""

    # Relative L2 error below which an emulated difference is not worth a finding. It applies to the whole model.
    min_noise_floor: float
    # Without an entry, an output has `min_noise_floor`.
    precisions: Mapping[str, OutputPrecision] = field(default_factory=dict)
    ties: tuple[Ties, ...] = ()
    # For each output that is an ArgMax or an ArgMin, the indices that rounding can select.
    index_candidates: Mapping[str, IndexCandidates] = field(default_factory=dict)
    # Each output's largest deviation among the noise samples.
    floors: Deviations = field(default_factory=dict)
    residuals: tuple[Callable[[], Feeds], ...] = ()
    # How many of the residuals come from resampled roundings.
    resample_count: int = 0
    # The residuals of runs in which every near-tie is decided the other way. None until they are measured.
    near_ties: tuple[Callable[[], Feeds], ...] | None = None
    # Outputs that cannot be compared, since the two sides draw different random numbers.
    excluded_outputs: frozenset[str] = frozenset()
    # Emulated outputs differ by rounding alone, so only errors that are worth a repair count in them.
    is_emulated: bool = True

    def measure(self, actual: Feeds, expected: Feeds) -> Deviations:
        load_samples = functools.cache(lambda: [load() for load in self.residuals])
        load_near_ties = functools.cache(lambda: [load() for load in self.near_ties or ()])
        deviations = {}
        for name, actual_value, deviation, residual in self._compare_outputs(actual, expected):
            if 0 < deviation.error < math.inf:
                shape = np.shape(flatten_sequence(expected[name])) if residual is None else residual.expected.shape
                samples = [sample[name] for sample in load_samples() if name in sample and sample[name].shape == shape]
                exempt = _combine_changes(name, shape, load_near_ties()) if self.near_ties else None
                with np.errstate(all="ignore"):
                    if residual is not None:
                        precision = self._get_precision(name, actual[name])
                        items = _split_sequence(expected[name], residual, samples, exempt)
                        ratio, mismatch = max(
                            (self._test_floats(precision, *item) for item in items), key=lambda r: r[0]
                        )
                    else:
                        ratio, mismatch = self._test_integers(name, actual_value, expected[name], samples, exempt)
                deviation = replace(deviation, error_ratio=ratio, mismatch=mismatch)
            deviations[name] = deviation
        return deviations

    def is_within_noise(self, actual: Feeds, expected: Feeds) -> bool:
        return get_max_error_ratio(self.measure(actual, expected)) <= 1

    def get_severity(self, name: str, deviation: Deviation, expected: Any) -> float:
        """The error, except that levels count by their distance and not by how many of them differ."""
        if self._has_fine_levels(name, expected) and math.isfinite(deviation.error):
            rms = estimate_rms(np.asarray(flatten_sequence(expected))) or 1.0
            return min(deviation.error, math.sqrt(deviation.error) * deviation.max_abs / rms)
        return deviation.error

    def add_sample(self, emulated: Feeds, expected: Feeds, spool: Spool | None = None) -> NoiseFloor:
        """Adds one emulated run to the noise. An output that is not finite in it allows for nothing."""
        floors, residuals = dict(self.floors), self._compute_residuals(emulated, expected)
        for name, _, deviation, _ in self._compare_outputs(emulated, expected):
            is_larger = name not in floors or floors[name].error < deviation.error < math.inf
            floors[name] = deviation if is_larger else floors[name]
        return replace(self, floors=floors, residuals=(*self.residuals, _store_arrays(residuals, spool)))

    def set_near_ties(self, runs: Iterable[Feeds], expected: Feeds, spool: Spool | None = None) -> NoiseFloor:
        return replace(
            self, near_ties=tuple(_store_arrays(self._compute_residuals(run, expected), spool) for run in runs)
        )

    def move_to_disk(self, spool: Spool) -> NoiseFloor:
        return replace(self, residuals=tuple(_store_arrays(load(), spool) for load in self.residuals))

    def clear_samples(self) -> NoiseFloor:
        return replace(self, floors={}, residuals=(), resample_count=0)

    def scale_noise(self, factor: float) -> NoiseFloor:
        def load_scaled(load: Callable[[], Feeds]) -> Feeds:
            return {name: residual * factor for name, residual in load().items()}

        return replace(
            self,
            min_noise_floor=self.min_noise_floor * factor,
            index_candidates={name: replace(c, margin=c.margin * factor) for name, c in self.index_candidates.items()},
            precisions={name: replace(p, min_noise=p.min_noise * factor) for name, p in self.precisions.items()},
            floors={name: replace(floor, error=floor.error * factor) for name, floor in self.floors.items()},
            residuals=tuple(functools.partial(load_scaled, load) for load in self.residuals),
        )

    def allow_for(self, min_noise: float) -> NoiseFloor:
        """Allows every float output at least this relative error, such as that of saving it as text."""
        precisions = {name: replace(p, storage_noise=min_noise) for name, p in self.precisions.items()}
        return replace(self, precisions=precisions)

    def merge(self, other: NoiseFloor) -> NoiseFloor:
        """The noise of two targets that are compared with each other."""
        coarser, finer = sorted((self, other), key=lambda floor: -floor.min_noise_floor)
        floors = {name: max(f, finer.floors.get(name, f), key=lambda d: d.error) for name, f in coarser.floors.items()}
        return replace(coarser, floors=floors, residuals=self.residuals + other.residuals, ties=self.ties + other.ties)

    def is_pattern_confirmed(self, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
        fraction, standard_error = self.measure_pattern_fraction(actual, emulated, expected)
        return fraction > max(MIN_PATTERN_FRACTION, NOISE_MARGIN * standard_error)

    def is_pattern_rejected(self, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
        fraction, standard_error = self.measure_pattern_fraction(actual, emulated, expected)
        return fraction + NOISE_MARGIN * standard_error < MIN_PATTERN_FRACTION

    def is_pattern_plausible(self, actual: Feeds, emulated: Feeds, expected: Feeds) -> bool:
        """Whether the pattern is confirmed, or the outputs are too small for that."""
        fraction, standard_error = self.measure_pattern_fraction(actual, emulated, expected)
        limit = max(MIN_PATTERN_FRACTION, NOISE_MARGIN * standard_error)
        return fraction > limit or limit > TYPICAL_PATTERN_FRACTION

    def measure_pattern_fraction(self, actual: Feeds, emulated: Feeds, expected: Feeds) -> tuple[float, float]:
        """The fraction of the smaller residual that the other one reproduces, and its standard error.

        It is near 1 where the target makes the emulated roundings or some of them, and near 0 for any other error.
        """
        observed, predicted = (self._compute_residuals(outputs, expected) for outputs in (actual, emulated))
        sums = np.zeros(7)
        for name in observed.keys() & predicted.keys():
            if is_float_array(expected[name]) and (scale := estimate_rms(expected[name])):
                signal = np.nan_to_num(expected[name].ravel().astype(np.float64), posinf=0, neginf=0) / scale
                error, pattern = (residuals[name].ravel() / np.float64(scale) for residuals in (observed, predicted))
                sums[4:] += error @ error, pattern @ pattern, error.size
                # Any two errors of gain, or of offset, look alike.
                centered = signal - signal.mean()
                error, pattern = (
                    a - a.mean() - centered * (a @ centered) / (centered @ centered or 1.0) for a in (error, pattern)
                )
                sums[:4] += error @ pattern, np.sum((error * pattern) ** 2), error @ error, pattern @ pattern
        covariance, variance, error_norm, pattern_norm, error_total, pattern_total, size = sums
        if size >= MIN_STABLE_SIZE and error_norm * pattern_total < MIN_RANDOM_FRACTION**2 * pattern_norm * error_total:
            return 0.0, 0.0
        smaller_norm = min(error_norm, pattern_norm)
        return (covariance / smaller_norm, math.sqrt(variance) / smaller_norm) if smaller_norm else (0.0, math.inf)

    def is_explained_by_near_ties(self, actual: Feeds, expected: Feeds) -> bool:
        """Whether the outputs are within noise in every element that no near-tie can change."""
        runs = [load() for load in self.near_ties or ()]
        samples = [load() for load in self.residuals]
        restored = dict(expected)
        for name, value, deviation, _ in self._compare_outputs(actual, expected):
            reference = expected[name]
            if any(name not in run for run in runs):
                continue
            if math.isinf(deviation.error) or (
                name in self.index_candidates and self.index_candidates[name].count_excluded(value)
            ):
                return False
            if is_float_array(reference) and (scale := estimate_rms(reference)):
                # No subset of the ties moves the output much further than all of them do.
                bound = math.hypot(*(np.linalg.norm(run[name]) for run in runs)) / (scale * math.sqrt(reference.size))
                if deviation.error > max(NEAR_TIE_ERROR_MARGIN * bound, NOISE_MARGIN * self.min_noise_floor):
                    return False
            if isinstance(reference, np.ndarray):
                changes = _combine_changes(name, reference.shape, runs + samples * (not is_float_array(reference)))
                restored[name] = np.where(changes > 0, reference, value)
        return self.is_within_noise(restored, expected)

    def _compare_outputs(self, actual: Feeds, expected: Feeds) -> Iterable[tuple[str, Any, Deviation, Residual | None]]:
        names = [name for name in expected if name in actual and name not in self.excluded_outputs]
        actual, expected = ({name: outputs[name] for name in names} for outputs in (actual, expected))
        for ties in self.ties:
            actual = match_tied_items(actual, expected, ties)
        for name in names:
            has_mask = name not in self.precisions or self.precisions[name].has_mask
            yield name, actual[name], *compare_tensors(actual[name], expected[name], has_mask)

    def _compute_residuals(self, actual: Feeds, expected: Feeds) -> Feeds:
        """Leaves out the outputs that differ in structure or are not finite."""
        residuals = {}
        for name, value, deviation, residual in self._compare_outputs(actual, expected):
            if residual is not None:
                residuals[name] = residual.difference
            elif math.isfinite(deviation.error):
                residuals[name] = _subtract_discrete(value, expected[name])
        return residuals

    def _get_precision(self, name: str, actual: Any) -> OutputPrecision:
        if name not in self.precisions:
            return OutputPrecision(min_noise=self.min_noise_floor)
        precision = self.precisions[name]
        min_noise, values = precision.min_noise, np.asarray(flatten_sequence(actual))
        if is_float_array(values):
            stored_format = _HALF_FORMATS_BY_NAME.get(values.dtype.name)
            min_noise = max(min_noise, precision.storage_noise, stored_format.noise if stored_format else 0.0)
        if self.is_emulated and min_noise > FP32.min_noise_floor:
            min_noise *= TYPICAL_ROUNDING_COUNT
        return replace(precision, min_noise=min_noise)

    def _create_samples(self, precision: OutputPrecision, residuals: list[Array], resolution: float) -> NoiseSamples:
        return NoiseSamples(
            residuals=residuals,
            min_noise=precision.min_noise,
            resolution=resolution,
            margin=QUANTIZED_NOISE_MARGIN if precision.is_quantized and not self.is_emulated else NOISE_MARGIN,
            small_size_factor=2 if self.is_emulated else self.resample_count + 1 >= NOISE_SAMPLE_COUNT,
            local_factor=2 if self.is_emulated else 1,
        )

    def _test_floats(
        self, precision: OutputPrecision, residual: Residual, samples: list[Array], exempt: Array | None
    ) -> tuple[float, str | None]:
        results = []
        for index, (difference, expected) in enumerate(residual.split_by_magnitude()):
            sample_parts = [residual.split_by_magnitude(sample)[index][0] for sample in samples]
            scale = min(estimate_rms(expected), 1.0)
            resolution = max(FP32_RESOLUTION * scale, min(precision.min_normal / 4, precision.min_noise * scale))
            noise = self._create_samples(precision, sample_parts, max(resolution, precision.absolute_noise))
            noise = replace(noise, min_noise=max(noise.min_noise, precision.absolute_noise / (scale or 1.0)))
            exempt_part = None if exempt is None else np.abs(residual.split_by_magnitude(exempt)[index][0])
            results.append(run_residual_tests(difference, expected, noise, exempt_part))
        return max(results, key=lambda result: result[0])

    def _test_integers(
        self, name: str, actual: Any, expected: Any, samples: list[Array], exempt: Array | None
    ) -> tuple[float, str | None]:
        precision, difference = self._get_precision(name, actual), _subtract_discrete(actual, expected)
        if self._has_fine_levels(name, expected):
            # A value crosses a level with a probability of its noise in levels.
            levels = np.asarray(flatten_sequence(expected), np.float32)
            scale, distance = estimate_rms(levels) or 1.0, compute_max_abs(difference)
            limit = max([1, *map(compute_max_abs, samples)]) + NOISE_MARGIN * MIN_LOCAL_NOISE * compute_max_abs(levels)
            if precision.min_noise <= FP32.min_noise_floor and distance > limit:
                return distance / limit, f"a value is {distance:g} levels off; the limit in fp32 is {int(limit)}"
            level_noise = precision.min_noise * scale
            may_cross = level_noise * levels.size > MIN_CROSSING_PROBABILITY
            min_noise = max(math.sqrt(max(level_noise, may_cross / levels.size)), level_noise) / scale
            noise = self._create_samples(replace(precision, min_noise=min_noise), samples, LEVEL_RESOLUTION)
            return run_residual_tests(difference, levels, noise if may_cross else replace(noise, min_noise=0.0))
        differs = difference != 0
        if name in self.index_candidates and (count := self.index_candidates[name].count_excluded(actual)):
            return math.inf, f"{count:,} of {differs.size:,} indices select a score that is not tied with the best"
        if not self.is_emulated or not precision.min_noise:
            is_uncertain = np.logical_or.reduce([sample != 0 for sample in (*samples, np.zeros(differs.shape))])
            if exempt is not None:
                is_uncertain |= exempt > 0
            if count := int(np.count_nonzero(differs & ~is_uncertain)):
                reason = "are not near a tie" if precision.min_noise else "have no rounding upstream"
                return math.inf, f"{count:,} of {differs.size:,} values differ, and {reason}"
        min_fraction = self.min_noise_floor if precision.min_noise else 0.0
        floor = max([min_fraction, *(np.count_nonzero(sample) / sample.size for sample in samples)])
        if floor == min_fraction and exempt is not None and self.resample_count + 1 >= NOISE_SAMPLE_COUNT:
            # No sample has flipped these ties, so they are too rare for a finding.
            floor = max(floor, float(np.mean(exempt > 0)))
        return float(differs.mean()) / (NOISE_MARGIN * floor), None

    def _has_fine_levels(self, name: str, expected: Any) -> bool:
        """Where one level is a large part of a value, as in a binary mask, the values are decisions and not levels."""
        if name not in self.precisions or not self.precisions[name].has_levels:
            return False
        max_level = compute_max_abs(np.asarray(flatten_sequence(expected)))
        return self.precisions[name].is_quantized or max_level * MAX_USABLE_ERROR >= 1


def _split_sequence(
    expected: Any, residual: Residual, samples: list[Array], exempt: Array | None
) -> Iterator[tuple[Residual, list[Array], Array | None]]:
    """The arguments for each tensor of a sequence, which they hold concatenated. Each one has its own noise."""
    if not isinstance(expected, list) or sum(item.size for item in expected) != residual.expected.size:
        yield residual, samples, exempt
        return
    stop = 0
    for item in (item for item in expected if item.size):
        start, stop = stop, stop + item.size
        arrays = (residual.difference, residual.expected, residual.is_extreme, exempt, *samples)
        parts: list[Any] = [None if array is None else array[start:stop].reshape(item.shape) for array in arrays]
        yield Residual(parts[0], parts[1], parts[2] if np.any(parts[2]) else None), parts[4:], parts[3]


def _subtract_discrete(actual: Any, expected: Any) -> Array:
    """The difference in levels for 8-bit and 16-bit integers, and otherwise 1 where the values differ."""
    actual, expected = np.asarray(flatten_sequence(actual)), np.asarray(flatten_sequence(expected))
    if expected.dtype.kind in "iu" and expected.itemsize <= 2:
        return np.asarray(actual.astype(np.float32) - expected.astype(np.float32))
    return np.asarray(compute_discrete_distances(actual, expected) != 0, np.float32)


def _combine_changes(name: str, shape: tuple[int, ...], residuals: list[Feeds]) -> Array:
    """Each element's largest absolute change. Infinite where a run changes the output's shape."""
    changes = np.zeros(shape)
    for residual in residuals:
        has_shape = name in residual and residual[name].shape == shape
        np.maximum(changes, np.abs(residual[name]) if has_shape else np.inf, out=changes)
    return changes


def _store_arrays(arrays: Feeds, spool: Spool | None) -> Callable[[], Feeds]:
    if spool is None:
        return lambda: arrays
    spool.append(arrays)
    return functools.partial(spool.__getitem__, len(spool) - 1)

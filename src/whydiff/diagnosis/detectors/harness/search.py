"""The search for the mistake that fits one sample's outputs best."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from whydiff.diagnosis.confirmation import MAX_REPRODUCED_FRACTION
from whydiff.diagnosis.detectors.harness import scaling, verification
from whydiff.diagnosis.detectors.harness.buffers import select_numeric
from whydiff.diagnosis.detectors.harness.inputs import create_truncation, generate_input_mistakes
from whydiff.diagnosis.detectors.harness.mistake import Fit, Mistake
from whydiff.diagnosis.detectors.harness.outputs import generate_output_mistakes
from whydiff.diagnosis.detectors.harness.simulation import Simulator
from whydiff.diagnosis.state import Diagnosis
from whydiff.metrics.deviation import get_max_error, measure_error
from whydiff.metrics.formats import FP16
from whydiff.metrics.tolerance import MAX_MATCH_ERROR
from whydiff.records import MistakeKind
from whydiff.tensors.dtypes import is_float
from whydiff.tensors.spec import Feeds

# Of the passes, kept for the mistakes that have parameters to fit.
FITTING_FRACTION = 1 / 3
# Of the error. Fitted parameters absorb a part of any error, so they must leave less of it than a fixed mistake.
MAX_FITTED_FRACTION = 0.05
# Relative L2 error. A smaller change of the inputs is within fp16's rounding, so it is no mistake.
MIN_INPUT_CHANGE = FP16.noise / 2
# A mistake with more parameters is preferred only if its error is this many times smaller.
MIN_IMPROVEMENT = 2.0
# Each verification emulates the target's rounding, which costs several passes.
MAX_VERIFIED_FITS = 3
MAX_VERIFIED_SAMPLES = 3
# A fitted gain beyond this factor is a wrong unit. Miscompiled scale factors are closer to 1.
MAX_KERNEL_GAIN = 16.0
# Kinds that can come within noise of a mistake with other parameters, as zeros do of any input that is far too small.
APPROXIMATE_KINDS = ("input-scale", "zeroed-buffer", "truncated-buffer")


class MistakeSearch:
    def __init__(self, diagnosis: Diagnosis, outputs: Sequence[Feeds], sample: int) -> None:
        self.diagnosis, self.outputs, self.sample = diagnosis, outputs, sample
        self.actual, self.expected = outputs[sample], diagnosis.baseline.fp32_outputs[sample]
        self.noise_floor, self.feeds = diagnosis.baseline.noise_floors[sample], diagnosis.case.samples[sample]
        self.arrays = select_numeric(self.feeds)
        deviations = self.noise_floor.measure(self.actual, self.expected)
        self.errors = {name: d.error for name, d in deviations.items() if d.error_ratio > 1}
        # The mistakes that remove most of the error and are no coincidence, whether or not they reach the noise.
        self.fits: list[Fit] = []
        self.tried_kinds: dict[MistakeKind, None] = {}
        # Kinds that match outputs which hold too little information to confirm them.
        self.unconfirmed_kinds: dict[MistakeKind, None] = {}
        self.is_complete = True
        # For each kind and set of inputs: the smallest distance from the outputs, and that mistake's transform.
        self._closest: dict[tuple[MistakeKind, tuple[str, ...]], tuple[float, object]] = {}
        self._verified: dict[int, bool] = {}

    @functools.cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.diagnosis.case, self.feeds, {name: self.actual[name] for name in self.errors})

    def find_best_fit(self) -> Fit | None:
        """The best mistake that reproduces the outputs to their noise."""
        if not self.errors or not all(
            self.errors.keys() <= select_numeric(o).keys() for o in (self.actual, self.expected)
        ):
            return None
        with np.errstate(all="ignore"):
            self._try_output_mistakes()
            if (fit := self._select_fit()) is None:
                self._try_input_mistakes()
                fit = self._select_fit()
                is_approximate = fit and fit.error > MAX_MATCH_ERROR and fit.mistake.kind in APPROXIMATE_KINDS
                # Outputs that cannot confirm a fixed mistake cannot confirm a fitted one.
                if is_approximate or (fit is None and not self.unconfirmed_kinds):
                    self._fit_input_mistakes()
                    fit = self._select_fit()
            return fit and fit._replace(mistake=self._add_alternative(self._add_equivalent_mistake(fit)))

    def rank_fits(self) -> list[Fit]:
        """Errors at fp32's own noise are equal, so the first and simplest of such mistakes wins."""
        return sorted(
            self.fits,
            key=lambda fit: max(fit.error, MAX_MATCH_ERROR) * (MIN_IMPROVEMENT if fit.mistake.parameter_count else 1),
        )

    def _select_fit(self) -> Fit | None:
        return next(filter(self._verify, self.rank_fits()[:MAX_VERIFIED_FITS]), None)

    @property
    def _has_exact_fit(self) -> bool:
        return any(fit.error <= MAX_MATCH_ERROR and self._verify(fit) for fit in self.fits)

    def _try_output_mistakes(self) -> None:
        self.tried_kinds |= dict.fromkeys(["layout", "dtype", "zeroed-buffer", "truncated-buffer"])
        if len(self.actual) > 1:
            self.tried_kinds["swapped-outputs"] = None
        for mistake in generate_output_mistakes(self.actual, self.expected, list(self.errors)):
            self._add_fit(mistake, self.actual | mistake.tensors, self.expected)

    def _try_input_mistakes(self) -> None:
        samples = self.diagnosis.case.samples
        earlier = [samples[index] for index in dict.fromkeys((self.sample - 1, 0)) if self.sample]
        reserved_passes, digests = FITTING_FRACTION * self.simulator.remaining_passes, {self._hash_changes({})}
        for mistake in generate_input_mistakes(self.arrays, earlier):
            if (digest := self._hash_changes(mistake.tensors)) in digests:
                continue
            if self.simulator.remaining_passes <= reserved_passes:
                self.is_complete = False
                return
            digests.add(digest)
            self._simulate(mistake)
            if self._has_exact_fit:
                return

    def _fit_input_mistakes(self) -> None:
        initial_distance = self.simulator.measure_distance(self.expected)
        for name in self.arrays:
            if self._closest.get(("truncated-buffer", (name,)), (math.inf,))[0] < initial_distance:
                self._fit_truncation(name)
        for mistake in self._generate_fitted_scales():
            self._simulate(mistake)
            if any(fit.mistake is mistake and self._verify(fit) for fit in self.fits):
                return
        self.is_complete &= self.simulator.remaining_passes > 0

    def _fit_truncation(self, name: str) -> None:
        """A pattern search over the number of copied elements."""

        @functools.cache
        def measure_count(count: int) -> float:
            return self.simulator.measure_distance(
                self.simulator.run(create_truncation(self.arrays, name, count).tensors)
            )

        size = self.arrays[name].size
        count, step = size // 2, 1 << (size // 2).bit_length()
        while step := step // 2:
            count = min((n for n in (count, count - step, count + step) if 0 < n < size), key=measure_count)
        self._simulate(create_truncation(self.arrays, name, count)._replace(parameter_count=1))

    def _generate_fitted_scales(self) -> Iterator[Mistake]:
        """One scale and offset for all channels, then one for each, from the closest usual normalization or none."""
        simulator = self.simulator
        for names in scaling.list_scalable_groups(self.arrays):
            if not is_float((array := self.arrays[names[0]]).dtype):
                continue
            starts = [scaling.Affine(names=names, scale=np.ones(1), offset=np.zeros(1))]
            distance, closest = self._closest.get(("input-scale", names), (math.inf, None))
            if isinstance(closest, scaling.Affine):
                starts.insert(distance > simulator.measure_distance(self.expected), closest)
            for affine in starts:
                for channel_count in dict.fromkeys((len(affine.scale), scaling.count_channels(array))):
                    affine = scaling.fit_affine(
                        self.arrays,
                        affine,
                        channel_count,
                        lambda changes: simulator.compute_residual(simulator.run(changes)),
                    )
                    # The fit may have spent the budget, and its result is worth one more pass.
                    simulator.remaining_passes += 1
                    yield scaling.create_scale_mistake(
                        self.arrays, affine, "these values were fitted", 2 * channel_count
                    )
                    if simulator.remaining_passes <= 0:
                        return

    def _simulate(self, mistake: Mistake) -> None:
        self.tried_kinds[mistake.kind] = None
        changes = (measure_error(array, self.arrays[name]) for name, array in mistake.tensors.items())
        if max(changes, default=0) < MIN_INPUT_CHANGE or (simulated := self.simulator.run(mistake.tensors)) is None:
            return
        key, distance = (mistake.kind, tuple(mistake.tensors)), self.simulator.measure_distance(simulated)
        if distance < self._closest.get(key, (math.inf,))[0]:
            self._closest[key] = distance, mistake.transform
        # Any number of causes give nothing but NaN.
        if all(np.isfinite(np.asarray(simulated[name], np.float64)).any() for name in self.errors):
            self._add_fit(mistake, self.actual, simulated)

    def _add_fit(self, mistake: Mistake, actual: Feeds, simulated: Feeds) -> None:
        fraction = MAX_FITTED_FRACTION if mistake.parameter_count else MAX_REPRODUCED_FRACTION
        # Against simulated zeros the error is absolute, so any small output would pass. Both directions are measured.
        if any(
            not measure_error(actual[name], simulated[name]) <= fraction * min(error, 1)
            or not measure_error(simulated[name], actual[name]) <= fraction
            for name, error in self.errors.items()
        ):
            return
        residuals = {name: np.asarray(actual[name], np.float64) - simulated[name] for name in self.errors}
        if verification.has_enough_evidence(mistake, self.actual, self.expected, residuals):
            self.fits.append(Fit(mistake, get_max_error(self.noise_floor.measure(actual, simulated))))
        elif not mistake.parameter_count:
            self.unconfirmed_kinds[mistake.kind] = None

    def _verify(self, fit: Fit) -> bool:
        if id(fit) not in self._verified:
            self._verified[id(fit)] = self._is_within_noise(fit.mistake)
        return self._verified[id(fit)]

    def _is_within_noise(self, mistake: Mistake) -> bool:
        case, prediction, baseline = self.diagnosis.case, self.diagnosis.prediction, self.diagnosis.baseline
        if mistake.role == "output":
            return verification.is_within_noise(case, prediction, baseline, self.sample, self.actual | mistake.tensors)
        samples, outputs = [self.simulator.create_feeds(mistake.tensors)], [self.actual]
        if mistake.transform is not None:
            for index in [i for i in range(len(case.samples)) if i != self.sample][: MAX_VERIFIED_SAMPLES - 1]:
                samples.append(case.samples[index] | mistake.transform(case.samples[index]))
                outputs.append(self.outputs[index])
        return verification.is_reproduced(case, samples, outputs)

    def _add_equivalent_mistake(self, best: Fit) -> Mistake:
        """Names a mistake that the noise of these outputs does not distinguish from the best one."""
        close_fits = (
            fit
            for fit in self.rank_fits()[:MAX_VERIFIED_FITS]
            if fit is not best and not fit.mistake.parameter_count and fit.error <= MIN_IMPROVEMENT * best.error
        )
        if best.mistake.role == "output":
            return best.mistake
        # Mistakes of different kinds can give identical tensors, as in a mask of two values.
        digest, others = self._hash_changes(best.mistake.tensors), generate_input_mistakes(self.arrays, ())
        identical = (m for m in others if m.kind != best.mistake.kind and self._hash_changes(m.tensors) == digest)
        if (
            equivalent := next(itertools.chain((f.mistake for f in close_fits if self._verify(f)), identical), None)
        ) is None:
            return best.mistake
        detail = f"{best.mistake.detail}. Within their noise, the outputs fit this too: {equivalent.detail}"
        return best.mistake._replace(detail=detail)

    def _add_alternative(self, mistake: Mistake) -> Mistake:
        """The constants of a usual normalization identify it. A fitted scale may as well be one node's."""
        if not mistake.parameter_count or not isinstance(affine := mistake.transform, scaling.Affine):
            return mistake
        if np.abs(np.log(affine.scale)).max() > math.log(MAX_KERNEL_GAIN):
            return mistake
        mistaken_feeds = self.simulator.create_feeds(mistake.tensors)
        node = verification.find_equivalent_node(self.diagnosis.case, self.feeds, mistaken_feeds)
        return mistake._replace(alternative=node and f"a wrong gain or offset at {node}")

    def _hash_changes(self, tensors: Feeds) -> bytes:
        digest = hashlib.sha256()
        for name, array in sorted(tensors.items()):
            if not np.array_equal(array, self.arrays[name]):
                digest.update(name.encode() + array.tobytes())
        return digest.digest()

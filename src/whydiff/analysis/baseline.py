"""What outputs are held to, and the score of any outputs against it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import field, replace

from whydiff.metrics.deviation import Deviations, get_max_error, get_max_error_ratio
from whydiff.metrics.formats import Format
from whydiff.metrics.limits import MAX_USABLE_ERROR
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.tolerance import Tolerance
from whydiff.records import Record
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool


class Score(Record):
    # One entry per sample.
    deviations: list[Deviations]
    # None without a tolerance.
    meets_tolerance: bool | None
    # The sample index and the name of each output that exceeds the tolerance.
    violations: frozenset[tuple[int, str]]
    # The largest error that counts towards an unusable output. One level of an integer image does not.
    severity: float

    @property
    def error_ratios(self) -> list[float]:
        return list(map(get_max_error_ratio, self.deviations))

    @property
    def is_within_noise(self) -> bool:
        return max(self.error_ratios) <= 1

    @property
    def is_acceptable(self) -> bool:
        """Whether nothing is left to find or to fix."""
        if self.meets_tolerance is not None:
            return self.meets_tolerance
        return self.is_within_noise and self.severity <= MAX_USABLE_ERROR

    @functools.cached_property
    def sample(self) -> int:
        """The index of the sample that is furthest off."""
        failing, ratios = {index for index, _ in self.violations}, self.error_ratios
        return max(range(len(ratios)), key=lambda i: (i in failing, ratios[i] > 1, get_max_error(self.deviations[i])))

    @property
    def error(self) -> float:
        return get_max_error(self.deviations[self.sample])


class Baseline(Record):
    """Tensors are kept on disk, so that memory does not grow with the number of samples."""

    # The model's own outputs in fp32, and what the target is held to. They differ where a reference was given.
    fp32_outputs: Sequence[Feeds]
    expected_outputs: Sequence[Feeds]
    noise_floors: tuple[NoiseFloor, ...]
    # The formats whose rounding the noise floors hold.
    formats: frozenset[Format]
    tolerance: Tolerance
    # A given reference that was rejected. The report still shows the error against it, as the user sees it.
    rejected_outputs: Sequence[Feeds] | None = None
    spool: Spool = field(default_factory=Spool)

    @functools.cached_property
    def _scores(self) -> dict[int, tuple[Sequence[Feeds], Score]]:
        return {}

    def score(self, outputs: Sequence[Feeds]) -> Score:
        """Scores outputs of the target against the expected ones, once."""
        if id(outputs) not in self._scores:
            self._scores[id(outputs)] = outputs, self.compare(outputs)
        return self._scores[id(outputs)][1]

    def compare(
        self, outputs: Iterable[Feeds], against: Sequence[Feeds] | None = None, is_emulated: bool = False
    ) -> Score:
        """Scores as many samples as `outputs` has. `is_emulated` says that no runtime produced them."""
        deviations, violations, severity = [], set(), 0.0
        samples = zip(self.noise_floors, outputs, against or self.expected_outputs, strict=False)
        for index, (noise_floor, actual, expected) in enumerate(samples):
            noise_floor = replace(noise_floor, is_emulated=True) if is_emulated else noise_floor
            measured = noise_floor.measure(actual, expected)
            if against is None and self.expected_outputs is not self.fp32_outputs and get_max_error_ratio(measured) > 1:
                # The rounding error of a given reference is no fault of the target's.
                for name, other in noise_floor.measure(actual, self.fp32_outputs[index]).items():
                    if other.error_ratio < measured[name].error_ratio:
                        measured[name] = replace(measured[name], error_ratio=other.error_ratio, mismatch=other.mismatch)
            deviations.append(measured)
            severity = max([severity, *(noise_floor.get_severity(n, d, expected[n]) for n, d in measured.items())])
            if self.tolerance:
                violations |= {(index, n) for n in measured if not self.tolerance.is_met(actual[n], expected[n])}
        meets_tolerance = not violations if self.tolerance else None
        return Score(
            deviations=deviations, meets_tolerance=meets_tolerance, violations=frozenset(violations), severity=severity
        )

    def get_floor(self, sample: int) -> float:
        return get_max_error(self.noise_floors[sample].floors)

    def replace_noise_floor(self, sample: int, noise_floor: NoiseFloor) -> Baseline:
        return replace(self, noise_floors=(*self.noise_floors[:sample], noise_floor, *self.noise_floors[sample + 1 :]))

    def add_noise_samples(self, emulated_outputs: Iterable[Feeds]) -> Baseline:
        samples = zip(self.noise_floors, emulated_outputs, self.fp32_outputs, strict=True)
        return replace(
            self, noise_floors=tuple(floor.add_sample(emulated, fp32, self.spool) for floor, emulated, fp32 in samples)
        )

"""The user's tolerance, and the verdict that follows from it or from the noise floor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from whydiff.errors import UsageError
from whydiff.metrics.deviation import compute_discrete_distances, describe_structure_mismatch, measure_deviation
from whydiff.metrics.formats import FP32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.statistics import flatten_sequence
from whydiff.records import Verdict

# Relative L2 error up to which outputs agree to fp32 noise.
MAX_MATCH_ERROR = NOISE_MARGIN * FP32.min_noise_floor


@dataclass(frozen=True)
class Tolerance:
    """`numpy.allclose`'s formula, in which an omitted tolerance is 0, and a minimum cosine similarity."""

    atol: float | None = None
    rtol: float | None = None
    cosine: float | None = None

    def __post_init__(self) -> None:
        for name, low, high in (("atol", 0, math.inf), ("rtol", 0, math.inf), ("cosine", -1, 1)):
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise UsageError(f"--{name} is {value}. Give a number from {low} to {high}.")

    def __bool__(self) -> bool:
        return (self.atol, self.rtol, self.cosine) != (None, None, None)

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in vars(self).items() if value is not None)

    def is_met(self, actual: Any, expected: Any) -> bool:
        if describe_structure_mismatch(actual, expected):
            return False
        actual, expected = (np.asarray(flatten_sequence(value)) for value in (actual, expected))
        if expected.dtype.kind in "OUS":
            return np.array_equal(actual, expected)
        floats = actual.astype(np.float64), expected.astype(np.float64)
        if self.cosine is not None and measure_deviation(*floats).cosine < self.cosine:
            return False
        if self.atol is None and self.rtol is None:
            return True
        if expected.dtype.kind in "iu":
            limits = (self.atol or 0) + (self.rtol or 0) * np.abs(floats[1])
            return bool((compute_discrete_distances(actual, expected) <= limits).all())
        return bool(np.allclose(*floats, rtol=self.rtol or 0, atol=self.atol or 0, equal_nan=True))


def decide_verdict(error: float, is_within_noise: bool, meets_tolerance: bool | None) -> Verdict:
    if meets_tolerance is not None:
        return "match" if meets_tolerance else "diverges"
    return "diverges" if not is_within_noise else "match" if error <= MAX_MATCH_ERROR else "expected"

"""Summaries that the analysis measures and that reports store unchanged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ValueRange:
    """The magnitudes in one tensor of the reference run, against the format that has to hold them."""

    tensor: str
    format: str
    # The smallest normal and the largest magnitude of the format. For a quantizer: its step and its limit.
    format_min: float
    format_max: float
    # counts[i] values have a magnitude in [2**(first_exponent + i), 2**(first_exponent + i + 1)).
    first_exponent: int
    counts: tuple[int, ...]
    zeros: int


@dataclass(frozen=True)
class ProfilePoint:
    """The predicted error of one node's output, as the model is and with every candidate fault repaired."""

    position: int
    node: str
    error: float
    floor: float

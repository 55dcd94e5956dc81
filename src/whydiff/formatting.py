"""Formats numbers for messages."""

import math

# Magnitudes printed as integers. Two significant digits would put the others in exponent notation.
_MIN_PLAIN, _MAX_PLAIN = 10, 1e6


def format_number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.0f}" if _MIN_PLAIN <= abs(value) < _MAX_PLAIN else f"{value:.2g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Shapes as text: trtexec's syntax, with ranges."""

import re
from collections.abc import Iterable

from whydiff.errors import UsageError
from whydiff.tensors.spec import Shape

# Samples per range of sizes: both ends, and two geometric steps between them.
RANGE_STEPS = 4
_ENTRY = re.compile(r"\s*(?:'([^']+)'|([^,'\s][^,']*)):([^,:']*)(?:,|\Z)")
_AXIS = re.compile(r"([0-9]{1,12})(?:\.\.([0-9]{1,12}))?")
_EXAMPLE = "Write it like image:1x3x224x224,mask:1x8, or with a range like audio:1x80x100..3000."


def format_shape(shape: Iterable[int | str | None]) -> str:
    return "[" + ", ".join("?" if axis is None else str(axis) for axis in shape) + "]"


def parse_shapes(text: str) -> list[dict[str, Shape]]:
    """One set of shapes, or several where an axis is a range. All ranges advance together."""
    ranges: dict[str, list[tuple[int, int]]] = {}
    position = 0
    while position < len(text) or not ranges:
        entry = _ENTRY.match(text, position)
        if not entry:
            raise UsageError(f"--shapes: {text[position:]!r} is not NAME:SHAPE. {_EXAMPLE}")
        name, axes = entry[1] or entry[2], entry[3].strip()
        if name in ranges:
            raise UsageError(f"--shapes gives {name!r} twice. For several sizes, write a range like 100..3000.")
        ranges[name] = [] if axes == "scalar" else [_parse_axis(name, axis) for axis in axes.lower().split("x")]
        position = entry.end()
    sets: list[dict[str, Shape]] = []
    for step in range(RANGE_STEPS):
        shapes = {name: tuple(_interpolate_size(*axis, step) for axis in axes) for name, axes in ranges.items()}
        if shapes not in sets:
            sets.append(shapes)
    return sets


def _parse_axis(name: str, text: str) -> tuple[int, int]:
    axis = _AXIS.fullmatch(text.strip())
    if not axis:
        raise UsageError(f"--shapes: {text!r} in the shape of {name!r} is not a size. {_EXAMPLE}")
    low, high = int(axis[1]), int(axis[2] or axis[1])
    if low > high:
        raise UsageError(f"--shapes: the range {text} of {name!r} runs backwards. Write {high}..{low}.")
    return low, high


def _interpolate_size(low: int, high: int, step: int) -> int:
    if step == 0 or low == high:
        return low
    start = max(low, 1)
    return round(start * (high / start) ** (step / (RANGE_STEPS - 1)))

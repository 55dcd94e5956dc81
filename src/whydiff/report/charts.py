"""Geometry of the page's charts. Coordinates are percentages from the top left, so a chart fits any width."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from whydiff.formatting import format_count, format_number
from whydiff.metrics.summaries import ProfilePoint, ValueRange
from whydiff.report.results import Finding

# Decades shown, tick intervals, and decades of margin above the maximum. Chosen to keep the labels legible.
_MAX_DECADES, _MAX_LOG_INTERVALS, _MARGIN_DECADES = 12, 7, 0.2
# No floating-point format reaches further than this from 2**0.
_MAX_EXPONENT = 1100


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    floor_y: float
    point: ProfilePoint
    culprit: bool
    finite: bool


@dataclass(frozen=True)
class ProfileChart:
    marks: list[Mark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    height: float
    side: Literal["below", "within", "above"]
    bin_count: int
    title: str


@dataclass(frozen=True)
class Histogram:
    bars: list[Bar]
    ticks: list[Tick]
    # Where the format's range begins and ends.
    low: Tick
    high: Tick


def create_profile_chart(profile: Sequence[ProfilePoint], findings: Iterable[Finding]) -> ProfileChart:
    """Error and floor on a log scale, with zero on the bottom edge and what is not finite on the top edge."""
    points = sorted(profile, key=lambda point: point.position)
    culprits = {node for finding in findings for node in finding.nodes}
    logs = [math.log10(value) for point in points for value in (point.error, point.floor) if 0 < value < math.inf]
    top = math.floor(max(logs, default=-1) + _MARGIN_DECADES) + 1
    bottom = max(math.floor(min(logs, default=-7)), top - _MAX_DECADES)
    first, span = points[0].position, max(points[-1].position - points[0].position, 1)

    # What is not finite gets a separate line, above the scale.
    unbounded = not all(math.isfinite(point.error) and math.isfinite(point.floor) for point in points)
    edge = top + (top - bottom) / 6 if unbounded else top
    decades = _choose_ticks(bottom, top, _MAX_LOG_INTERVALS)
    y_ticks = [Tick(_to_percent(decade, edge, bottom), _format_power_of_ten(decade)) for decade in decades]

    def height(value: float) -> float:
        if not math.isfinite(value):
            return 0
        return 100 if value <= 0 else min(100, _to_percent(math.log10(value), edge, bottom))

    def create_mark(point: ProfilePoint) -> Mark:
        x, is_finite = _to_percent(point.position - first, 0, span), math.isfinite(point.error)
        return Mark(x, height(point.error), height(point.floor), point, point.node in culprits, is_finite)

    x_ticks = [Tick(_to_percent(at - first, 0, span), f"{at:,}") for at in _choose_ticks(first, first + span)]
    return ProfileChart(list(map(create_mark, points)), x_ticks, [*y_ticks, Tick(0, "∞")] if unbounded else y_ticks)


def create_histogram(values: ValueRange) -> Histogram:
    """One bar for each power of two. Heights are logarithmic, since a single value out of range is a fault."""
    bins: Counter[int] = Counter()
    for exponent, bin_count in enumerate(values.counts, values.first_exponent):
        if bin_count > 0:
            bins[max(-_MAX_EXPONENT, min(exponent, _MAX_EXPONENT))] += bin_count
    low, high = _clamp_log2(values.format_min), _clamp_log2(values.format_max)
    start, end = min(low, high, *bins) - 2, max(low, high, *bins) + 3
    max_log_count = math.log(2 * max(bins.values(), default=1))
    bars = [
        Bar(
            _to_percent(exponent, start, end),
            round(88 / (end - start), 3),
            round(76 * math.log(2 * bin_count) / max_log_count, 2),
            "above" if exponent >= high else "below" if exponent + 1 <= low else "within",
            bin_count,
            f"{format_count(bin_count, 'value')} from 2^{exponent} to 2^{exponent + 1}",
        )
        for exponent, bin_count in bins.items()
    ]
    per_decade = math.log2(10)
    decades = _choose_ticks(math.ceil(start / per_decade), math.floor(end / per_decade), _MAX_LOG_INTERVALS)
    return Histogram(
        bars,
        [Tick(_to_percent(decade * per_decade, start, end), _format_power_of_ten(decade)) for decade in decades],
        Tick(_to_percent(low, start, end), format_number(values.format_min)),
        Tick(_to_percent(high, start, end), format_number(values.format_max)),
    )


def compute_log_lengths(values: Sequence[float]) -> list[float]:
    """Bar lengths on a log scale that starts a decade below the least value. What is not finite fills the row."""
    logs = {value: math.log10(value) for value in values if 0 < value < math.inf}
    low, high = min(logs.values(), default=0) - 1, max(logs.values(), default=0) + _MARGIN_DECADES
    return [_to_percent(logs[value], low, high) if value in logs else 0 if value <= 0 else 100 for value in values]


def _to_percent(value: float, start: float, end: float) -> float:
    return round(100 * (value - start) / (end - start), 2)


def _clamp_log2(value: float) -> float:
    return math.log2(value) if 0 < value < math.inf else -_MAX_EXPONENT if value <= 0 else _MAX_EXPONENT


def _format_power_of_ten(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -2 <= exponent <= 3 else f"1e{exponent}"


def _choose_ticks(low: int, high: int, max_intervals: int = 5) -> range:
    """The multiples, from `low` to `high`, of the least round step that leaves at most `max_intervals` intervals."""
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    step = next(step for step in steps if step * max_intervals >= high - low)
    return range(-(-low // step) * step, high + 1, step)

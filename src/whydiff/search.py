"""Searches over lists of any items, driven by a predicate."""

from collections.abc import Callable, Iterator, Sequence

# Items. Windows are at least this far apart, so that most fusions lie between two of them.
MIN_WINDOW_STRIDE = 16
MAX_WINDOW_COUNT = 100
# Cost differences below this are rounding.
COST_EPSILON = 1e-9


def minimize_subset[Item](
    items: Sequence[Item], holds: Callable[[list[Item]], bool], max_trials: int = 64
) -> list[Item]:
    """A small sublist for which `holds` is true, given that it is for the whole list and is not for an empty one."""
    kept, chunk_size, trial_count = list(items), len(items), 0
    while chunk_size > 1:
        chunk_size, start = (chunk_size + 1) // 2, 0
        while start < len(kept) and trial_count < max_trials:
            remainder = kept[:start] + kept[start + chunk_size :]
            trial_count += bool(remainder)
            if remainder and holds(remainder):
                kept = remainder
            else:
                start += chunk_size
    return kept


def find_min_prefix(count: int, holds: Callable[[int], bool], relative_tolerance: float = 0.0) -> int | None:
    """The smallest n from 1 to `count` for which the monotonic `holds(n)` is true, to within `relative_tolerance`."""
    low, high = 0, 1
    while not holds(min(high, count)):
        if high >= count:
            return None
        low, high = high, 2 * high
    high = min(high, count)
    while high - low > max(1, int(high * relative_tolerance)):
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def generate_windows(count: int) -> Iterator[list[range]]:
    """Sets of windows over `count` items, for one cut in each, where a cut at the wrong index hides the fault.

    Each set is followed by one that is shifted by half a stride, and then by a sparser one.
    """
    stride = max(MIN_WINDOW_STRIDE, count // MAX_WINDOW_COUNT)
    while stride < count:
        for start in (stride // 4, 3 * stride // 4):
            yield [range(low, min(low + stride * 3 // 4, count)) for low in range(start, count, stride)]
        stride = 3 * stride + 1
    yield [range(count // 3, 2 * count // 3)]


def find_cheapest_subset(count: int, cost: Callable[[int], float]) -> int:
    """A subset of `count` items, as a bit mask, whose cost no single change lowers. It is empty if none beats that."""

    def descend_from(mask: int) -> tuple[float, int]:
        min_cost, has_improved = cost(mask), True
        while has_improved:
            has_improved = False
            for bit in range(count):
                if (new_cost := cost(mask ^ 1 << bit)) < min_cost - COST_EPSILON:
                    min_cost, mask, has_improved = new_cost, mask ^ 1 << bit, True
        return min_cost, mask

    starts = [0, *(sum(1 << bit for bit in range(stride - 1, count, stride)) for stride in (1, 2, 3))]
    min_cost, mask = min(map(descend_from, starts))
    return mask if min_cost < cost(0) - COST_EPSILON else 0

"""Ranked lists whose order rounding may change, as after a TopK or a NonMaxSuppression."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from whydiff.metrics.statistics import estimate_rms, is_float_array
from whydiff.tensors.spec import Array, Feeds

# Each item is compared with this many neighbours on each side, in each of a few sort orders.
NEIGHBOUR_COUNT = 4
MAX_SORT_KEYS = 4
# Items. Up to this many that sorting leaves unmatched are compared pairwise.
MAX_PAIRWISE_ITEMS = 512
# Features. More add little to the identity of an item.
MAX_FEATURES = 32
# RMS values. NaN and larger values are clipped to it, so that distances stay finite.
MAX_FEATURE_MAGNITUDE = 1e3


@dataclass(frozen=True, eq=False)
class Ties:
    """In each row, position i may hold the items whose expected positions lie in [start[i], stop[i])."""

    start: Array
    stop: Array
    # Of the tensor that was ranked into these rows.
    shape: tuple[int, ...]
    axis: int


@dataclass(frozen=True, eq=False)
class IndexCandidates:
    """The indices that an ArgMax may select in each row."""

    # Each score's distance from the row's best, in units of the row's largest rounding error.
    gaps: Array
    margin: float

    def count_excluded(self, indices: Array) -> int:
        flat = np.ravel(indices).astype(np.int64)
        is_valid = (flat >= 0) & (flat < self.gaps.shape[1])
        gaps = self.gaps[np.arange(len(flat)), np.where(is_valid, flat, 0)]
        return int(np.count_nonzero(~is_valid | (gaps > self.margin)))


def find_ties(scores: Array, axis: int, tolerance: Array | float) -> Ties | None:
    """The ties among `scores`, which are sorted along `axis`, that lie within `tolerance` of each other."""
    length = scores.shape[axis]
    rows, tolerances = (
        np.moveaxis(np.broadcast_to(array, scores.shape), axis, -1).reshape(-1, length) for array in (scores, tolerance)
    )
    rows = np.where(rows[:, :1] > rows[:, -1:], -rows, rows)
    start = np.broadcast_to(np.arange(length, dtype=np.int32), rows.shape).copy()
    stop = start + 1
    has_ties = (np.abs(np.diff(rows)) <= np.maximum(tolerances[:, 1:], tolerances[:, :-1])).any(axis=1)
    for index in np.flatnonzero(has_ties):
        start[index] = np.searchsorted(rows[index], rows[index] - tolerances[index], "left")
        stop[index] = np.searchsorted(rows[index], rows[index] + tolerances[index], "right")
    return Ties(start, stop, scores.shape, axis % scores.ndim) if has_ties.any() else None


def match_tied_items(actual: Feeds, expected: Feeds, ties: Ties) -> Feeds:
    """`actual` with tied items in the expected order. An item moves as a whole, with its part of every output."""
    row_count, length = ties.start.shape
    candidate_axes = {
        name: [
            axis
            for axis, size in enumerate(array.shape)
            if size == length and (math.prod(array.shape[:axis]) == row_count or row_count == 1)
        ]
        + [ties.axis] * (array.shape == ties.shape)
        for name, array in expected.items()
        if isinstance(array, np.ndarray) and array.size and np.shape(actual[name]) == array.shape
        if all(getattr(side, "dtype", np.dtype(object)).kind in "fiubV" for side in (array, actual[name]))
    }
    # Another axis may have the list's length by chance.
    choices = {tuple((name, axes[index]) for name, axes in candidate_axes.items() if axes) for index in (0, -1)}
    results = [_match_along_axes(dict(choice), actual, expected, ties) for choice in sorted(choices) if choice]
    return min(results, key=lambda result: result[0])[1] if results else actual


def _match_along_axes(axes: dict[str, int], actual: Feeds, expected: Feeds, ties: Ties) -> tuple[float, Feeds]:
    """The remaining squared distance, and the reordered outputs."""
    row_count, length = ties.start.shape

    def get_item_axis(name: str) -> int:
        """Where the list's axis must go for the array to reshape to (rows, items, features)."""
        return -1 if expected[name].shape == ties.shape else axes[name] if row_count > 1 else 0

    def to_items(name: str, array: Array) -> Array:
        return np.moveaxis(array, axes[name], get_item_axis(name)).reshape(row_count, length, -1)

    def extract_features(outputs: Feeds) -> Array:
        features = [_normalize_array(to_items(name, outputs[name]), expected[name]) for name in axes]
        return np.concatenate([part[..., :: math.ceil(part.shape[2] / MAX_FEATURES)] for part in features], 2)

    actual_features, expected_features = extract_features(actual), extract_features(expected)
    order = np.tile(np.arange(length), (row_count, 1))
    is_open = (ties.stop - ties.start > 1).any(axis=1) & (actual_features != expected_features).any(axis=(1, 2))
    for row in np.flatnonzero(is_open):
        order[row] = _match_row(actual_features[row], expected_features[row], ties.start[row], ties.stop[row])
    reordered = dict(actual)
    for name, axis in axes.items():
        moved_shape = np.moveaxis(actual[name], axis, get_item_axis(name)).shape
        items = np.take_along_axis(to_items(name, actual[name]), order[..., None], 1)
        reordered[name] = np.moveaxis(items.reshape(moved_shape), get_item_axis(name), axis)
    distance = np.sum((np.take_along_axis(actual_features, order[..., None], 1) - expected_features) ** 2)
    return float(distance), reordered


def _normalize_array(array: Array, expected: Array) -> Array:
    """Floats in units of their RMS. Integers stay as they are, so that an index identifies its item."""
    if not is_float_array(expected):
        return array.astype(np.float64)
    scaled = np.nan_to_num(array.astype(np.float64) / (estimate_rms(expected) or 1.0), nan=MAX_FEATURE_MAGNITUDE)
    return scaled.clip(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)


def _match_row(actual: Array, expected: Array, start: Array, stop: Array) -> Array:
    """For each expected item, the index of an actual one. The nearest pairs are matched first, in O(n log n)."""
    identity = np.arange(len(expected))
    order, is_taken = np.full(len(expected), -1), np.zeros(len(expected), bool)

    def match_nearest(items: Array, candidates: Array) -> None:
        items, candidates = (array.ravel() for array in np.broadcast_arrays(items[:, None], candidates))
        is_allowed = (start[candidates] <= items) & (items < stop[candidates])
        items, candidates = items[is_allowed], candidates[is_allowed]
        distances = np.sum((expected[items] - actual[candidates]) ** 2, axis=1)
        by_distance = np.lexsort((items != candidates, distances))
        for item, candidate in zip(items[by_distance].tolist(), candidates[by_distance].tolist(), strict=True):
            if order[item] < 0 and not is_taken[candidate]:
                order[item], is_taken[candidate] = candidate, True

    offsets, neighbours = np.arange(-NEIGHBOUR_COUNT, NEIGHBOUR_COUNT + 1), [identity[:, None]]
    for feature in np.argsort(-expected.std(axis=0))[:MAX_SORT_KEYS]:
        by_key = np.argsort(actual[:, feature], kind="stable")
        positions = np.searchsorted(actual[by_key, feature], expected[:, feature])
        neighbours.append(by_key[np.clip(positions[:, None] + offsets, 0, len(actual) - 1)])
    if len(expected) > MAX_PAIRWISE_ITEMS:
        match_nearest(identity, np.concatenate(neighbours, axis=1))
    if 0 < np.count_nonzero(order < 0) <= MAX_PAIRWISE_ITEMS:
        match_nearest(identity[order < 0], identity[None, ~is_taken])
    if (order < 0).any() or not np.sum((actual[order] - expected) ** 2) < np.sum((actual - expected) ** 2):
        return identity
    return order

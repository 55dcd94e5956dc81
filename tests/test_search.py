import math
from itertools import pairwise
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whydiff import search
from whydiff.search import find_cheapest_subset, find_min_prefix, generate_windows, minimize_subset

seeded = settings(derandomize=True, database=None, deadline=None)


@st.composite
def draw_items_and_subset(draw):
    items = draw(st.permutations(range(draw(st.integers(1, 60)))))
    return items, draw(st.sets(st.sampled_from(items), min_size=1))


@seeded
@given(draw_items_and_subset())
def test_minimize_subset_returns_exactly_the_required_items_in_order(problem):
    items, required = problem
    assert minimize_subset(items, required.issubset, max_trials=1000) == [item for item in items if item in required]


@seeded
@given(draw_items_and_subset())
def test_minimize_subset_keeps_one_of_several_sufficient_items(problem):
    items, sufficient = problem
    [item] = minimize_subset(items, lambda subset: not sufficient.isdisjoint(subset))
    assert item in sufficient


@seeded
@given(draw_items_and_subset(), st.integers(0, 12))
def test_minimize_subset_stays_within_max_trials_and_its_result_holds(problem, max_trials):
    items, required = problem
    holds = Mock(side_effect=required.issubset)
    assert required.issubset(minimize_subset(items, holds, max_trials))
    assert holds.call_count <= max_trials
    assert all(0 < len(call.args[0]) < len(items) for call in holds.call_args_list)


@seeded
@given(st.integers(0, 1023))
def test_minimize_subset_finds_one_item_in_logarithmic_trials(required):
    holds = Mock(side_effect=lambda subset: required in subset)
    assert minimize_subset(range(1024), holds) == [required]
    assert holds.call_count <= 2 * 10


@pytest.mark.parametrize("items", [[], ["a"]])
def test_minimize_subset_runs_no_trial_for_fewer_than_two_items(items):
    holds = Mock()
    assert minimize_subset(items, holds) == items
    holds.assert_not_called()


def test_find_min_prefix_is_exact_and_stays_in_range():
    for count in range(1, 70):
        for threshold in range(1, count + 2):
            arguments = []

            def holds(length, threshold=threshold, arguments=arguments):
                arguments.append(length)
                return length >= threshold

            assert find_min_prefix(count, holds) == (threshold if threshold <= count else None)
            assert min(arguments) >= 1 and max(arguments) <= count
            assert len(set(arguments)) == len(arguments) <= 2 * math.ceil(math.log2(threshold)) + 1


@seeded
@given(st.integers(1, 10_000), st.integers(0, 10_000), st.floats(0, 0.5))
def test_find_min_prefix_overestimates_by_at_most_relative_tolerance(threshold, extra_count, relative_tolerance):
    length = find_min_prefix(threshold + extra_count, lambda n: n >= threshold, relative_tolerance)
    assert threshold <= length <= threshold + extra_count
    assert length - threshold <= length * relative_tolerance


@seeded
@given(st.integers(2, 20_000))
def test_windows_are_nonempty_disjoint_and_in_range(count):
    for windows in generate_windows(count):
        assert 0 < len(windows) <= 1.1 * search.MAX_WINDOW_COUNT
        assert all(0 <= window.start < window.stop <= count for window in windows)
        assert all(first.stop < second.start for first, second in pairwise(windows))


@seeded
@given(st.integers(search.MIN_WINDOW_STRIDE + 1, 5000))
def test_two_shifted_window_sets_cover_every_index_from_the_first_window(count):
    first, shifted, *_ = generate_windows(count)
    assert {index for window in first + shifted for index in window} == set(range(first[0].start, count))


def test_a_short_list_has_one_window_over_its_middle_third():
    assert list(generate_windows(12)) == [[range(4, 8)]]


@seeded
@given(st.lists(st.integers(-9, 9).filter(bool), max_size=12))
def test_find_cheapest_subset_is_optimal_for_additive_costs(costs):
    mask = find_cheapest_subset(len(costs), lambda mask: sum(c for bit, c in enumerate(costs) if mask >> bit & 1))
    assert mask == sum(1 << bit for bit, cost in enumerate(costs) if cost < 0)


@seeded
@given(st.lists(st.integers(0, 20), min_size=32, max_size=32))
def test_find_cheapest_subset_is_a_local_minimum_that_improves_on_the_empty_set(costs):
    mask = find_cheapest_subset(5, costs.__getitem__)
    assert all(costs[mask] <= costs[mask ^ 1 << bit] for bit in range(5))
    assert mask == 0 or costs[mask] < costs[0]


@pytest.mark.parametrize("optimum", [0b111111, 0b101010, 0b100100])
def test_find_cheapest_subset_finds_an_isolated_periodic_optimum(optimum):
    assert find_cheapest_subset(6, lambda mask: -1 if mask == optimum else mask.bit_count()) == optimum


def test_find_cheapest_subset_ignores_differences_below_cost_epsilon():
    assert find_cheapest_subset(4, lambda mask: -mask.bit_count() * search.COST_EPSILON / 8) == 0

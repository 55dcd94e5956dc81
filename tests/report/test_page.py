from __future__ import annotations

import itertools
import math
import random
import re
from dataclasses import replace

import pytest
from report.examples import DIAGNOSE, EXAMPLES, FIX, OVERFLOW, create_large_report, create_random_report

from whydiff.metrics.summaries import ProfilePoint, ValueRange
from whydiff.report import charts, drawing, to_html, wording
from whydiff.report.results import Neighbour


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_page_gives_the_terminals_headline_and_refers_to_nothing_outside(command: str) -> None:
    page = to_html(EXAMPLES[command])
    assert page.startswith("<!DOCTYPE html>")
    assert f"<h1>{wording.create_headline(EXAMPLES[command]).label}</h1>" in page
    assert not re.search(r'<script|src=|url\(|@import|href="[^#]| style=', page)


def test_any_report_renders_with_finite_coordinates() -> None:
    for seed in range(150):
        page = to_html(create_random_report(seed))
        assert page.replace("\n", "").isprintable(), seed
        assert not re.search(r'="[^"]*\b(nan|inf)\b', page), seed


def test_a_large_page_stays_small_and_counts_what_it_leaves_out() -> None:
    page = to_html(create_large_report(FIX))
    assert len(page) < 4_000_000
    assert page.count('class="card finding"') == 300
    assert page.count(" open>") == 3
    assert "50,000 nodes" in page
    assert "49,700 more nodes in the JSON" in page


def test_the_profile_is_logarithmic_with_zero_and_infinity_at_the_edges() -> None:
    errors = (0.0, 1e-4, 1e-3, 1e-2, math.inf, math.nan)
    points = [ProfilePoint(index, f"n{index}", error, 1e-4) for index, error in enumerate(errors)]
    chart = charts.create_profile_chart(points, [replace(OVERFLOW, nodes=("n2",))])
    zero, low, middle, high, infinite, undefined = (mark.y for mark in chart.marks)
    assert (zero, infinite, undefined) == (100, 0, 0)
    assert low - middle == pytest.approx(middle - high, abs=0.02)
    assert charts.Tick(middle, "1e-3") in chart.y_ticks
    assert [tick.label for tick in chart.y_ticks if tick.at == 0] == ["∞"]
    assert [mark.point.node for mark in chart.marks if mark.culprit] == ["n2"]
    assert to_html(DIAGNOSE).count('<circle class="culprit"') == 4


def test_the_histogram_shows_a_single_value_out_of_range() -> None:
    counts = (1, 10**9, *[0] * 28, 5, 1)
    chart = charts.create_histogram(ValueRange("x", "fp16", 2.0**-14, 65504.0, -15, counts, 0))
    assert [bar.side for bar in chart.bars] == ["below", "within", "within", "above"]
    assert chart.bars[1].x == chart.low.at
    assert chart.bars[-1].x >= chart.high.at
    assert chart.bars[-1].height > 2


def test_boxes_never_overlap_and_edges_point_down() -> None:
    for seed in range(50):
        rng = random.Random(seed)
        nodes = [
            Neighbour(str(index), "Add", tuple(str(rng.randrange(15)) for _ in range(rng.randrange(4))), False)
            for index in range(15)
        ]
        picture = drawing.draw_neighbourhood(nodes)
        for box in picture.boxes:
            assert 0 <= box.x <= picture.width - box.width
            assert 0 <= box.y <= picture.height - box.height
        for first, second in itertools.combinations(picture.boxes, 2):
            assert first.y != second.y or abs(first.x - second.x) > first.width
            assert first.y < second.y or first.node.name not in second.node.inputs


def test_a_huge_neighbourhood_is_cut_around_its_culprit() -> None:
    picture = drawing.draw_neighbourhood(
        [Neighbour(str(index), "Add", (str(index - 1),), index == 900) for index in range(2000)]
    )
    assert picture.omitted_count == 2000 - drawing.MAX_NODES
    assert any(box.node.culprit for box in picture.boxes)

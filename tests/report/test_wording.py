import math
from dataclasses import replace

import pytest
from report.examples import DIAGNOSE, FIX, REDUCE, REPAIR

from whydiff.metrics.deviation import measure_deviation
from whydiff.report import to_html, to_text, wording

NAN_COUNT = "8 of 32 values are NaN or Inf"
FLOOR = "where fp16 rounding alone gives 0.003"


def create_report(error, mismatch=None, base=DIAGNOSE, **fields):
    output = replace(DIAGNOSE.outputs[1], error=error, mismatch=mismatch)
    return replace(base, **{"error": error, "outputs": (output,)} | fields)


def create_fix_report(before, after, mismatch=None, **fields):
    return create_report(before, mismatch, FIX, fix=replace(REPAIR, error_before=before, error_after=after, **fields))


SENTENCES = {
    f"relative L2 error 0.24, {FLOOR}": create_report(0.24),
    f"relative L2 error 0.004, {FLOOR}": create_report(0.004, verdict="expected"),
    f"in hidden: {NAN_COUNT}": create_report(math.inf, NAN_COUNT),
    "NaN, Inf or a wrong shape": create_report(math.inf),
    "relative L2 error 0.004, outside the tolerance (atol 0)": create_report(0.004, pass_mark="atol 0"),
    f"relative L2 error 0.24, outside the tolerance (atol 0), {FLOOR}": create_report(0.24, pass_mark="atol 0"),
    "relative L2 error 0.002": create_report(0.002, pass_mark="atol 1", outputs=DIAGNOSE.outputs[:1]),
    "relative L2 error 0.004. In hidden: row 3": create_report(0.004, "row 3"),
    "relative L2 error 0.18, above the limit of 0.1 for usable outputs": create_report(0.18, floor=0.18),
    f"relative L2 error 0.24 -> 0.004, {FLOOR}": FIX,
    f"in hidden: {NAN_COUNT} -> relative L2 error 0.004, {FLOOR}": create_fix_report(math.inf, 0.004, NAN_COUNT),
    "relative L2 error 0.24 -> NaN, Inf or a wrong shape": create_fix_report(0.24, math.inf, "row 3", passed=False),
    "in hidden: shape [2]": create_fix_report(math.inf, math.inf, "shape [2]", passed=False, changes=()),
    "relative L2 error 0.5 -> 0.2, above the limit of 0.1 for usable outputs": (
        create_fix_report(0.5, 0.2, floor=0.2, passed=False)
    ),
    "2,400 nodes -> 6, with NaN, Inf or a wrong shape": (
        replace(REDUCE, reproducer=replace(REDUCE.reproducer, error=math.inf))
    ),
}


@pytest.mark.parametrize("expected", SENTENCES)
def test_the_headline_names_the_metric_and_the_exceeded_limit(expected):
    report = SENTENCES[expected]
    assert wording.create_headline(report).sentence == f"model.onnx on TensorRT 11.4: {expected}"
    for rendered in (to_text(report, 200), to_html(report)):
        assert "not finite" not in rendered and rendered.count("relative L2 error") <= 1


def test_integer_outputs_use_the_fraction_of_differing_elements():
    deviation = measure_deviation([1, 2, 3, 4], [1, 2, 3, 5])
    output = replace(DIAGNOSE.outputs[1], error=deviation.error, worst_row_error=deviation.max_row_error)
    assert "fraction of differing elements 0.25" in to_text(create_report(deviation.error, outputs=(output,)))


def test_the_page_shows_mismatches_and_unchecked_outputs():
    page = to_html(create_report(math.inf, "<b>", unchecked_outputs=("pooled",)))
    assert 'class="mismatch">&lt;b&gt;</td>' in page and "1 unchecked output<" in page

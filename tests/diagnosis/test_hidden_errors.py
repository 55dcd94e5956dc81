"""Outputs in which an error could hide, and correct ones that could look wrong."""

import numpy as np
import onnx
import pytest
from engine.catalogue import ENTRIES, WIDTH
from nets import Net
from planting import run

import whydiff


def get_causes(report):
    return [finding.cause for finding in report.findings]


def create_detection_model():
    """Eight boxes by score, of which the third and fourth are tied."""
    net = Net()
    scores = net.input("scores", np.float32([[0.9, 0.8, 0.7, 0.6999999, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05]]))
    best, order = net.op("/TopK", scores, [8], outputs=2)
    boxes = net.op("/Gather", net.input("boxes", net.normal(10, 4)), order)
    return net.model(best, order, boxes), net.feeds


def swap_columns(array, first):
    return np.concatenate([array[:, :first], array[:, [first + 1, first]], array[:, first + 2 :]], 1)


@pytest.mark.parametrize(
    ("change", "is_correct"),
    [
        (lambda *outputs: [swap_columns(array, 2) for array in outputs], True),
        (lambda *outputs: [swap_columns(array, 0) for array in outputs], False),
        (lambda best, order, boxes: [best, order, swap_columns(boxes, 2)], False),
        (lambda best, order, boxes: [best, order, np.sort(boxes, 1)], False),
    ],
)
def test_only_whole_tied_items_may_be_reordered(change, is_correct):
    model, feeds = create_detection_model()
    assert whydiff.diagnose(model, inputs=feeds, target=lambda f: change(*run(model, f).values())).ok == is_correct


@pytest.mark.parametrize("fill", [-1e4, -1e9, -3e38])
@pytest.mark.parametrize(("factor", "is_correct"), [(1, True), (1.5, False)])
def test_a_mask_in_an_output_hides_no_error(fill, factor, is_correct):
    net = Net()
    y = net.op("/Where", np.arange(WIDTH) < 20, net.linear("/out", net.input("x", net.normal(8, WIDTH)), WIDTH), fill)

    def run_target(feeds):
        return run(net.model(y), {"x": feeds["x"] * np.float32(factor)})

    assert whydiff.diagnose(net.model(y), inputs=net.feeds, target=run_target).ok == is_correct


def test_small_outputs_are_not_reported_as_a_harness_mistake():
    net = Net()
    y = net.op("/Mul", net.linear("/out", net.input("x", net.normal(8, WIDTH)), WIDTH), 1e-4)
    report = whydiff.diagnose(net.model(y), inputs=net.feeds, target=lambda f: run(net.model(y), {"x": np.cos(f["x"])}))
    assert get_causes(report) == ["unexplained"]


@pytest.mark.parametrize("target", ["onnxruntime", lambda feeds: 1 / (1 + np.exp(-feeds["x"]))])
def test_small_probabilities_may_come_from_a_fast_or_an_exact_sigmoid(target):
    net = Net()
    y = net.op("/Sigmoid", net.input("x", net.normal(8, WIDTH, std=0.5) - 12))
    assert whydiff.diagnose(net.model(y), inputs=net.feeds, target=target).ok


def test_a_predicted_overflow_is_rejected_where_its_rows_are_correct(tmp_path):
    model = ENTRIES["large-norm"].save(tmp_path)
    [output] = run(onnx.load(model), dict(np.load(model.with_suffix(".npz")))).values()
    output[:, 1::4] *= -1
    np.save(tmp_path / "y.npy", output)
    report = whydiff.diagnose(model, target=f"recorded:{tmp_path / 'y.npy'}", **ENTRIES["large-norm"].options(model))
    assert get_causes(report) == ["unexplained"]
    assert "repairs" not in report.findings[0].proof

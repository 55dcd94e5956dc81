"""A fix must hold on inputs that it has not seen, and against its own source."""

import numpy as np
import onnx
import pytest
from engine.catalogue import ENTRIES, WIDTH
from nets import Net
from repair.fixing import add_large_region, fix_and_check, run_emulated, run_exact

import whydiff
from whydiff.metrics.deviation import measure_error


def against_its_source(fixed, source):
    return whydiff.diagnose(fixed, target="emulate", reference=source, inputs=source.with_suffix(".npz"))


@pytest.mark.parametrize("size", [4e3, 5e4])
def test_a_mask_outweighs_large_scores(size, tmp_path):
    net = Net()
    # Scores far apart, so that rounding does not change the winner.
    ladder = np.float32([-1, -0.5, 0, 2, 1.5, 1, 0.5, 0.25])
    scores = net.op("/scores/Mul", net.input("x", np.tile(ladder, (8, 1))), size)
    bias = net.op("/mask/Mul", net.op("/mask/Sub", 1.0, net.input("keep", np.float32(np.arange(8) < 6))), -1e9)
    model = net.save(tmp_path / "m.onnx", net.op("/Softmax", net.op("/Add", scores, bias)))
    feeds = {"x": 3 * net.feeds["x"], "keep": np.float32(np.arange(8) < 1)}
    assert measure_error(run_emulated(fix_and_check(model)[1], feeds), run_exact(model, feeds)) < 1e-3


def test_a_row_that_is_all_masked(tmp_path):
    net = Net()
    keep = net.input("keep", np.tri(8, WIDTH, -1, dtype=np.float32))
    bias = net.op("/mask/Mul", net.op("/mask/Sub", 1.0, keep), -1e9)
    scores = net.op("/Add", net.input("x", net.normal(8, WIDTH)), bias)
    model = net.save(tmp_path / "m.onnx", net.linear("/mix", net.op("/Softmax", scores), WIDTH))
    assert against_its_source(fix_and_check(model)[1], model).ok


@pytest.mark.parametrize("seed", range(8))
def test_rescaled_constants_are_not_taken_for_the_sources(seed, tmp_path):
    net = Net(seed)
    model = net.save(tmp_path / "m.onnx", add_large_region(net))
    assert against_its_source(fix_and_check(model)[1], model).ok


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.cause or name == "masked"])
def test_a_fix_agrees_with_its_source(name, tmp_path):
    model = ENTRIES[name].save(tmp_path)
    assert against_its_source(fix_and_check(model)[1], model).ok


def test_quiet_rows_keep_their_magnitudes(tmp_path):
    net = Net()
    squares = (net.op("/Pow", net.input(name, net.normal(8, WIDTH, std=2000)), 2.0) for name in ("re", "im"))
    model = net.save(tmp_path / "m.onnx", net.op("/Log", net.op("/Sqrt", net.op("/Add", *squares))))
    feeds = {name: np.full((8, WIDTH), 0.02, np.float32) for name in net.feeds}
    assert measure_error(run_emulated(fix_and_check(model)[1], feeds), run_exact(model, feeds)) < 1e-3


def test_an_island_of_one_copy_is_a_change(tmp_path):
    net = Net()
    y = net.op("/Where", np.arange(WIDTH) < 20, net.input("x", net.normal(8, WIDTH)), -1e9)
    report, _ = fix_and_check(net.save(tmp_path / "m.onnx", y))
    assert [(change.kind, change.nodes) for change in report.fix.changes] == [("island", ("/Where",))]


def test_a_factor_inside_a_norm_lowers_its_ceiling(tmp_path):
    net = Net()
    x = net.input("x", net.normal(8, WIDTH, std=200))
    total = net.op("/Mul", net.op("/ReduceMean", net.op("/Pow", x, 2.0), [-1]), float(WIDTH))
    model = net.save(tmp_path / "m.onnx", net.op("/Div", x, net.op("/Sqrt", total)))
    report, fixed = fix_and_check(model)
    feeds = {"x": np.full((8, WIDTH), 3000, np.float32)}
    assert report.fix.widened_nodes == 0
    assert measure_error(run_emulated(fixed, feeds), run_exact(model, feeds)) < 2e-3


def test_a_sum_over_an_axis_that_grows(tmp_path):
    net = Net()
    x = net.input("x", net.normal(4, WIDTH, std=200))
    y = net.op("/Div", x, net.op("/Sqrt", net.op("/ReduceSum", net.op("/Mul", x, x), [0])))
    onnx.checker.check_model(model := net.save(tmp_path / "m.onnx", y, dynamic=True))
    feeds = {"x": net.normal(2000, WIDTH, std=200)}
    assert measure_error(run_emulated(fix_and_check(model)[1], feeds), run_exact(model, feeds)) < 2e-3

import numpy as np
import pytest
from nets import Net
from repair.fixing import WIDTH, add_large_region, fix_and_check, run_emulated, run_exact

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.metrics.deviation import measure_error


def reciprocal(net, x):
    mean = net.op("/ReduceMean", net.op("/Pow", net.op("/Cast", x, to=1), 2.0), [-1])
    return net.op("/Mul", x, net.op("/Div", 1.0, net.op("/Sqrt", net.op("/Add", mean, 1e-6))))


def centred(net, x):
    return net.norm("/norm", net.op("/Sub", x, net.op("/ReduceMean", x, [-1])))


def unit_length(net, x):
    length = net.op("/Sqrt", net.op("/ReduceSum", net.op("/Mul", x, x), [-1]))
    return net.op("/Div", x, net.op("/Clip", length, 1e-12))


def inverse_root(net, x):
    mean = net.op("/Mul", net.op("/ReduceSumSquare", x, [-1]), 1 / WIDTH)
    return net.op("/Mul", net.op("/Pow", net.op("/Add", mean, 1e-5), -0.5), x)


@pytest.mark.parametrize("norm", [lambda net, x: net.norm("/norm", x), reciprocal, centred, unit_length, inverse_root])
def test_a_rescaled_norm_is_right_on_rows_of_any_size(norm, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", norm(net, net.input("x", net.normal(8, WIDTH, std=200))))
    report, fixed = fix_and_check(model)
    assert ([change.kind for change in report.fix.changes], report.fix.widened_nodes) == (["rescale"], 0)
    feeds = {"x": net.normal(8, WIDTH) * np.float32([[0], [0.02], [0.1], [1], [30], [200], [3000], [15000]])}
    got, want = run_emulated(fixed, feeds), run_exact(model, feeds)
    assert not got[0].any()
    assert max(map(measure_error, got[1:], want[1:])) < 3e-3


def test_a_norm_whose_epsilon_matters_at_full_scale_gets_an_island(tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.norm("/n", net.input("x", net.normal(8, WIDTH, std=100)), epsilon=5e3))
    islands = {change.nodes for change in fix_and_check(model)[0].fix.changes if change.kind == "island"}
    # The mean itself overflows at 4 times the amplitude.
    assert islands == {("/n/Pow", "/n/ReduceMean"), ("/n/Add", "/n/Sqrt")}


@pytest.mark.parametrize("seed", range(16))
def test_large_tensors_stay_in_fp16_with_headroom(seed, tmp_path):
    net = Net(seed)
    model = net.save(tmp_path / "m.onnx", add_large_region(net))
    report, fixed = fix_and_check(model)
    assert (report.verdict, report.fix.widened_nodes) == ("diverges", 0)
    feeds = {"x": net.normal(8, WIDTH, std=2)}
    assert measure_error(run_emulated(fixed, feeds, Arithmetic()), run_exact(model, feeds)) < 5e-3

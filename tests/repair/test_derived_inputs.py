"""A fix is extended until it holds on inputs derived from the sample, and the report states their range."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from nets import Net
from repair.fixing import WIDTH, fix_and_check, run_emulated, run_exact

import whydiff
from whydiff.emulator.arithmetic import TENSORRT
from whydiff.metrics.deviation import measure_error
from whydiff.repair import stress_test
from whydiff.repair.derived_inputs import InputDeriver, Variation
from whydiff.report import from_json
from whydiff.targets.build_settings import BuildSettings
from whydiff.tensors.spec import TensorSpec

FLOAT, FLOAT16, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64


def measure_fixed_error(model, fixed, **feeds):
    feeds = dict(np.load(model.with_suffix(".npz"))) | feeds
    return measure_error(run_emulated(fixed, feeds), run_exact(model, feeds))


def save_pooling_model(path, net, frame_count):
    """The mean over time, as a sum divided by the frame count."""
    x = net.input("x", 40 + net.normal(frame_count, WIDTH))
    count = net.op("/count/Cast", net.op("/count/Shape", x, end=1), to=FLOAT)
    mean = net.op("/pool/Div", net.op("/pool/ReduceSum", x, [0]), count)
    return net.save(path, net.linear("/head", mean, WIDTH), dynamic=True)


@pytest.mark.parametrize(("dtype", "later"), [(np.float32, 731.7), (np.int64, 731)])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_an_exactly_representable_timestep(dtype, later, precision, tmp_path):
    net = Net()
    step = net.op("/Cast", net.input("timestep", np.array([768], dtype)), to=FLOAT)
    angles = net.op("/Mul", net.op("/Unsqueeze", step, [1]), 1e3 ** -np.linspace(0, 1, WIDTH))
    model = net.save(tmp_path / "m.onnx", net.linear("/mix", net.op("/Sin", angles), WIDTH))
    report, fixed = fix_and_check(model, precision=precision)
    assert measure_fixed_error(model, fixed, timestep=np.array([later], dtype)) < 0.01
    assert report.fix.widened_nodes <= 2


def test_a_scalar_whose_sample_shows_no_fault(tmp_path):
    net = Net()
    offset = net.op("/Sub", net.input("time", np.float32([1024])), 1000.0)
    model = net.save(tmp_path / "m.onnx", net.op("/Add", net.input("x", net.normal(8, WIDTH, std=30)), offset))
    report, fixed = fix_and_check(model, precision="bf16")
    assert report.verdict == "expected"
    assert measure_fixed_error(model, fixed, time=np.float32([1003.9])) < 0.01


@pytest.mark.parametrize("length", [8203, 4107, 2051])
def test_every_length_update_is_widened(length, tmp_path):
    net = Net()
    lengths = net.input("lengths", np.int64([length, length - 4, length - 8]))
    for index in range(3):
        halved = net.op(f"/{index}/Div", net.op(f"/{index}/Sub", net.op(f"/{index}/Cast", lengths, to=FLOAT), 1.0), 2.0)
        lengths = net.op(f"/{index}/Cast", net.op(f"/{index}/Floor", net.op(f"/{index}/Add", halved, 1.0)), to=INT64)
    model = net.save(tmp_path / "m.onnx", lengths)
    _, fixed = fix_and_check(model)
    for others in net.rng.integers(10_000, 200_000, (8, 3)):
        assert measure_fixed_error(model, fixed, lengths=others) == 0


def test_a_cancellation_is_repaired_in_repeats_that_the_sample_does_not_stress(tmp_path):
    net, variances = Net(), []
    for name, offset in (("stressed", 30), ("centered", 0)):
        x = net.input(name, offset + net.normal(8, WIDTH))
        mean, mean_square = (net.op(f"/{name}/ReduceMean", v, [-1]) for v in (x, net.op(f"/{name}/Mul", x, x)))
        variances.append(net.op(f"/{name}/Sub", mean_square, net.op(f"/{name}/Mul", mean, mean)))
    model = net.save(tmp_path / "m.onnx", net.op("/Add", *variances))
    assert measure_fixed_error(model, fix_and_check(model)[1], centered=50 + net.normal(8, WIDTH)) < 3e-3


def test_a_longer_input_varies_the_time_axis_and_keeps_one_batch_item():
    spec = TensorSpec("x", np.dtype(np.float32), ("time", "batch", 8))
    deriver = InputDeriver([spec], {"x": Net().normal(10, 3, 8)}, BuildSettings())
    assert deriver.derive_input(Variation(length_factor=4)).feeds["x"].shape == (40, 1, 8)


def test_a_frame_count_that_only_a_longer_input_rounds(tmp_path):
    net = Net()
    length = net.op("/length/Cast", net.input("lengths", np.int64([400])), to=FLOAT)
    frame_count = net.op("/count/Cast", net.op("/Floor", net.op("/Div", length, 3.0)), to=INT64)
    model = net.save(tmp_path / "m.onnx", frame_count, dynamic=True)
    assert measure_fixed_error(model, fix_and_check(model)[1], lengths=np.int64([6399])) == 0


def test_a_sum_over_time_that_overflows_only_on_a_longer_clip(tmp_path):
    model = save_pooling_model(tmp_path / "m.onnx", net := Net(), frame_count=200)
    report, fixed = fix_and_check(model)
    assert measure_fixed_error(model, fixed, x=40 + net.normal(20_000, WIDTH)) < 3e-3
    assert [change.nodes for change in report.fix.changes] == [("/pool/ReduceSum", "/pool/Div")]
    assert from_json(whydiff.to_json(report)).fix.derived_check == report.fix.derived_check
    assert "0.25 to 4 times the sample's amplitude; batch 100 to 3,200" in " ".join(whydiff.to_text(report).split())


@pytest.mark.parametrize(("max_length", "change_count"), [(300, 0), (4000, 1)])
def test_lengths_span_the_declared_range(max_length, change_count, tmp_path):
    model = save_pooling_model(tmp_path / "m.onnx", Net(), frame_count=200)
    shapes = f"--minShapes=x:150x{WIDTH} --optShapes=x:200x{WIDTH} --maxShapes=x:{max_length}x{WIDTH}"
    result = fix_and_check(model, trtexec=f"--stronglyTyped {shapes}")[0].fix
    assert [(each.min, each.max) for each in result.derived_check.lengths] == [(150, max_length)]
    assert len(result.changes) == change_count


def test_zero_rows_expose_a_vanishing_epsilon(tmp_path):
    net = Net()
    power = net.op("/Add", net.op("/Abs", net.input("x", 3 + net.normal(8, WIDTH, std=0.3))), 1e-12)
    model = net.save(tmp_path / "m.onnx", net.op("/Log", power))
    assert measure_fixed_error(model, fix_and_check(model)[1], x=np.zeros((8, WIDTH), np.float32)) < 1e-3


def test_an_input_on_which_the_reference_is_not_finite_is_inconclusive(tmp_path):
    net = Net()
    probabilities = net.input("x", net.rng.uniform(0.3, 0.6, (8, WIDTH)).astype(np.float32))
    logits = net.op("/Log", net.op("/Div", probabilities, net.op("/Sub", 1.0, probabilities)))
    result = fix_and_check(net.save(tmp_path / "m.onnx", logits))[0].fix
    assert (result.changes, result.derived_check.max_amplitude) == ((), 1)
    assert result.derived_check.inconclusive


def test_a_fault_that_remains_on_a_derived_input_fails_the_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(stress_test, "MAX_EXTENSION_COUNT", 0)
    net = Net()
    growth = net.op("/Exp", net.input("x", np.linspace(0, 12, WIDTH, dtype=np.float32)))
    model = net.save(tmp_path / "m.onnx", net.op("/Log", net.op("/Sqrt", growth)))
    report = whydiff.fix(model, tmp_path / "f.onnx", inputs=net.feeds, precision="fp16", target="emulate")
    assert not report.ok
    assert "derived input of 4 times" in report.fix.remaining[0]


def test_derived_identifiers_masks_and_positions_are_valid():
    sample = {
        "input_ids": np.arange(12).reshape(1, 12),
        "attention_mask": np.ones((1, 12), np.int64),
        "position_ids": np.arange(12).reshape(1, 12),
    }
    specs = [TensorSpec(name, np.dtype(np.int64), ("batch", "tokens"), index_limit=40) for name in sample]
    feeds = InputDeriver(specs, sample, BuildSettings()).derive_input(Variation(4, 4, 0.9, is_padded=True)).feeds
    assert feeds["input_ids"].tolist() == [list(range(12)) * 4]
    assert feeds["attention_mask"].tolist() == [[1] * 36 + [0] * 12]
    assert feeds["position_ids"].tolist() == [[*range(40), *range(8)]]


def test_a_derived_mask_covers_the_cache_and_the_new_token():
    shapes = {"past_key": (1, 2, "past", 8), "x": (1, "new", 8), "attention_mask": (1, "total")}
    sample = {"past_key": Net().normal(1, 2, 10, 8), "x": Net().normal(1, 1, 8), "attention_mask": np.ones((1, 11))}
    specs = [TensorSpec(name, sample[name].dtype, shape) for name, shape in shapes.items()]
    derived = InputDeriver(specs, sample, BuildSettings()).derive_input(Variation(length_factor=4))
    assert derived.lengths == {"past": 40, "total": 41}


def test_cast_pairs_are_removed_with_their_repeats(tmp_path):
    net = Net()
    x = net.input("x", net.normal(8, WIDTH))
    parts = [
        net.op("/up/Cast", net.op("/down/Cast", net.op("/Mul", x, gain), to=FLOAT16), to=FLOAT) for gain in (1e5, 10.0)
    ]
    report, fixed = fix_and_check(net.save(tmp_path / "m.onnx", net.op("/Add", *parts)), precision=None)
    assert [(change.kind, len(change.nodes)) for change in report.fix.changes] == [("rewrite", 2)]
    assert [node.op_type for node in onnx.load(fixed).graph.node] == ["Mul", "Mul", "Add"]


def test_strong_typing_alone_repairs_a_mixed_precision_file(tmp_path):
    net = Net()
    normalized = net.op("/down/Cast", net.norm("/norm", net.input("x", net.normal(8, WIDTH, std=500))), to=FLOAT16)
    y = net.op("/MatMul", normalized, np.float16(net.normal(WIDTH, WIDTH, std=0.1)))
    report, fixed = fix_and_check(model := net.save(tmp_path / "m.onnx", y), precision=None, trtexec="--fp16")
    assert [change.kind for change in report.fix.changes] == ["setting"]
    assert len(onnx.load(fixed).graph.node) == len(onnx.load(model).graph.node)


@pytest.mark.parametrize("options", [{"precision": None, "trtexec": "--fp16"}, {"atol": 3e-3}, {}])
def test_the_last_quarter_is_held_out_on_every_path(options, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", net.block("/block", net.input("x", net.normal(8, WIDTH)), WIDTH))
    samples = [{"x": net.normal(8, WIDTH)} for _ in range(8)]
    assert fix_and_check(model, inputs=samples, **options)[0].fix.unseen_samples == 2


def test_an_integer_that_is_cast_to_float_grows_with_the_amplitude(tmp_path):
    net = Net()
    offsets = net.op("/Mul", net.op("/Cast", net.input("labels", net.rng.integers(2, 9, (32, 1))), to=FLOAT), 4000.0)
    scaled = net.op("/Tanh", net.op("/Div", offsets, 50000.0))
    model = net.save(tmp_path / "m.onnx", net.op("/Add", scaled, net.input("x", net.normal(32, WIDTH, std=0.1))))
    _, fixed = fix_and_check(model)
    assert measure_fixed_error(model, fixed, labels=np.full((32, 1), 17)) < 0.005


def test_a_short_path_to_a_decision_is_widened_whole(tmp_path):
    net = Net()
    scores = net.op("/Sigmoid", net.linear("/router", net.input("x", net.normal(16, WIDTH)), WIDTH))
    _, indices = net.op("/TopK", net.op("/Add", scores, 7 + net.normal(WIDTH, std=0.05)), [4], outputs=2)
    mixture = net.op("/ReduceSum", net.op("/Gather", net.normal(WIDTH, 8), indices), [1])
    model = net.save(tmp_path / "m.onnx", mixture, dynamic=True)
    report, fixed = fix_and_check(model, precision="bf16")
    feeds = {"x": net.normal(512, WIDTH)}
    assert "--noTF32" in report.fix.build_command
    assert measure_error(run_emulated(fixed, feeds, replace(TENSORRT, tf32=False)), run_exact(model, feeds)) < 0.01

import numpy as np
import pytest
from engine.catalogue import ENTRIES, WIDTH, blocks, stem
from nets import Net
from repair.fixing import fix_and_check, run_emulated, run_exact

import whydiff
from whydiff.graph import load_model, save_model
from whydiff.graph.casting import lower_precision
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import HALF_FORMATS

FP16, BF16 = HALF_FORMATS


def shipped(source, dtype=FP16):
    """The model as a 16-bit file, with its inputs beside it."""
    path = source.with_name("half.onnx")
    save_model(lower_precision(load_model(source), dtype), path)
    path.with_suffix(".npz").write_bytes(source.with_suffix(".npz").read_bytes())
    return path


def test_a_healthy_model_is_written_too(tmp_path):
    report, fixed = fix_and_check(model := ENTRIES["blocks-fp16"].save(tmp_path))
    assert (report.verdict, report.fix.changes) == ("expected", ())
    feeds = dict(np.load(model.with_suffix(".npz")))
    assert 1e-4 < measure_error(run_emulated(fixed, feeds), run_exact(model, feeds)) < 3e-3


@pytest.mark.parametrize(("name", "dtype"), [("large-norm", FP16), ("exponential", FP16), ("variance", BF16)])
def test_a_16_bit_file_without_its_source(name, dtype, tmp_path):
    source = ENTRIES[name].save(tmp_path)
    report, fixed = fix_and_check(shipped(source, dtype), precision=None)
    feeds = dict(np.load(source.with_suffix(".npz")))
    assert report.verdict == "diverges"
    assert measure_error(run_emulated(fixed, feeds), run_exact(source, feeds)) < 3 * HALF_FORMATS[dtype].min_noise_floor


def test_a_constant_that_lost_its_digits_needs_the_source(tmp_path):
    half = shipped(source := ENTRIES["late-positions"].save(tmp_path))
    report = whydiff.fix(half, tmp_path / "f.onnx", target="emulate", inputs=half.with_suffix(".npz"))
    assert not report.ok
    assert report.findings[0].constants[0] in report.fix.remaining[0]
    assert "--reference" in report.fix.remaining[0]
    assert fix_and_check(half, precision=None, reference=source)[0].fix.error_after < 3e-3


def test_a_norm_that_only_comes_close_is_repaired_with_the_one_that_overflows(tmp_path):
    net = Net()
    x = net.input("x", net.normal(8, WIDTH, std=200))
    parts = net.norm("/over", x), net.norm("/close", net.op("/Mul", x, 0.2)), net.norm("/far", net.op("/Mul", x, 0.01))
    report, _ = fix_and_check(net.save(tmp_path / "m.onnx", net.op("/Sum", *parts)))
    assert [finding.nodes for finding in report.findings] == [("/over/Pow",)]
    assert [change.nodes for change in report.fix.changes] == [("/over/Pow", "/close/Pow")]


@pytest.mark.parametrize(("sizes", "unseen"), [((200, 1, 1, 300), 1), ((1, 1, 1, 300), 0)])
def test_the_last_samples_check_the_fix_unless_it_needs_them(sizes, unseen, tmp_path):
    net = Net()
    model = net.save(tmp_path / "m.onnx", blocks(net, net.input("x", net.normal(8, WIDTH))))
    report, _ = fix_and_check(model, inputs=[{"x": net.normal(8, WIDTH, std=size)} for size in sizes])
    assert (report.verdict, report.fix.samples, report.fix.unseen_samples) == ("diverges", 4, unseen)


def test_a_pass_mark_is_met_by_widening_no_more_than_it_takes(tmp_path):
    model = ENTRIES["blocks-fp16"].save(tmp_path)
    before = whydiff.diagnose(model, target="emulate", **ENTRIES["blocks-fp16"].options(model)).outputs[0]
    loose, tight = (fix_and_check(model, atol=atol)[0].fix for atol in (0.7 * before.max_abs_error, 2e-5))
    assert 0 < loose.widened_nodes < tight.widened_nodes
    assert "--noTF32" in tight.build_command
    assert "--noTF32" not in loose.build_command


def test_a_flipped_choice_is_repaired(tmp_path):
    net = Net()
    x = stem(net)
    scores = net.op("/pick/Add", net.op("/pick/ReduceMean", x, [-1], keepdims=0), 900.0)
    chosen = net.op("/pick/TopK", scores, [4], outputs=2)[1]
    report, _ = fix_and_check(net.save(tmp_path / "m.onnx", net.op("/Gather", x, chosen, axis=1)))
    assert [finding.cause for finding in report.findings] == ["discontinuity"]
    assert report.fix.widened_nodes <= 3


def test_under_weak_typing_the_build_command_makes_the_repair_bind(tmp_path):
    report, _ = fix_and_check(ENTRIES["late-positions"].save(tmp_path), precision=None, trtexec="--fp16")
    assert "--stronglyTyped" in report.fix.build_command
    assert "--fp16" not in report.fix.build_command
    assert [change.kind for change in report.fix.changes] == ["setting", "island"]

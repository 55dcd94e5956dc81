"""Nodes that are sensitive to all rounding before them: predicted lengths, and unstable phases."""

import numpy as np
import onnx
import pytest
from nets import Net

import whydiff
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.loading import load_model
from whydiff.repair.upstream_regions import find_size_decisions

WIDTH, TOKEN_COUNT = 32, 16


def add_decoder(net, x, block_count=12):
    for index in range(block_count):
        x = net.block(f"/decoder.{index}", x, WIDTH)
    return x


def add_frames(net, durations):
    """One row of a table for each frame of the rounded durations."""
    frame_count = net.op("/length/ReduceSum", net.op("/length/Ceil", durations), keepdims=0)
    indices = net.op("/length/Range", 0, net.op("/length/Cast", frame_count, to=onnx.TensorProto.INT64), 1)
    return net.op("/frames/Gather", net.normal(1024, WIDTH), indices)


def save_duration_model(path):
    net = Net()
    scores = net.linear("/duration", net.input("x", net.normal(TOKEN_COUNT, WIDTH)), WIDTH, 1)
    durations = net.op("/duration/Mul", net.op("/duration/Sigmoid", scores), 20.0)
    return net.save(path, add_decoder(net, add_frames(net, durations), block_count=2))


def fix_model(path):
    output = path.with_name("fixed.onnx")
    return whydiff.fix(path, output, inputs=path.with_suffix(".npz"), precision="fp16", target="emulate"), output


def test_predicted_length_is_exact_on_other_inputs(tmp_path):
    source = save_duration_model(tmp_path / "model.onnx")
    report, fixed = fix_model(source)
    assert report.fix.passed and "--noTF32" in report.fix.build_command
    assert not any(name.startswith("/decoder") for change in report.fix.changes for name in change.nodes)
    inputs = [{"x": Net(seed).normal(TOKEN_COUNT, WIDTH)} for seed in range(1, 41)]
    assert whydiff.diagnose(source, inputs=inputs, precision="fp16", target="emulate").error == np.inf
    assert whydiff.diagnose(fixed, inputs=inputs, reference=source, target="emulate", trtexec="--noTF32").error < 0.01


def test_length_computed_from_a_shape_is_no_size_decision(tmp_path):
    net = Net()
    hidden = net.linear("/encoder", net.input("x", net.normal(TOKEN_COUNT, WIDTH)), WIDTH)
    shape = net.op("/Cast", net.op("/Shape", hidden), to=onnx.TensorProto.FLOAT)
    path = net.save(tmp_path / "model.onnx", add_frames(net, net.op("/Mul", shape, 0.3)), dynamic=True)
    assert find_size_decisions(ExecutionPlan(load_model(path))) == []


def test_ancestors_that_dominate_the_model_stay_in_fp16(tmp_path):
    net = Net()
    hidden = add_decoder(net, net.input("x", net.normal(TOKEN_COUNT, WIDTH)))
    score = net.op("/Sigmoid", net.op("/ReduceMean", hidden))
    report, _ = fix_model(net.save(tmp_path / "model.onnx", add_frames(net, net.op("/Mul", score, 3.0))))
    assert report.fix.passed and report.fix.widened_nodes == 0


@pytest.mark.parametrize(("gain", "causes"), [(1.0, {"ill-conditioned"}), (1e3, {"ill-conditioned", "overflow"})])
def test_unstable_phase_gets_a_local_repair_and_an_explanation(gain, causes, tmp_path):
    net = Net()
    pitch = net.linear("/pitch", net.input("x", net.normal(TOKEN_COUNT, WIDTH)), WIDTH)
    sine = net.op("/source/Sin", net.op("/source/Mul", pitch, 1e4))
    modulated = net.op("/modulation/Sin", net.op("/modulation/Mul", sine, 50.0))
    scaled = net.op("/gain/Mul", net.op("/gain/Mul", net.linear("/mix", modulated, WIDTH), gain), gain)
    source = net.op("/gain/LayerNormalization", scaled, np.ones(WIDTH))
    report, fixed = fix_model(net.save(tmp_path / "model.onnx", add_decoder(net, source)))
    assert {finding.cause for finding in report.findings} == causes, whydiff.to_text(report)
    assert fixed.exists() and report.fix.error_before > 1 and report.fix.error_after < 0.01
    assert not any(name.startswith("/decoder") for change in report.fix.changes for name in change.nodes)
    assert not report.fix.passed and "cannot be verified" in report.fix.remaining[0]

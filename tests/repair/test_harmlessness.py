"""What `fix` must leave alone, and what it must say that it changed."""

import numpy as np
import onnx
import pytest
from nets import Net
from planting import run

import whydiff


def create_pixel_model():
    net, grid = Net(opset=21), (np.float32(2), np.int8(0))
    pixels = net.input("x", net.rng.uniform(0, 250, (8, 32)).astype(np.float32))
    return net, net.model(
        net.linear("/out", net.op("/DequantizeLinear", net.op("/QuantizeLinear", pixels, *grid), *grid), 32)
    )


def test_generated_inputs_never_recalibrate(tmp_path):
    report = whydiff.fix(create_pixel_model()[1], tmp_path / "fixed.onnx", target="emulate")
    assert [finding.cause for finding in report.findings] == ["ill-conditioned"]
    assert not report.ok and not (tmp_path / "fixed.onnx").exists()


def test_one_dark_sample_does_not_narrow_a_calibrated_range(tmp_path):
    net, model = create_pixel_model()
    assert whydiff.fix(model, tmp_path / "fixed.onnx", inputs={"x": net.feeds["x"] / 100}, target="emulate").ok
    [actual], [expected] = (run(each, net.feeds).values() for each in (onnx.load(tmp_path / "fixed.onnx"), model))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_a_clamped_constant_is_named_with_both_values(tmp_path):
    net = Net()
    # No input reaches the lower bound, so the constant can stay clamped.
    positive = net.op("/Exp", net.op("/Tanh", net.input("x", net.normal(4, 16))))
    y = net.op("/Log", net.op("/Max", positive, 1e-12))
    report = whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, precision="fp16", target="emulate")
    [change] = report.fix.constants
    assert (change.name, change.before, change.after) == ("w0", pytest.approx(1e-12, rel=1e-6, abs=0), 2.0**-24)


def test_a_divisor_above_fp16_keeps_its_value(tmp_path):
    net = Net()
    y = net.op("/Add", net.op("/Div", net.input("x", net.normal(4, 16)), 1e6), 1.0)
    assert whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, precision="fp16", target="emulate").ok
    [actual] = run(onnx.load(tmp_path / "fixed.onnx"), {"x": np.full((4, 16), 5e4, np.float32)}).values()
    assert actual == pytest.approx(1.05, abs=1e-3)

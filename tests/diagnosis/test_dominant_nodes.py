"""Faults that reach beyond a backward slice must not count as the noise floor."""

import numpy as np
import pytest
from engine.catalogue import WIDTH, blocks, stem
from nets import Net

import whydiff


def build_projected_angles(net, repeat_count=1):
    """Angles from a product of late positions, with a scatter before the sine."""
    x = stem(net)
    positions = net.input("positions", np.arange(6000, 6016).reshape(16, 1))
    for index in range(repeat_count):
        scope = f"/fault.{index}"
        frequencies = 0.7 ** np.linspace(0.3, 9, WIDTH)[None]
        angles = net.op(f"{scope}/MatMul", net.op(f"{scope}/Cast", positions, to=1), frequencies)
        merged = net.op(f"{scope}/ScatterND", angles, [[1], [4]], net.op(f"{scope}/Gather", angles, [2, 3]))
        x = net.block(f"/blocks.{index}", net.op("/Mul", x, net.op(f"{scope}/Sin", merged)), WIDTH)
    return x


def build_repeated_angles(net):
    return build_projected_angles(net, repeat_count=8)


def build_cast_round_trip(net):
    """An fp32 model that stores its angles in fp16, several nodes before their sine."""
    angles = net.op("/Mul", net.input("time", 900 + net.normal(16, 1)), np.linspace(0.5, 1, WIDTH))
    angles = net.op("/fault/Reshape", net.op("/fault/down/Cast", angles, to=10), [1, 16, WIDTH])
    angles = net.op("/fault/up/Cast", angles, to=1)
    for _ in range(3):
        angles = net.op("/Add", net.op("/Mul", angles, 1.01), 0.5)
    return blocks(net, net.op("/Mul", stem(net), net.op("/fault/Sin", angles)))


def build_silent_frames(net):
    """Band energies over their sum, which is 0 / 0 in fp16 on a silent frame."""
    frames = net.input("x", net.normal(16, WIDTH) * np.where(np.arange(16) < 13, 1, 1e-5).astype(np.float32)[:, None])
    spectrum = net.op("/spectrum/MatMul", frames, net.normal(WIDTH, WIDTH, std=0.2))
    bands = net.op("/fault/MatMul", net.op("/fault/Pow", spectrum, 2.0), np.abs(net.normal(WIDTH, WIDTH, std=0.1)))
    return blocks(net, net.op("/fault/Div", bands, net.op("/fault/ReduceMean", bands, [-1])))


def build_sampling_grid(net):
    columns, rows = np.meshgrid(np.linspace(-0.99, 0.99, 1500), np.linspace(-0.9, 0.9, 8))
    transform = net.op("/fault/Mul", net.input("transform", np.float32([[1.013, 0.002], [0.001, 0.97]])), 0.93)
    grid = net.op("/fault/MatMul", np.stack([columns, rows], -1)[None], transform)
    x = net.op("/Relu", net.op("/Conv", net.input("x", net.normal(1, 3, 8, 1500)), net.normal(4, 3, 1, 1)))
    x = net.op("/fault/GridSample", net.op("/Add", x, 8.0), grid)
    return net.op("/Conv", net.op("/Relu", net.op("/Conv", x, net.normal(4, 4, 1, 1))), net.normal(4, 4, 1, 1))


@pytest.mark.parametrize(
    ("build", "precision", "cause", "max_fp32_nodes"),
    [
        (build_projected_angles, "fp16", "precision-loss", 4),
        (build_projected_angles, "bf16", "precision-loss", 4),
        (build_repeated_angles, "fp16", "precision-loss", 32),
        (build_cast_round_trip, None, "precision-loss", 0),
        (build_silent_frames, "fp16", "underflow", 5),
        (build_sampling_grid, "fp16", "precision-loss", 3),
    ],
)
def test_local_fault_is_named_and_repaired_locally(build, precision, cause, max_fp32_nodes, tmp_path):
    net = Net()
    model = net.save(tmp_path / "model.onnx", build(net))
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target="emulate", inputs=net.feeds, precision=precision)
    assert {finding.cause for finding in report.findings} == {cause}
    assert all(node.startswith("/fault") for finding in report.findings for node in finding.nodes)
    assert report.fix.passed
    assert report.fix.error_after < (0.04 if precision == "bf16" else 0.005)
    assert report.fix.widened_nodes <= max_fp32_nodes


def test_values_beyond_both_limits_have_two_causes(tmp_path):
    net = Net()
    amplitudes = np.float32([300] * 2 + [1] * 12 + [1e-5] * 2)[:, None]
    power = net.op("/fault/Pow", net.input("x", net.normal(16, WIDTH) * amplitudes), 2.0)
    bands = net.op("/fault/MatMul", power, np.abs(net.normal(WIDTH, WIDTH, std=0.1)))
    model = net.save(tmp_path / "model.onnx", blocks(net, net.op("/Mul", net.op("/fault/Log", bands), 0.1)))
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target="emulate", inputs=net.feeds, precision="fp16")
    assert {finding.cause for finding in report.findings} == {"overflow", "underflow"}
    assert report.fix.passed
    assert report.fix.widened_nodes <= 3


@pytest.mark.parametrize("gain", [1.9, 2.3])
def test_error_that_grows_in_every_layer_names_no_local_fault(gain, tmp_path):
    net = Net()
    x = net.input("x", net.normal(16, WIDTH))
    for index in range(50):
        x = net.op("/Tanh", net.linear(f"/layers.{index}", x, WIDTH, gain=gain))
    report = whydiff.diagnose(
        net.save(tmp_path / "model.onnx", x), target="emulate", inputs=net.feeds, precision="fp16"
    )
    assert all("insufficient" in finding.headline or finding.cause == "ill-conditioned" for finding in report.findings)

import numpy as np
import onnx_ir as ir
import pytest
from nets import Net

import whydiff
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import load_model, save_model
from whydiff.graph.casting import lower_precision


class Deployment:
    """An fp16 file whose inputs exceed the uncalibrated int8 range. Its norms overflow if `outlier` exceeds 256."""

    def __init__(self, directory, outlier):
        net, self.directory = Net(), directory
        position = np.zeros((16, 64))
        position[:3, 5] = outlier
        x = net.op("Add", net.linear("embed", net.input("x", net.normal(2, 16, 64, std=3)), 64), position)
        x = net.block("1", net.block("0", x, 64), 64)
        self.source, self.feeds = load_model(net.model(net.linear("head", net.norm("norm", x), 64))), net.feeds
        self.fp16_model = lower_precision(self.source, ir.DataType.FLOAT16)
        save_model(self.fp16_model, directory / "model.onnx")

    def compute_outputs(self, fp16, int8):
        """`int8` lists the layers that the builder chose it for."""
        plan = ExecutionPlan(self.fp16_model if fp16 else self.source)
        others = {name for name in plan.steps if name.endswith("MatMul") and not name.startswith(int8)}
        return Interpreter(plan, self.feeds, Mode(True, uncalibrated_int8=True), others).run()

    def fix(self, flags, outputs=None):
        if outputs:
            np.savez(self.directory / "outputs.npz", **outputs)
        target = f"recorded:{self.directory / 'outputs.npz'}" if outputs else "emulate"
        files = self.directory / "model.onnx", self.directory / "fixed.onnx"
        return whydiff.fix(*files, target=target, inputs=self.feeds, trtexec=flags)


def get_causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize(
    ("fp16", "int8", "expected"),
    [
        (True, (), ["overflow"]),
        (False, ("",), ["quantization"]),
        (False, ("embed",), ["quantization"]),
        (False, ("head",), ["quantization"]),
        (True, ("",), ["quantization", "overflow"]),
        (True, ("embed",), ["quantization", "overflow"]),
    ],
)
def test_recorded_outputs_distinguish_uncalibrated_int8_from_overflow(tmp_path, fp16, int8, expected):
    deployment = Deployment(tmp_path, 400)
    report = deployment.fix("--best", deployment.compute_outputs(fp16, int8))
    assert get_causes(report) == expected
    assert report.fix.passed and report.fix.build_command.endswith("engine --stronglyTyped")


def test_a_correct_engine_needs_no_fix_whatever_its_flags_allow(tmp_path):
    deployment = Deployment(tmp_path, 0)
    report = deployment.fix("--best", deployment.compute_outputs(True, ()))
    assert report.verdict == "expected" and report.fix.passed and not report.fix.changes


def test_outputs_that_match_neither_prediction_are_unexplained(tmp_path):
    deployment = Deployment(tmp_path, 400)
    rng = np.random.default_rng(0)
    noisy = {
        name: a + rng.normal(0, 0.4, a.shape).astype("f4") for name, a in deployment.compute_outputs(False, ()).items()
    }
    report = deployment.fix("--best", noisy)
    assert get_causes(report) == ["unexplained"] and "int8" in report.notes[0]


@pytest.mark.parametrize(
    ("flags", "outlier", "expected", "built_with"),
    [
        ("--best", 0, ["quantization"], "--fp16 --bf16"),
        ("--best", 400, ["quantization", "overflow"], "--stronglyTyped"),
        ("--int8", 0, ["quantization"], ""),
        ("--fp16", 0, [], "--fp16"),
        ("--fp16", 400, ["overflow"], "--stronglyTyped"),
    ],
)
def test_the_build_command_enforces_the_fixed_types(tmp_path, flags, outlier, expected, built_with):
    report = Deployment(tmp_path, outlier).fix(flags)
    assert get_causes(report) == expected and report.fix.passed
    assert report.fix.build_command.partition("fixed.engine")[2].strip() == built_with
    assert any("lies between fp32's" in note for note in report.notes) == (flags != "--int8")


def test_without_a_precision_flag_the_prediction_is_qualified(tmp_path):
    assert "compute in fp32" in Deployment(tmp_path, 400).fix("trtexec --onnx=model.onnx").notes[0]

import functools
from pathlib import Path

import numpy as np
import onnx
import pytest
from engine.catalogue import ENTRIES, record_output
from nets import Net

import whydiff

# Outputs of TensorRT-RTX 1.4 on an H100.
RECORDED = Path(__file__).with_name("recorded.npz")
FAULTY = [name for name, entry in ENTRIES.items() if entry.cause]
# Relative L2 error. Each fault of the catalogue exceeds it, and fp16 rounding alone does not.
MIN_FAULT_ERROR = 0.01


@functools.cache
def has_gpu():
    return whydiff.survey()[0].available


def build_long_sum_operands():
    net = Net(seed=1)
    ENTRIES["long-sum"].build(net)
    return net.feeds["x"], onnx.numpy_helper.to_array(net.weights[0])


def is_fault_present(name, target):
    """The kernel selects the accumulator, so an engine's output for "long-sum" is measured without whydiff."""
    if name != "long-sum" or target == "emulate":
        return True
    actual = record_output(ENTRIES[name]) if target == "tensorrt" else np.load(RECORDED)[name]
    x, weight = (operand.astype(np.float16).astype(np.float64) for operand in build_long_sum_operands())
    return np.linalg.norm(actual - x @ weight) > MIN_FAULT_ERROR * np.linalg.norm(x @ weight)


@pytest.fixture(params=["emulate", "recorded", "tensorrt"])
def target(request, name, tmp_path):
    if request.param == "tensorrt" and not has_gpu():
        pytest.skip("TensorRT cannot run here")
    if request.param != "recorded":
        return request.param
    np.save(tmp_path / "output.npy", np.load(RECORDED)[name])
    return f"recorded:{tmp_path / 'output.npy'}"


@pytest.mark.parametrize("name", ENTRIES)
def test_diagnose_reports_the_cause_and_its_nodes(name, target, tmp_path):
    entry = ENTRIES[name]
    model = entry.save(tmp_path)
    report = whydiff.diagnose(model, target=target, **entry.options(model))
    if not is_fault_present(name, target):
        assert (report.verdict, report.findings) == ("expected", ())
        assert any("accumulation" in note and "does not show it" in note for note in report.notes)
        return
    assert {finding.cause for finding in report.findings} == {entry.cause} - {None}
    assert all(node.startswith(entry.scopes) for finding in report.findings for node in finding.nodes)
    assert report.evidence == ("predicted" if target == "emulate" else "observed")
    assert report.cost.target_builds <= 2
    if not entry.cause:
        assert report.verdict == "expected"
        # The recorded engine's small convolutions truncate to TF32, where the emulator first takes them to round.
        assert (0.1 if name == "convolutions-tf32" else 0.5) < report.predicted_error / report.error < 2


@pytest.mark.parametrize(("accumulator_dtype", "expected"), [(np.float16, ["accumulation"]), (np.float32, [])])
def test_accumulation_is_reported_only_for_an_fp16_accumulator(accumulator_dtype, expected, tmp_path):
    x, weight = (operand.astype(np.float16).astype(np.float32) for operand in build_long_sum_operands())
    total = np.zeros((len(x), weight.shape[1]), accumulator_dtype)
    # A tensor core rounds its accumulator after every 16 products.
    for start in range(0, len(weight), 16):
        total = (total + x[:, start : start + 16] @ weight[start : start + 16]).astype(accumulator_dtype)
    entry = ENTRIES["long-sum"]
    model = entry.save(tmp_path)
    report = whydiff.diagnose(model, target=lambda _: total.astype(np.float16), **entry.options(model))
    assert [finding.cause for finding in report.findings] == expected
    assert all(finding.nodes == ("/fault/MatMul",) for finding in report.findings)


@pytest.mark.parametrize("name", FAULTY)
def test_fix_removes_the_error(name, target, tmp_path):
    entry = ENTRIES[name]
    model = entry.save(tmp_path)
    fix = whydiff.fix(model, tmp_path / "fixed.onnx", target=target, **entry.options(model)).fix
    assert fix.passed
    assert fix.error_after < MIN_FAULT_ERROR
    assert (fix.error_before > MIN_FAULT_ERROR) == is_fault_present(name, target)
    assert fix.evidence == ("observed" if target == "tensorrt" else "predicted")
    # Where a rescale fails its check on a real engine, an fp32 region replaces it.
    assert fix.widened_nodes <= (10 if target == "tensorrt" else 0 if name.startswith("large") else 8)
    onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)
    fixed_report = whydiff.diagnose(tmp_path / "fixed.onnx", target="emulate", inputs=model.with_suffix(".npz"))
    assert fixed_report.ok

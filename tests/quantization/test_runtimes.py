import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from nets import Net
from planting import Faulty, create_case, run
from quantized_nets import BLOCK, create_quantized_pair

import whydiff
from whydiff.diagnosis.driver import diagnose
from whydiff.targets.protocol import Run

RUNTIME = Path(__file__).with_name("runtime.py")


def create_command_target(fault):
    return f"command:{shlex.join([sys.executable, str(RUNTIME), fault])} {{model}} {{inputs}} {{outputs}}"


def create_recorded_target(directory, fault, model, feeds):
    copy = onnx.load_from_string(model.SerializeToString())
    np.savez(directory / "outputs.npz", **runpy.run_path(str(RUNTIME))["run"](fault, copy, feeds))
    return f"recorded:{directory / 'outputs.npz'}"


@pytest.mark.parametrize("fault", ["refuses", "ignores", "recorded"])
def test_a_zero_point_that_is_not_honoured_is_made_symmetric(tmp_path, fault):
    model, _, feeds = create_quantized_pair("uint8", "shifted")
    target = (
        create_recorded_target(tmp_path, "ignores", model, feeds)
        if fault == "recorded"
        else create_command_target(fault)
    )
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target=target, inputs=feeds)
    (finding,) = report.findings
    assert (finding.cause, finding.repeats) == ("quantization", 6) and "zero point" in finding.headline
    assert report.fix.passed
    onnx.checker.check_model(fixed := onnx.load(report.fix.path), full_check=True)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in fixed.graph.initializer}
    zeros = [weights[node.input[2]] for node in fixed.graph.node if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) == 9 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


def test_a_refusal_for_another_reason_stays_an_error():
    model, _, feeds = create_quantized_pair("uint8")
    target = f"command:{shlex.quote(sys.executable)} -c 'exit(3)' {{model}} {{inputs}} {{outputs}}"
    with pytest.raises(whydiff.WhydiffError, match=r"A possible cause: .* zero point"):
        whydiff.diagnose(model, target=target, inputs=feeds)


@pytest.mark.parametrize(("kind", "warns"), [("int8", False), ("uint8", True), ("shifted", True)])
def test_the_emulators_first_note_is_that_tensorrt_rejects_the_model(kind, warns):
    model, _, feeds = create_quantized_pair(kind)
    report = whydiff.diagnose(model, target="emulate", inputs=feeds)
    assert report.verdict == "expected" and report.notes[0].startswith("TensorRT will not run") == warns


def test_wrongly_executed_qdq_is_a_runtime_bug():
    model, source, feeds = create_quantized_pair()
    (finding,) = whydiff.diagnose(
        model, target=create_command_target("one-scale"), inputs=feeds, reference=source
    ).findings
    assert (finding.cause, finding.nodes, finding.evidence) == ("runtime-bug", ("1/w/DequantizeLinear",), "observed")


def test_a_recorded_scale_fault_is_not_attributed_to_the_zero_point(tmp_path):
    model, _, feeds = create_quantized_pair("uint8")
    report = whydiff.diagnose(model, target=create_recorded_target(tmp_path, "one-scale", model, feeds), inputs=feeds)
    assert [finding.cause for finding in report.findings] == ["unexplained"]


def test_ties_rounded_in_the_other_direction_are_expected(tmp_path):
    net, parameters = Net(opset=21), (np.float32(1 / 32), np.int8(0))
    x = net.input("x", (np.floor(net.normal(32, 64) * 32) + 0.5) / 32)
    y = net.linear("head", net.op("DequantizeLinear", net.op("QuantizeLinear", x, *parameters), *parameters), 64)
    model = net.model(y)
    target = create_recorded_target(tmp_path, "ties", model, net.feeds)
    (even,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, net.feeds)
    assert np.abs(np.load(tmp_path / "outputs.npz")[y] - even).max() > 0.03
    for reference in (None, {y: even}):
        assert whydiff.diagnose(model, target=target, inputs=net.feeds, reference=reference).verdict == "expected"


@pytest.mark.parametrize(("max_code", "verdict"), [(None, "match"), (127, "expected"), (7, "diverges")])
def test_dynamic_quantization_of_activations_is_expected_only_in_int8(max_code, verdict):
    model, _, feeds = create_quantized_pair(None, "int4", "block")
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    x = feeds["x"]
    for node in (node for node in model.graph.node if node.op_type == "DequantizeLinear"):
        if max_code:
            blocks = x.reshape(len(x), -1, 32)
            scale = np.abs(blocks).max(-1, keepdims=True) / max_code
            x = (np.rint(blocks / scale) * scale).reshape(x.shape)
        x = np.tanh(x @ (constants[node.input[0]].astype(np.float32) * constants[node.input[1]].repeat(BLOCK, 0)))

    class CpuRuntime(Faulty):
        runs_new_models = False

        def run(self, model, samples, **options):
            return Run([{model.graph.outputs[0].name: x}])

    diagnosis = diagnose(create_case(model, feeds, target=CpuRuntime([])))
    assert diagnosis.verdict == verdict
    assert any("int8 activations" in note for note in diagnosis.notes) == (verdict == "expected")


def test_onnxruntimes_int8_activations_are_expected():
    model, _, feeds = create_quantized_pair(None, "int4", "block")
    [optimized] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    [unoptimized] = run(model, feeds).values()
    if np.allclose(optimized, unoptimized, atol=1e-4):
        pytest.skip("This ONNX Runtime does not quantize the activations.")
    report = whydiff.diagnose(model, target="onnxruntime", inputs=feeds)
    assert (report.verdict, report.findings) == ("expected", ())
    assert "int8 activations" in report.notes[0]


@pytest.fixture
def saturating():
    """A product whose pairs of terms overflow int16."""
    net = Net()
    x = net.input("x", net.rng.uniform(0.5, 1, (32, 64)).astype(np.float32))
    parameters = np.float32(1 / 255), np.uint8(0)
    x = net.op("x/DequantizeLinear", net.op("x/QuantizeLinear", x, *parameters), *parameters)
    weights = net.rng.integers(90, 128, (64, 64)).astype(np.int8)
    y = net.op("MatMul", x, net.op("w/DequantizeLinear", weights, np.float32(0.01), np.int8(0)))
    model = net.model(y)
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, net.feeds)
    if np.allclose(actual, net.feeds["x"] @ weights * 0.01, rtol=0.02):
        pytest.skip("this CPU's int8 kernels do not saturate")
    return model, net.feeds


def test_saturating_kernels_are_reported_and_fixed(saturating, tmp_path):
    model, feeds = saturating
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target="onnxruntime", inputs=feeds)
    assert report.fix.passed and "7-bit weights" in report.fix.changes[0].summary
    (finding,) = report.findings
    assert finding.headline == "runtime-bug: int8 sums saturate at MatMul" and "reduce_range" in finding.detail

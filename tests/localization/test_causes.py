import numpy as np
import onnx_ir as ir
import pytest
from nets import Net
from onnx.reference import ReferenceEvaluator
from planting import Fault, Faulty, create_case, create_gemm_net, list_findings, run

import whydiff
from whydiff.diagnosis.detectors import arbitration
from whydiff.diagnosis.driver import diagnose
from whydiff.graph.cutting import expose_tensors
from whydiff.targets.protocol import Layer, Run


def get_causes(report):
    return [finding.cause for finding in report.findings]


def test_a_command_whose_runs_differ_is_nondeterministic(command):
    net, y = create_gemm_net()
    noisy = command("noisy", after="results = [a * np.random.rand(*a.shape).astype(a.dtype) for a in results]")
    report = whydiff.diagnose(net.model(y), inputs=net.feeds, target=noisy)
    assert get_causes(report) == ["nondeterminism"]
    assert report.cost.target_builds <= 4


def test_a_hanging_command_is_a_finding(command):
    net, y = create_gemm_net()
    report = whydiff.diagnose(net.model(y), inputs=net.feeds, target=command("slow", "time.sleep(60)"), timeout=0.5)
    assert (report.verdict, get_causes(report)) == ("diverges", ["runtime-bug"])
    assert "--timeout" in report.findings[0].detail


def test_a_disagreement_without_a_majority_is_a_reference_bug(monkeypatch):
    monkeypatch.setattr(arbitration, "_run_openvino", lambda model, feeds: None)

    class Evaluator(Faulty):
        def run(self, model, samples, **options):
            evaluator = ReferenceEvaluator(ir.to_proto(model))
            return Run([dict(zip(evaluator.output_names, evaluator.run(None, f), strict=True)) for f in samples])

    # ONNX Runtime skips a Resize that keeps the shape, though a scale other than 1 moves the samples.
    net = Net()
    x = net.op("/Tanh", net.input("x", net.normal(1, 2, 8, 8)))
    y = net.op("/Neg", net.op("/Resize", x, "", [1, 1, 1.1, 1.1], mode="linear"))
    if abs(run(net.model(y), net.feeds)[y] - ReferenceEvaluator(net.model(y)).run(None, net.feeds)[0]).max() < 0.01:
        pytest.skip("This ONNX Runtime resizes as ONNX does.")
    case = create_case(net.model(y), net.feeds, target=Evaluator([]))
    assert [(f.cause, f.nodes) for f in list_findings(diagnose(case))] == [("reference-bug", ("/Resize",))]


@pytest.mark.parametrize("supports_inspection", [False, True])
def test_a_fault_hidden_by_instrumentation_is_localized_only_by_layer_inspection(supports_inspection):
    class HiddenByInstrumentation(Faulty):
        def run(self, model, samples, inspect=False, **options):
            result = (super() if len(model.graph.outputs) == 1 else Faulty([])).run(model, samples)
            if not inspect:
                return result
            names = [node.outputs[0].name for node in model.graph]
            layers = tuple(Layer(node.name, (node.name,), (node.outputs[0].name,)) for node in model.graph)
            return Run(
                result.outputs, layers=layers, internals=super().run(expose_tensors(model, names), samples).outputs[0]
            )

    net, y = create_gemm_net()
    case = create_case(net.model(y), net.feeds, target=HiddenByInstrumentation([Fault(("/secret/Gemm",))]))
    case.target.supports_inspection = supports_inspection
    expected = ("runtime-bug", ("/secret/Gemm",)) if supports_inspection else ("unexplained", ())
    assert [(f.cause, f.nodes) for f in list_findings(diagnose(case))] == [expected]


def test_a_bug_is_localized_in_a_single_node_model():
    net = Net()
    y = net.op("/Tanh", net.input("x", net.normal(8, 8)))
    findings = list_findings(diagnose(create_case(net.model(y), net.feeds, [Fault(("/Tanh",))])))
    assert [(f.cause, f.nodes) for f in findings] == [("runtime-bug", ("/Tanh",))]


def test_fix_after_diagnose_repeats_no_probe(buggy, tmp_path):
    net, y = create_gemm_net(blocks=1)
    first = whydiff.diagnose(net.model(y), inputs=net.feeds, target=buggy)
    assert [finding.nodes for finding in first.findings] == [("/secret/Tanh", "/secret/Gemm")]
    second = whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, target=buggy)
    # One build shows that the command is still the same, and one checks the fix.
    assert (second.cost.target_builds, second.cost.cached_builds) == (2, first.cost.target_builds - 1)
    assert second.fix.passed


@pytest.mark.parametrize(("noise", "is_correct"), [(2e-6, True), (2e-4, False)])
def test_amplified_fp32_noise_is_attributed_to_no_node(noise, is_correct):
    class Noisy(Faulty):
        def run(self, model, samples, **options):
            return super().run(model, [{"x": feeds["x"] * np.float32(1 + noise)} for feeds in samples])

    net = Net()
    y = net.op("/Sin", net.op("/Mul", net.op("/Exp", net.input("x", net.normal(16, 16, std=0.5))), 100.0))
    case = create_case(net.model(y), net.feeds, target=Noisy([]))
    assert (diagnose(case).verdict == "expected") == is_correct

import pytest
from planting import Fault, create_case, create_gemm_net, run

import whydiff
from whydiff.diagnosis.comparison import compare_targets
from whydiff.report.comparison_summary import summarize_comparison

TF32 = """
for weight in model.graph.initializer:
    if len(weight.dims) == 2:
        bits = (onnx.numpy_helper.to_array(weight).view(np.uint32) + 0x1000) & 0xFFFFE000
        weight.raw_data = bits.tobytes()
"""


def get_verdicts(report):
    return [pair.verdict for pair in report.comparison.pairs]


@pytest.mark.parametrize("emulated", [False, True])
def test_tf32_error_is_expected_until_it_exceeds_the_tolerance(emulated, command):
    net, y = create_gemm_net()
    model, targets = net.model(y, dynamic=True), ["onnxruntime", "emulate" if emulated else command("tf32", TF32)]
    report = whydiff.compare(model, targets, inputs=net.feeds)
    assert report.ok and get_verdicts(report) == ["expected"] and not report.findings
    assert report.comparison.settings["TF32"][0] == "off"
    report = whydiff.compare(model, targets, inputs=net.feeds, atol=1e-5, rtol=1e-5)
    assert not report.ok and [finding.cause for finding in report.findings] == ["tf32"]
    assert "expected for TF32" in report.findings[0].detail
    assert all(switch in " ".join(report.notes) for switch in ("--noTF32", "use_tf32", "NVIDIA_TF32_OVERRIDE=0"))


def test_the_one_buggy_target_of_three_is_named():
    net, y = create_gemm_net()
    faults = [], [Fault(("/secret/Tanh", "/secret/Gemm"))], []
    result = summarize_comparison(*compare_targets([create_case(net.model(y), net.feeds, each) for each in faults]))
    comparison, findings = result["comparison"], result["findings"]
    assert [pair.verdict for pair in comparison.pairs] == ["diverges", "match", "diverges"]
    assert [f.headline.partition(" at ")[0] for f in findings] == [f"{comparison.targets[1]}: runtime-bug"]


def test_a_pair_gives_the_shape_at_which_it_differs():
    net, y = create_gemm_net(blocks=1)
    model = net.model(y, dynamic=True)

    def scale_long_inputs(feeds):
        return run(model, feeds)[y] * (1.5 if len(feeds["secret_input"]) == 32 else 1)

    report = whydiff.compare(model, ["emulate", scale_long_inputs], shapes="secret_input:1..32x16")
    assert not report.ok and get_verdicts(report) == ["diverges"]
    assert report.comparison.pairs[0].shapes == "secret_input:32x16"

import numpy as np
import onnx
import pytest
from nets import Net
from quantized_nets import create_quantized_pair

import whydiff

KINDS = [
    ("int8", "int8", "tensor"),
    ("uint8", "uint8", "channel"),
    ("fp8", "fp8", "channel"),
    ("int8", "int8", "block"),
]


def run_fix(tmp_path, pair, with_source):
    reference = pair.source if with_source else None
    report = whydiff.fix(pair.model, tmp_path / "fixed.onnx", target="emulate", inputs=pair.feeds, reference=reference)
    assert report.fix.passed
    onnx.checker.check_model(report.fix.path, full_check=True)
    return report


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_correct_scales_give_no_finding(tmp_path, kind, with_source):
    report = run_fix(tmp_path, create_quantized_pair(*kind), with_source)
    assert (report.verdict, report.fix.changes) == ("expected", ())
    assert any("goes unmeasured" in note for note in report.notes) != with_source


@pytest.mark.parametrize(
    ("faulty_scope", "with_source", "folded"), [("1/x", False, True), ("1/w", True, True), ("1/w", False, False)]
)
@pytest.mark.parametrize("fault", ["clip", "coarse"])
@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_bad_scale_is_named_and_corrected(tmp_path, kind, fault, faulty_scope, with_source, folded):
    factor = 1 / 8 if fault == "clip" else 3e5 if "fp8" in kind else 40
    report = run_fix(tmp_path, create_quantized_pair(*kind, faulty_scope, factor, folded), with_source)
    (finding,) = report.findings
    assert finding.cause == "quantization" and {"clip": "clip", "coarse": "too large"}[fault] in finding.detail
    assert {name.rpartition("/")[0] for name in finding.nodes} == {faulty_scope}
    assert [change.kind for change in report.fix.changes] == ["scale"]


def test_a_bad_scale_is_named_among_int4_blocks(tmp_path):
    report = run_fix(tmp_path, create_quantized_pair(None, "int4", "block", "1/w", 1 / 8), with_source=True)
    assert [finding.nodes for finding in report.findings] == [("1/w/DequantizeLinear",)]


def test_insufficient_precision_removes_only_some_quantizers(tmp_path):
    report = run_fix(tmp_path, create_quantized_pair(None, "int4", "block"), with_source=True)
    assert report.findings[0].headline.startswith("quantization: int4 has insufficient precision")
    remaining = [node for node in onnx.load(report.fix.path).graph.node if node.op_type == "DequantizeLinear"]
    assert len(remaining) == 1


def test_a_small_fault_is_named_where_it_makes_the_noise_floor_unusable(tmp_path):
    pair = create_quantized_pair("fp8", "fp8", "channel", "0/x", 0.28)
    report = run_fix(tmp_path, pair, with_source=True)
    assert [finding.nodes[0] for finding in report.findings] == ["0/x/QuantizeLinear"]
    assert [change.kind for change in report.fix.changes] == ["scale"]


def test_a_quantizer_with_no_valid_scale_is_removed(tmp_path):
    net = Net()
    values = net.normal(64, 16) * np.repeat(np.float32([500, 0.5]), 8)
    parameters = np.abs(values).max() / np.float32(127), np.int8(0)
    y = net.op("DequantizeLinear", net.op("QuantizeLinear", net.input("x", values), *parameters), *parameters)
    report = whydiff.fix(net.model(y), tmp_path / "fixed.onnx", target="emulate", inputs=net.feeds)
    assert report.fix.passed and [change.kind for change in report.fix.changes] == ["dequantize"]
    onnx.checker.check_model(report.fix.path, full_check=True)


def test_clipping_of_values_that_a_relu_zeroes_is_not_reported():
    net = Net()

    def add_qdq(scope, tensor, limit):
        parameters = np.float32(limit / 127), np.int8(0)
        return net.op(f"{scope}/DequantizeLinear", net.op(f"{scope}/QuantizeLinear", tensor, *parameters), *parameters)

    values = net.normal(32, 64)
    x = net.op("Relu", add_qdq("valid", net.input("x", np.where(values < 0, 20 * values, values)), 4))
    report = whydiff.diagnose(net.model(add_qdq("bad", x, 0.5)), target="emulate", inputs=net.feeds)
    assert [finding.nodes for finding in report.findings] == [("bad/QuantizeLinear", "bad/DequantizeLinear")]

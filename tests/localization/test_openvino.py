import importlib.util
from dataclasses import replace

import pytest
from planting import create_case, create_rotary_net

import whydiff
from whydiff.diagnosis.driver import diagnose
from whydiff.diagnosis.localization.bisection import Bisection
from whydiff.graph import load_model
from whydiff.targets import open_target

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed.")


def test_a_rounded_output_copy_is_not_a_fault_of_its_consumer():
    """OpenVINO computes an fp16 model in another type, and rounds only its outputs."""
    net, y = create_rotary_net()
    case = create_case(net.model(y), net.feeds, [], "fp16")
    diagnosis = diagnose(replace(case, target=open_target("openvino", case.model)))
    assert "runtime-bug" not in {fault.cause for fault in diagnosis.confirmed_faults}
    assert Bisection(diagnosis, diagnosis.initial).find_faulty_subgraphs(lambda: False) == []


def test_long_positions_are_localised_in_16_bits(tmp_path):
    net, y = create_rotary_net()
    if not open_target("openvino", load_model(net.model(y))).arithmetic.may_narrow_to:
        pytest.skip("OpenVINO computes in fp32 on this CPU.")
    report = whydiff.diagnose(net.model(y), inputs=net.feeds, target="openvino")
    # A release may keep the angles in fp32 without being configured to.
    assert [finding.cause for finding in report.findings] == ["precision-loss"] * (report.error > 0.1)
    for finding in report.findings:
        assert all(name.startswith("/rotary/") for name in finding.nodes) and finding.nodes
        assert whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, target="openvino").ok

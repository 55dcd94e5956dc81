"""ONNX's own node tests, through every rewrite. WHYDIFF_ALL_NODE_TESTS=1 runs all of them in place of a sample."""

import os
import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from graph.widening import widen_model
from onnx.backend.test.case.node import collect_testcases

import whydiff
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import load_model, save_model
from whydiff.graph.casting import lower_precision
from whydiff.graph.ops import HALF_TYPES, RANDOM_OPS, iterate_nodes
from whydiff.graph.typing import create_session_options

SAMPLE = 100


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def read_tensors(case):
    ends = case.model.graph.input, case.model.graph.output
    return [
        {info.name: as_value(value) for info, value in zip(infos, values, strict=False)}
        for infos, values in zip(ends, case.data_sets[0], strict=True)
    ]


def run_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model, create_session_options(()), ["CPUExecutionProvider"]).run(None, feeds)


def assert_expected(actual, case):
    def compare(actual, expected):
        if expected is None:
            assert actual is None
        elif isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                compare(*pair)
        elif expected.dtype.kind in "OUS":
            np.testing.assert_array_equal(actual, expected)
        else:
            # The reference computes a 16-bit model in fp32, where the expected values were rounded at each node.
            slack = {"float16": 4e-3, "bfloat16": 3e-2}.get(expected.dtype.name, 0)
            assert np.shape(actual) == expected.shape
            actual, expected = (np.asarray(upcast_to_fp32(side)).astype(np.float64) for side in (actual, expected))
            np.testing.assert_allclose(actual, expected, case.rtol + slack, case.atol + slack)

    for pair in zip(actual, read_tensors(case)[1].values(), strict=True):
        compare(*pair)


def is_usable(case):
    """Whether ONNX Runtime gives the expected outputs for the original."""
    try:
        assert_expected(run_onnxruntime(case.model.SerializeToString(), read_tensors(case)[0]), case)
    except Exception:
        return False
    return not any(node.op_type in RANDOM_OPS for node in case.model.graph.node)


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def exact(model, case):
    return Interpreter(ExecutionPlan(model), read_tensors(case)[0], is_reference=True).run().values()


def check_reference(case, path):
    assert_expected(exact(load_model(case.model), case), case)


def check_round_trip(case, path):
    save_model(load_model(case.model), path)
    assert_expected(run_onnxruntime(path, read_tensors(case)[0]), case)
    assert is_valid(path) or not is_valid(case.model)


def check_lowering(case, path):
    is_old_scan = case.model.opset_import[0].version < 9 and case.model.graph.node[0].op_type == "Scan"
    for dtype in HALF_TYPES[:1] if is_old_scan else HALF_TYPES:
        lowered = lower_precision(load_model(case.model), dtype)
        assert_expected(exact(lowered, case), case)
        restored = widen_model(lowered, [node.name for node in iterate_nodes(lowered.graph)])
        for model in lowered, restored:
            save_model(model, path)
            if is_valid(case.model):
                onnx.checker.check_model(path, full_check=True)
        assert_expected(exact(load_model(path), case), case)


def check_no_alarm(case, path):
    assert whydiff.diagnose(case.model, target="emulate", inputs=[read_tensors(case)[0]]).ok


def check_diagnosis_in_fp16(case, path):
    report = whydiff.diagnose(case.model, target="emulate", inputs=[read_tensors(case)[0]], precision="fp16")
    assert report.ok == (not report.findings)
    assert all(finding.cause != "unexplained" for finding in report.findings)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = sorted(collect_testcases(None), key=lambda case: case.name)
    chosen = every if os.environ.get("WHYDIFF_ALL_NODE_TESTS") else random.Random(0).sample(every, SAMPLE)
    return list(filter(is_usable, chosen))


@pytest.mark.parametrize(
    "check", [check_reference, check_round_trip, check_lowering, check_no_alarm, check_diagnosis_in_fp16]
)
def test_node_tests(check, cases, tmp_path):
    failures = []
    for case in cases:
        try:
            check(case, tmp_path / "model.onnx")
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    assert len(cases) > SAMPLE / 3
    assert not failures, "\n".join(failures)

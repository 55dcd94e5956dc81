import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import whydiff


@pytest.fixture
def run_reference(model):
    session = onnxruntime.InferenceSession(model)
    return lambda feeds: session.run(None, feeds)[0]


def test_assert_parity_fails_with_the_diagnosis(model):
    options = {"target": "emulate", "inputs": dict(np.load("model.npz"))}
    assert whydiff.assert_parity(onnx.load(model), **options).ok
    with pytest.raises(AssertionError, match=r"(?s)DIVERGES.*overflow.*norm/Pow") as failure:
        whydiff.assert_parity(model, precision="fp16", **options)
    assert pickle.loads(pickle.dumps(failure.value)).report.findings[0].cause == "overflow"


def test_a_function_as_the_target(model, run_reference):
    assert whydiff.diagnose(model, target=run_reference).verdict == "match"
    report = whydiff.diagnose(model, target=lambda feeds: np.flip(run_reference(feeds), 1))
    assert (report.verdict, [finding.cause for finding in report.findings]) == ("diverges", ["unexplained"])


def test_a_function_as_the_reference(model, run_reference):
    assert whydiff.diagnose(model, target=run_reference, reference=run_reference).verdict == "match"
    report = whydiff.diagnose(model, target=run_reference, reference=lambda feeds: np.flip(run_reference(feeds), 1))
    assert [finding.cause for finding in report.findings] == ["reference-bug"]


def test_a_model_in_memory_is_left_as_it_was(model):
    proto = onnx.load(model)
    assert whydiff.fix(proto, "fixed.onnx", target="emulate", inputs="model.npz", precision="fp16").ok
    assert proto == onnx.load(model)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"model": "absent.onnx"}, whydiff.ModelError),
        ({"model": b"bytes"}, whydiff.UsageError),
        ({"tolerance": 1}, whydiff.UsageError),
        ({"inputs": {"y": np.zeros(3)}}, whydiff.TensorError),
        ({"inputs": 3}, whydiff.TensorError),
        ({"target": "nonesuch"}, whydiff.TargetError),
        ({"target": lambda feeds: 1 / 0}, whydiff.TargetFailedError),
        ({"json": "absent/report.json"}, whydiff.OutputError),
    ],
)
def test_errors_are_typed(options, kind, model):
    with pytest.raises(kind):
        whydiff.diagnose(**{"model": model, "target": "emulate", **options})


def test_every_public_name_exists():
    assert all(getattr(whydiff, name) for name in whydiff.__all__)
    assert not hasattr(whydiff, "nonesuch")

from __future__ import annotations

import importlib.util
import re
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx.parser
import onnx_ir as ir
import onnxruntime
import pytest

import whydiff
from whydiff.errors import TargetError, TargetFailedError, UsageError
from whydiff.graph import save_model
from whydiff.targets import open_target, survey
from whydiff.targets.onnxruntime import TRANSFORMERS
from whydiff.targets.trtexec import parse_trtexec
from whydiff.tensors import load_npz, save_npz

both = pytest.mark.parametrize("spec", ["onnxruntime", "openvino"])
X = {"x": np.float32([1, 2, 3])}


@pytest.fixture(autouse=True)
def needs_openvino(request):
    if "openvino" in request.node.name and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")


@both
def test_one_build_runs_every_sample_and_is_then_cached(make, spec):
    model = make("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, W) }", W=2 * np.eye(32, dtype=np.float32))
    samples = [{"x": np.full((n, 32), n, np.float32)} for n in (1, 3)]
    target = open_target(spec, model)
    first = target.run(model, samples, timed=True)
    again = open_target(spec, model)
    for run in (first, again.run(model, samples)):
        assert [outputs["y"].tolist() for outputs in run.outputs] == [[[2] * 32], [[6] * 32] * 3]
        assert run.repeat["y"].tolist() == [[2] * 32]
    assert first.latency_ms > 0
    assert (target.cost.builds, again.cost.builds, again.cost.cached) == (1, 0, 1)


@both
def test_outputs_have_their_declared_types(make, spec):
    model = make(
        "(bfloat16[2] file, float16[2] h, int64 i, bool[2] b) => (bfloat16[2] B, float16[2] H, int64 I, bool[2] N)"
        "{ f = Cast<to=1>(file)  n = Neg(f)  B = Cast<to=16>(n)  H = Neg(h)  I = Neg(i)  N = Not(b) }"
    )
    sample = {"file": np.array([1.5, 2.0**100], ml_dtypes.bfloat16), "h": np.float16([1, 2])}
    sample |= {"i": np.array(7), "b": np.array([True, False])}
    [outputs] = open_target(spec, model).run(model, [sample]).outputs
    assert [value.dtype.name for value in outputs.values()] == ["bfloat16", "float16", "int64", "bool"]
    assert [value.tolist() for value in outputs.values()] == [[-1.5, -(2.0**100)], [-1, -2], -7, [False, True]]


@both
def test_outputs_keep_their_names_where_nodes_are_dropped(make, spec):
    model = make(
        "(float[3] unused, float[3] x) => (float[3] e, float[3] a, float[3] c, float[3] b, float[3] d, float[3] x)"
        "{ a = Identity(x)  b = Neg(a)  c = Dropout(b)  d = Cast<to=1>(c)  e = Add(d, b) }"
    )
    [outputs] = open_target(spec, model).run(model, [X | {"unused": np.zeros(3, np.float32)}]).outputs
    assert {name: value[0] for name, value in outputs.items()} == {"e": -2, "a": 1, "c": -1, "b": -1, "d": -1, "x": 1}


@both
def test_a_refusal_is_short_and_names_the_operator(make, spec):
    model = make("(float[3] x) => (float[3] y) { y = acme.Mystery(x) }")
    with pytest.raises(TargetFailedError, match="Mystery") as refusal:
        open_target(spec, model).run(model, [X])
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 520


@both
def test_the_reproducer_runs_alone(square, spec, tmp_path):
    files, command = open_target(spec, square).get_reproducer_files()
    for name, text in files.items():
        assert not re.search(r"^\s*(from|import) whydiff", text, re.MULTILINE)
        (tmp_path / name).write_text(text)
    save_model(square, tmp_path / "model.onnx")
    save_npz(tmp_path / "inputs.npz", X)
    subprocess.run([sys.executable, *shlex.split(command)[1:]], cwd=tmp_path, check=True)
    assert load_npz(tmp_path / "outputs.npz")["y"].tolist() == [1, 4, 9]


def test_sequences_and_strings(make):
    model = make(
        "(seq(float[n]) s, string[1] t) => (seq(float[n]) r, string[1] u) { r = SequenceErase(s)  u = Identity(t) }"
    )
    sample = {"s": [np.float32([index]) for index in range(12)], "t": np.array(["é"], object)}
    [outputs] = open_target("onnxruntime", model).run(model, [sample]).outputs
    assert [item[0] for item in outputs["r"]] == list(range(11))
    assert outputs["u"].tolist() == ["é"]


def test_an_optional_output_that_holds_nothing(tmp_path):
    graph = "g (float[4] x) => (float[4] y, optional(float[4]) o) { y = Relu(x)  o = Optional<type=float[4]>() }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    assert whydiff.diagnose(model, target="onnxruntime").verdict == "match"
    assert (
        whydiff.fix(model, output=tmp_path / "fixed.onnx", target="onnxruntime", precision="fp16").verdict == "expected"
    )


def test_a_rewrite_rule_can_be_turned_off(make):
    # The rule turns (1 / x) * y into y / x, which is finite where 1 / x is not.
    model = make("(float[1] x) => (float[1] y) { r = Div(one, x)  p = Mul(r, x)  y = Neg(p) }", one=np.float32([1]))
    target = open_target("onnxruntime:cpu", model)
    targets = (target, target.disable_optimizers(["DivMulFusion"]), target.adjust("no-optimizers"))
    results = [each.run(model, [{"x": np.float32([1e-40])}]).outputs[0]["y"][0] for each in targets]
    assert results == [-1, -np.inf, -np.inf]
    assert target.cost.builds == 3
    assert "DivMulFusion" in targets[1].advice and "DivMulFusion" not in targets[1].list_optimizers()
    assert targets[2].adjust("no-optimizers") is None and target.adjust("no-tf32") is None
    with pytest.raises(UsageError, match="no optimiser DivMul"):
        target.disable_optimizers(["DivMul"])


def test_onnxruntime_knows_the_transformers_by_these_names(square, capfd):
    def applied(disabled):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 0
        onnxruntime.InferenceSession(ir.to_proto(square).SerializeToString(), options, disabled_optimizers=disabled)
        return set(re.findall(r"GraphTransformer (\w+) modified", capfd.readouterr().err))

    # Each release adds a few, and some exist only on some processors.
    assert len(applied([]) & set(TRANSFORMERS)) > 0.7 * len(TRANSFORMERS)
    assert not applied(list(TRANSFORMERS)) & set(TRANSFORMERS)


def test_a_provider_never_falls_back_in_silence(square):
    with pytest.raises(TargetError, match="no provider 'quantum', only"):
        open_target("onnxruntime:quantum", square)
    tracks = hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")
    if tracks and "AzureExecutionProvider" in onnxruntime.get_available_providers():
        with pytest.raises(TargetFailedError, match="took none of the model's nodes"):
            open_target("onnxruntime:AzureExecutionProvider", square).run(square, [X])


def test_openvino_says_whether_it_narrows(make):
    model = make("(float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, W) }", W=np.eye(32, dtype=np.float32))
    sample, target = {"x": np.full((4, 32), 1.0001, np.float32)}, open_target("openvino", model)
    for each in filter(None, (target, target.adjust("full-precision"))):
        rounded = each.run(model, [sample]).outputs[0]["y"][0, 0] == 1
        assert rounded == bool(each.arithmetic.may_narrow_to)
    assert not each.arithmetic.may_narrow_to
    with pytest.raises(TargetError, match=r"no device ABACUS.*CPU"):
        open_target("openvino:abacus", model)


@pytest.mark.parametrize("spec", ["tensorflow", "tensorrt:9", "engine:", "recorded", "emulate:fp16", ""])
def test_an_unknown_target(square, spec):
    with pytest.raises(TargetError, match="Choose one of: tensorrt"):
        open_target(spec, square)


def test_options_that_do_not_fit(square, tmp_path):
    with pytest.raises(UsageError, match="means nothing to onnxruntime"):
        open_target("onnxruntime", square, build=parse_trtexec("--fp16"))
    with pytest.raises(UsageError, match="no plugin library"):
        open_target("onnxruntime", square, plugins=[tmp_path / "ops.so"])


def test_the_default_follows_the_survey_and_a_named_target_never_switches(square):
    found = {entry.name: entry for entry in survey()}
    assert found["onnxruntime"].available
    assert all(entry.install for entry in found.values() if not entry.available)
    assert open_target(None, square).is_real_runtime == found["tensorrt"].available
    if not found["tensorrt"].available:
        with pytest.raises(TargetError):
            open_target("tensorrt", square)

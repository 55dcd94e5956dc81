from __future__ import annotations

import importlib.util
import shlex
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from whydiff.errors import TargetError, TargetFailedError, UsageError
from whydiff.graph import save_model
from whydiff.targets import open_target
from whydiff.targets.tensorrt import read_runner_source
from whydiff.targets.trtexec import parse_trtexec
from whydiff.tensors import save_npz

rng = np.random.default_rng(0)
W = rng.normal(size=(64, 64)).astype(np.float32) / 8


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.fixture(autouse=True)
def needs_gpu(square):
    try:
        open_target("tensorrt", square)
    except TargetError as error:
        pytest.skip(str(error))


@pytest.fixture
def dense(make):
    graph = "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, W)  b = Softmax(a)  y = MatMul(b, V) }"
    return make(graph, W=W, V=W.T.copy())


def assert_dense(outputs, sample):
    weights = np.exp(sample["x"] @ W)
    np.testing.assert_allclose(outputs["y"], weights / weights.sum(1, keepdims=True) @ W.T, atol=1e-3)


def run(model, *samples):
    return open_target("tensorrt", model).run(model, samples).outputs


def test_one_build_serves_every_shape_with_external_weights(dense):
    target, samples = open_target(None, dense), [{"x": normal(n, 64)} for n in (4, 1, 9)]
    result = target.run(dense, samples, timed=True)
    for outputs, sample in zip(result.outputs, samples, strict=True):
        assert_dense(outputs, sample)
    np.testing.assert_array_equal(result.repeat["y"], result.outputs[0]["y"])
    assert 0 < result.latency_ms < 100
    assert (target.spec, target.cost.builds) == ("tensorrt", 1)


def test_the_engine_is_reused_for_other_inputs(dense):
    target = open_target("tensorrt", dense)
    for sample in ({"x": normal(4, 64)}, {"x": normal(4, 64)}):
        assert_dense(target.run(dense, [sample]).outputs[0], sample)
    assert (target.cost.builds, target.cost.cached) == (1, 1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16), ("int32", np.int32), ("int64", np.int64)],
)
def test_types_of_inputs_and_outputs(make, name, dtype):
    model = make(
        f"({name}[5] x, bool[5] keep, {name} s) => ({name}[5] y, bool[5] big, {name} t)"
        "{ d = Add(x, x)  y = Where(keep, d, x)  big = Greater(x, s)  t = Add(s, s) }"
    )
    x, keep = np.array([-3, 0, 1, 7, 100], dtype), np.array([1, 0, 1, 0, 1], bool)
    [outputs] = run(model, {"x": x, "keep": keep, "s": np.array(1, dtype)})
    assert [outputs[name].dtype for name in ("y", "big", "t")] == [dtype, bool, dtype]
    assert outputs["y"].tolist() == [-6, 0, 2, 7, 200]
    assert outputs["big"].tolist() == [False, False, False, True, True]
    assert (outputs["t"].shape, outputs["t"]) == ((), 2)


def test_the_files_types_bind(make):
    model = make("(float16[2] x) => (float16[2] y) { s = Mul(x, x)  y = Mul(s, x) }")
    assert run(model, {"x": np.float16([2, 300])})[0]["y"].tolist() == [8, np.inf]


def test_outputs_whose_shape_depends_on_the_data(make):
    if not importlib.util.find_spec("tensorrt"):
        pytest.skip("TensorRT-RTX has no kernel for NonZero")
    model = make("(float[4] x) => (int64[1, k] y) { y = NonZero(x) }")
    outputs = run(model, *({"x": np.float32(x)} for x in ([0, 1, 0, 2], [0, 0, 0, 0], [1, 1, 1, 1])))
    assert [sample["y"].tolist() for sample in outputs] == [[[1, 3]], [[]], [[0, 1, 2, 3]]]


def test_shape_tensors_in_and_out(make):
    model = make("(float[12] x, int64[2] to) => (float[a, b] y, int64[2] s) { y = Reshape(x, to)  s = Shape(y) }")
    outputs = run(model, *({"x": normal(12), "to": np.int64(to)} for to in ([3, 4], [3, 4])))
    assert [(sample["y"].shape, sample["s"].tolist()) for sample in outputs] == [((3, 4), [3, 4])] * 2


def test_shape_tensors_that_vary(make):
    model = make("(float[1] x, int64[1] to) => (float[a] y) { y = Expand(x, to) }")
    outputs = run(model, *({"x": np.float32([7]), "to": np.int64([n])} for n in (2, 5)))
    assert [sample["y"].tolist() for sample in outputs] == [[7] * 2, [7] * 5]


def test_empty_tensors(square):
    outputs = run(square, {"x": np.float32([3])}, {"x": np.float32([])})
    assert [sample["y"].tolist() for sample in outputs] == [[9], []]


def test_inspection_names_the_onnx_nodes(dense):
    sample = {"x": normal(8, 64)}
    result = open_target("tensorrt", dense).run(dense, [sample], inspect=True)
    assert_dense(result.outputs[0], sample)
    assert {node for layer in result.layers for node in layer.nodes} == {"/a[0]", "/b[0]", "/y[0]"}
    assert result.internals.keys() & {name for layer in result.layers for name in layer.outputs}
    assert all(np.isfinite(tensor).all() for tensor in result.internals.values())


def test_tf32_can_be_turned_off(make):
    model = make("(float[1, 32, 16, 16] x) => (float[1, 32, 16, 16] y) { y = Conv(x, K) }", K=W[:32, :32, None, None])
    sample, target = {"x": normal(1, 32, 16, 16)}, open_target("tensorrt", model)
    exact = target.adjust("no-tf32") or target
    assert not exact.arithmetic.tf32
    expected = np.einsum("oc,nchw->nohw", W[:32, :32], sample["x"])
    np.testing.assert_allclose(exact.run(model, [sample]).outputs[0]["y"], expected, atol=1e-5)


def test_trtexec_shapes_bound_the_profile(dense):
    build = parse_trtexec("--minShapes=x:1x64 --optShapes=x:2x64 --maxShapes=x:4x64 --builderOptimizationLevel=1")
    target, sample = open_target("tensorrt", dense, build=build), {"x": normal(3, 64)}
    assert_dense(target.run(dense, [sample]).outputs[0], sample)
    with pytest.raises(TargetFailedError, match=r"x is \(5, 64\), outside"):
        target.run(dense, [{"x": normal(5, 64)}])


def test_a_flag_that_this_version_lacks(dense):
    if not open_target("tensorrt", dense).build.is_always_strongly_typed:
        pytest.skip("this TensorRT has --fp16")
    with pytest.raises(UsageError, match=r"has no --fp16.*--target emulate"):
        open_target("tensorrt", dense, build=parse_trtexec("--fp16"))


def test_a_refusal_gives_tensorrts_reason(make):
    model = make("(float[2] x) => (float[2] y) { y = acme.Mystery(x) }")
    with pytest.raises(TargetFailedError, match=r"parse the model.*Mystery"):
        run(model, {"x": normal(2)})


def test_the_runner_alone_through_a_command(dense, tmp_path):
    runner = tmp_path / "tensorrt_rtx.py"
    runner.write_text(read_runner_source())
    target = open_target(f"command:{shlex.join([sys.executable, str(runner)])} {{model}} {{inputs}} {{outputs}}", dense)
    sample = {"x": normal(2, 64)}
    assert_dense(target.run(dense, [sample]).outputs[0], sample)


def test_an_engine_file(dense, make, tmp_path):
    files, command = open_target("tensorrt", dense).get_reproducer_files()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    save_model(dense, tmp_path / "model.onnx")
    save_npz(tmp_path / "inputs.npz", {"x": normal(2, 64)})
    subprocess.run([sys.executable, *shlex.split(command)[1:], "--saveEngine=m.engine"], cwd=tmp_path, check=True)

    spec, sample = f"engine:{tmp_path / 'm.engine'}", {"x": normal(2, 64)}
    target = open_target(spec, dense)
    assert_dense(target.run(dense, [sample], inspect=True).outputs[0], sample)
    assert (target.cost.builds, target.runs_new_models) == (0, False)
    with pytest.raises(TargetFailedError, match=r"give x the shape \(3, 64\)"):
        target.run(dense, [{"x": normal(3, 64)}])
    other = make("(float[2, 64] image) => (float[2, 64] y) { y = Relu(image) }")
    with pytest.raises(TargetFailedError, match="needs the input 'x'"):
        open_target(spec, other).run(other, [{"image": normal(2, 64)}])


def test_a_file_that_is_no_engine(square, tmp_path):
    (tmp_path / "m.engine").write_bytes(b"not an engine" * 100)
    with pytest.raises(TargetFailedError, match="load the engine"):
        open_target(f"engine:{tmp_path / 'm.engine'}", square).run(square, [{"x": normal(2)}])

"""The half of the TensorRT runner that needs no GPU."""

from __future__ import annotations

import ast
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from whydiff.graph import stage_model
from whydiff.targets.inspector import read_layers
from whydiff.targets.protocol import Layer
from whydiff.targets.runners import tensorrt_runner as runner
from whydiff.targets.tensorrt import read_runner_source
from whydiff.targets.trtexec import parse_trtexec
from whydiff.tensors import save_npz


@pytest.fixture(scope="module")
def library():
    pytest.importorskip("tensorrt_rtx")
    return runner.Library(rtx=True, plugins=[])


@pytest.fixture
def build(library, tmp_path):
    def build(model, samples, line=""):
        paths = [tmp_path / f"{index}.npz" for index in range(len(samples))]
        for path, sample in zip(paths, samples, strict=True):
            save_npz(path, sample)
        with stage_model(model) as path:
            options = runner.parse_options([str(path), "in", "out", *parse_trtexec(line).format_arguments()])
            return runner.build_model(library, options, paths, capability=8)

    return build


def test_builds_with_dynamic_shapes_a_shape_tensor_and_external_weights(make, build):
    graph = "(float[n, 32] x, int64[2] to) => (float[a, b] y) { p = MatMul(x, W)  y = Reshape(p, to) }"
    model = make(graph, W=np.eye(32, dtype=np.float32))
    samples = [{"x": np.ones((n, 32), np.float32), "to": np.int64([32, n])} for n in (2, 1, 5)]
    assert build(model, samples, "--noTF32 --builderOptimizationLevel=2").nbytes > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--best", r"has no --best\..*--precision fp16.*--target emulate"),
        ("--shapes=*:2", r"x is \(3,\), outside"),
        ("--inputIOFormats=fp16:chw", "strongly typed build cannot make x HALF"),
    ],
)
def test_settings_that_cannot_be_met(square, build, line, message):
    with pytest.raises(runner.RunnerError, match=message):
        build(square, [{"x": np.ones(3, np.float32)}], line)


def test_the_parsers_reason_is_passed_on(make, build):
    with pytest.raises(runner.RunnerError, match=r"parse the model.*Mystery"):
        build(make("(float[2] x) => (float[2] y) { y = acme.Mystery(x) }"), [])


def test_the_runner_stands_alone_on_python_3_8(tmp_path):
    tree = ast.parse(read_runner_source(), feature_version=(3, 8))
    imported = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imported}
    assert modules - sys.stdlib_module_names == {"numpy"}
    (tmp_path / "tensorrt.py").write_text(read_runner_source())
    done = subprocess.run([sys.executable, tmp_path / "tensorrt.py", "--describe"], capture_output=True, text=True)
    assert done.returncode in (0, 69), done.stderr


def test_bfloat16_rounds_to_nearest_even():
    class BF16:
        name = "BF16"

    values = np.random.default_rng(0).integers(0, 2**32, 200_000).astype(np.uint32)
    values = np.concatenate([values, values & np.uint32(0xFFFF8000)]).view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(runner.decode_output(runner.encode_input("x", values, BF16), BF16), expected)


def test_inspector_reports(make):
    model = make("(float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(a)  y = Neg(b) }")
    report = """{"Layers": [
        {"Name": "k", "Outputs": [{"Name": "t"}], "Metadata": "[ONNX Layer: /a[0]]\x1f[ONNX Layer: /b[0] | more]"},
        {"Name": "copy", "Metadata": ""}, "/b[0] + /y[0]"]}"""
    assert read_layers(report, model) == (
        Layer("k", ("/a[0]", "/b[0]"), ("t",)),
        Layer("copy", (), ()),
        Layer("/b[0] + /y[0]", ("/b[0]", "/y[0]"), ()),
    )

"""The shapes in which real models arrive, through diagnose and fix."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from nets import Net
from onnx import TensorProto, helper

import whydiff
from whydiff.graph import saving

SPIKED = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
SPIKED[3, 5] = 400
NORM = "square = Mul(v, v) mean = ReduceMean(square, last) root = Sqrt(mean) normed = Div(v, root)"
# Each graph overflows at `square`.
GRAPHS = {
    "if": """(float[8,32] y) { m = ReduceMax<keepdims=0>(x) c = Cast<to=9>(m) y = If(c) <
        then_branch = t () => (float[8,32] normed) { v = Neg(x) NORM },
        else_branch = e () => (float[8,32] o) { o = Abs(x) }> }""",
    "loop": """(float[8,32] y) { n = Constant<value_int=3>() y = Loop(n, , x) <body = b (int64 i, bool c, float[8,32] s)
        => (bool go, float[8,32] normed) { go = Identity(c) v = Add(s, x) NORM }> }""",
    "scan": """(float[8,32] y) { y = Scan(x) <num_scan_inputs = 1, body = b (float[32] v) => (float[32] normed)
        { NORM }> }""",
    "if in a loop": """(float[2,8,32] y) { n = Constant<value_int=2>() y = Loop(n, "") <body = b (int64 i, bool c)
        => (bool go, float[8,32] each) { go = Identity(c) odd = Cast<to=9>(i) each = If(odd) <
        then_branch = t () => (float[8,32] normed) { v = Neg(x) NORM },
        else_branch = e () => (float[8,32] o) { o = Tanh(x) }> }> }""",
    "function": """(float[8,32] y) { y = local.norm(x, last) }
        <domain: "local", opset_import: ["": 18]> norm (v, last) => (normed) { NORM }""",
    "contrib": """(float[8,32] y) { g = com.microsoft.Gelu(x) v = Neg(g) NORM y = com.microsoft.FastGelu(normed) }""",
    "sequence": """(seq(float[8,32]) y) { at = Constant<value_int=0>() s = SequenceConstruct(x, x) v = SequenceAt(s, at)
        NORM y = SequenceConstruct(normed, normed) }""",
    "empty": """(float[8,32] y, float[0,32] none) { shape = Constant<value_ints=[0, 32]>() zero = ConstantOfShape(shape)
        none = Exp(zero) v = Concat<axis=0>(x, none) NORM y = Identity(normed) }""",
    "nan": "(float[8,32] normed, float[8,32] y) { v = Neg(x) NORM y = Sqrt(x) }",
    "integers and booleans": """(float[8,32] normed, int64[8,1] best, bool[8,32] above) { v = Neg(x) NORM
        best = ArgMax<axis=1>(normed) z = Constant<value_float=0.0>() above = Greater(normed, z) }""",
    "fp16 output": "(float16[8,32] y) { v = Neg(x) NORM y = Cast<to=10>(normed) }",
    "bf16 output": "(bfloat16[8,32] y) { v = Neg(x) NORM y = Cast<to=16>(normed) }",
}


def parse(text):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "local": 1, "com.microsoft": 1]> g (float[8,32] x) => '
        + text.replace("NORM", NORM)
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    return model


def assert_repaired(model, inputs, culprit, target="emulate"):
    """Fixes the model in fp16, checks the file, and returns it."""
    report = whydiff.fix(model, "fixed.onnx", target=target, inputs=inputs, precision="fp16")
    assert [finding.cause for finding in report.findings] == ["overflow"] and report.ok
    assert any(culprit in node for node in report.findings[0].nodes)
    onnx.checker.check_model("fixed.onnx", full_check=True)
    assert whydiff.diagnose("fixed.onnx", target="emulate", inputs=inputs).ok
    fixed, original = onnx.load("fixed.onnx"), model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    assert fixed.graph.output == original.graph.output
    return fixed


@pytest.mark.parametrize("name", GRAPHS)
def test_an_overflow_is_found_and_fixed(name):
    model = parse(GRAPHS[name])
    assert assert_repaired(model, {"x": SPIKED}, "square").graph.input == model.graph.input
    assert whydiff.diagnose(model, target="emulate", inputs={"x": SPIKED.clip(-3, 3)}, precision="fp16").ok


@pytest.mark.parametrize("name", ["loop", "sequence", "empty", "nan", "bf16 output"])
def test_on_a_real_runtime(name):
    assert whydiff.diagnose(parse(GRAPHS[name]), target="onnxruntime", inputs={"x": SPIKED}).ok


def test_a_custom_operator_in_a_loop_is_named():
    with pytest.raises(whydiff.ModelError, match="normed is the custom operator local::Warp"):
        whydiff.diagnose(parse(GRAPHS["loop"].replace("NORM", "normed = local.Warp(v)")), target="emulate")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("inputs", ["x.npy", None])
def test_16_bit_inputs(dtype, inputs):
    net = Net()
    x = net.op("Cast", net.input("x", SPIKED.astype(dtype)), to=1)
    model = net.model(net.norm("norm", net.op("Mul", x, 1.0 if inputs else 150.0)), dynamic=True)
    np.save("x.npy", net.feeds["x"])
    assert assert_repaired(model, inputs, "norm/Pow").graph.input == model.graph.input


def encoder(opset=18):
    net = Net(opset=opset)
    tokens = net.op("embed/Gather", net.normal(50, 32), net.input("ids", np.arange(8)))
    x = net.op("Where", net.input("keep", np.ones((8, 1), bool)), net.op("Add", tokens, net.input("x", SPIKED)), 0.0)
    hidden = net.norm("norm", x)
    return net, net.model(hidden, net.linear("head", hidden, 32), dynamic=True)


def test_several_inputs_of_varied_size():
    net, model = encoder()
    Path("samples").mkdir()
    for rows in 1, 5, 8:
        np.savez(f"samples/{rows}.npz", **{name: array[:rows] for name, array in net.feeds.items()})
    assert assert_repaired(model, "samples", "norm/Pow").graph.input == model.graph.input
    assert whydiff.diagnose(model, target="emulate", precision="bf16").verdict == "expected"


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_fix_keeps_names_metadata_and_listed_weights(precision):
    net = Net()
    x = net.op("pool/MaxPool", net.input("x", SPIKED[None]), kernel_shape=[1])
    model = net.model(net.linear("head", net.norm("norm", x), 32))
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in net.weights)
    model.producer_name, model.producer_version, model.domain, model.model_version = "mine", "1.2", "org.me", 7
    for part in model, model.graph, model.graph.node[0], model.graph.input[0], model.graph.output[0]:
        part.doc_string = "About it."
        part.metadata_props.add(key="labels", value="cat,dog")
    assert whydiff.fix(model, "fixed.onnx", target="emulate", inputs=net.feeds, precision=precision).ok
    onnx.checker.check_model("fixed.onnx", full_check=True)
    fixed = onnx.load("fixed.onnx")
    nodes, weights = {node.name: node for node in fixed.graph.node}, {t.name for t in fixed.graph.initializer}
    assert nodes.keys() >= {node.name for node in model.graph.node}
    assert [info for info in fixed.graph.input if info.name not in weights] == model.graph.input[:1]
    assert "w3" in {info.name for info in fixed.graph.input} and fixed.graph.output == model.graph.output
    for new, old in (fixed, model), (fixed.graph, model.graph), (nodes["pool/MaxPool"], model.graph.node[0]):
        assert (new.doc_string, new.metadata_props) == (old.doc_string, old.metadata_props)
    for field in "producer_name", "producer_version", "domain", "model_version":
        assert getattr(fixed, field) == getattr(model, field)


@pytest.mark.parametrize("writable", [True, False])
def test_external_weights(writable, directory, read_only):
    net, model = encoder()
    (model_directory := directory / "home").mkdir()
    onnx.save(
        model, model_directory / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    if not writable:
        read_only(model_directory)
    changed = model_directory.stat().st_mtime_ns
    assert whydiff.diagnose(model_directory / "model.onnx", target="onnxruntime", inputs=net.feeds).verdict == "match"
    fixed = assert_repaired(model_directory / "model.onnx", net.feeds, "norm/Pow")
    assert sorted(os.listdir(model_directory)) == ["model.onnx", "weights.bin"]
    assert writable or model_directory.stat().st_mtime_ns == changed
    assert sorted(os.listdir()) == ["fixed.onnx", "home"]
    assert TensorProto.FLOAT16 in {tensor.data_type for tensor in fixed.graph.initializer}


def test_a_large_fix_has_external_weights(monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 2000)
    net, model = encoder()
    assert_repaired(model, net.feeds, "norm/Pow")
    assert sorted(os.listdir()) == ["fixed.onnx", "fixed.onnx.data"]
    os.renames("fixed.onnx", "moved/fixed.onnx")
    os.rename("fixed.onnx.data", "moved/fixed.onnx.data")
    actual, expected = (
        onnxruntime.InferenceSession(each).run(None, net.feeds)
        for each in ("moved/fixed.onnx", model.SerializeToString())
    )
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert whydiff.diagnose(model, target="onnxruntime").verdict == "match"

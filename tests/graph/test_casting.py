import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from graph.widening import widen_model
from nets import Net

from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import load_model
from whydiff.graph.casting import clamp_to_dtype, lower_precision
from whydiff.graph.ops import HALF_TYPES, iterate_nodes
from whydiff.graph.typing import create_session_options
from whydiff.metrics.deviation import measure_error

FP32, FP16, BF16 = ir.DataType.FLOAT, *HALF_TYPES
FEEDS = {"x": np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype(np.float32)}
HEAD = "g (float[1,2,4,4] x) => (float[?,?,?,?] y)"
# In each graph, the node that makes `low` must end up in 16 bits, and the one that makes `high` must not.
GRAPHS = {
    "own casts": """{ i = Cast<to=7>(x) f = Cast<to=1>(i) h = Cast<to=10>(x) b = Cast<to=1>(h) d = Cast<to=11>(x)
        high = Abs(d) e = CastLike(high, x) low = Sum(f, b, e) y = Cast<to=1>(low) }""",
    "constants": """{ a = Constant<value_float=0.3>() b = Constant<value_floats=[1.0, 2.0, 3.0, 4.1]>() s = Shape(x)
        c = ConstantOfShape<value=float[1]{0.7}>(s) z = ConstantOfShape(s) low = Sum(x, a, b, c, z) y = Abs(low) }""",
    "resize": """<float[4] scales = {1, 1, 1.5001, 1.5001}, float[4] one = {1, 1, 1, 1}>
        { high = Mul(scales, one) low = Resize<mode="linear">(x, , high) a = Mul(x, scales) m = ReduceMean(a)
          y = Add(low, m) }""",
    "sizes from floats": """<float[4] by = {1, 1, 600.3, 1}> { s = Shape(x) f = Cast<to=1>(s) high = Mul(f, by)
        sizes = Cast<to=7>(high) low = Resize(x, , , sizes) y = Abs(low) }""",
    "range": """<float a = {2049}, float b = {2053}, float one = {1}>
        { high = Range(a, b, one) low = Mul(x, high) y = Add(low, one) }""",
    "shared weight": """<float[4] w = {1, 1, 2, 2}> { low = Mul(x, w) r = Resize(low, , w) m = ReduceMax(w)
        y = Add(r, m) }""",
    "if": """<float zero = {0}> { m = ReduceMax<keepdims=0>(x) c = Greater(m, zero) y = If(c) <
        then_branch = t () => (float[1,2,4,4] a) <float k = {0.3}> { low = Mul(x, k) a = Abs(low) },
        else_branch = e () => (float[1,1,1,1] b) { b = Constant<value=float[1,1,1,1]{0.1}>() }> }""",
    "loop": """<int64 n = {3}> { last, all = Loop(n, , x) <body = b (int64 i, bool c, float[1,2,4,4] s) =>
        (bool go, float[1,2,4,4] low, float[1,2,4,4] each) { go = Identity(c) f = Cast<to=1>(i) t = Mul(x, f)
        low = Add(s, t) each = Identity(s) }> m = ReduceMean<keepdims=0>(all) y = Add(last, m) }""",
    "scan": """<float[2,4,4] start = {%s}> { last, y = Scan(start, x) <num_scan_inputs = 1,
        body = b (float[2,4,4] s, float[2,4,4] r) => (float[2,4,4] low, float[2,4,4] o)
        { low = Add(s, r) o = Tanh(low) }> }""".replace("%s", ",".join(["0.1"] * 32)),
    "sequence": """<int64 at = {1}> { low = Tanh(x) s = SequenceConstruct(x, low) e = SequenceAt(s, at)
        y = Add(e, x) }""",
    "no 16-bit schema": "{ low = Tanh(x) q, s, z = DynamicQuantizeLinear(x) y = Mul(low, s) }",
    "convolution": """<float[1,2,1,1] w = {0.3, 0.7}> { low = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(low)
        y = GlobalAveragePool(p) }""",
    "statistics": """<float[4] w = {1, 2, 3, 4}> { low, high = LayerNormalization(x, w) y = Add(low, high) }""",
    "function": """{ a = local.f<k=0.3>(x) b = local.f<k=0.7>(a) low = Add(a, b) y = Abs(low) }
        <domain: "local", opset_import: ["": 18]> f <k> (p) => (q) { c = Constant<value_float: float=@k>()
        q = Mul(p, c) }""",
}


def run_onnxruntime(proto, feeds):
    return onnxruntime.InferenceSession(proto.SerializeToString(), create_session_options(())).run(None, feeds)


def run_emulator(model, feeds):
    return list(Interpreter(ExecutionPlan(model), feeds, Mode(narrow=True), is_reference=True).run().values())


def get_types(model):
    return {value.name: value.dtype for node in iterate_nodes(model.graph) for value in node.outputs}


def list_node_names(model):
    return [node.name for node in iterate_nodes(model.graph)]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", GRAPHS)
def test_lowering_and_widening_again(name, dtype, parse, checked):
    original = parse(HEAD + GRAPHS[name], domains=["local"])
    (expected,) = run_onnxruntime(original, FEEDS)
    lowered = lower_precision(load_model(original), dtype)
    proto, types = checked(lowered), get_types(lowered)
    assert types["low"] == dtype and types.get("high") not in HALF_TYPES
    assert (proto.graph.input, proto.graph.output) == (original.graph.input, original.graph.output)
    actual = run_emulator(lowered, FEEDS) + (run_onnxruntime(proto, FEEDS) if dtype == FP16 else [])
    assert 0 < max(measure_error(each, expected) for each in actual) < (0.1 if name == "own casts" else 0.02)
    restored = checked(widen_model(lowered, list_node_names(lowered)))
    assert measure_error(run_onnxruntime(restored, FEEDS)[0], expected) < (1e-3 if name == "own casts" else 1e-6)


def test_unnamed_and_repeated_names_become_unique(parse, checked):
    original = parse(HEAD + '{ ["twin"] a = Abs(x) ["twin"] b = Neg(a) ["twin#2"] c = Exp(b) y = Tanh(c) }')
    model = load_model(original)
    assert list_node_names(model) == ["twin", "twin#3", "twin#2", "y"]
    mixed = widen_model(lower_precision(model, FP16), ["twin#3"])
    assert [get_types(mixed)[name] for name in "abc"] == [FP16, FP32, FP16]
    names = [node.name for node in checked(mixed).graph.node]
    assert len(set(names)) == len(names)


def test_a_shared_weight_is_stored_once_for_each_type(parse, checked):
    weight = np.full((4, 4), 0.1, np.float32)
    lowered = lower_precision(
        load_model(parse(HEAD + "{ a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }", w=weight)), FP16
    )
    assert [tensor.data_type for tensor in checked(lowered).graph.initializer] == [FP16]
    stored = {
        t.data_type: onnx.numpy_helper.to_array(t) for t in checked(widen_model(lowered, ["b"])).graph.initializer
    }
    assert stored.keys() == {FP16, FP32}
    np.testing.assert_array_equal(stored[FP32], weight)


def test_outputs_that_are_inputs_constants_or_read_again(parse, checked):
    original = parse(
        "g (float[1,2,4,4] x) => (float[1,2,4,4] x, float w, float[1,2,4,4] a, float[1,2,4,4] b) "
        "<float w = {0.1}> { a = Mul(x, w) b = Add(a, w) }"
    )
    proto = checked(lower_precision(load_model(original), FP16))
    assert proto.graph.output == original.graph.output
    for actual, expected in zip(run_onnxruntime(proto, FEEDS), run_onnxruntime(original, FEEDS), strict=True):
        assert measure_error(actual, expected) < 2e-3


def test_weights_stay_finite_and_above_zero():
    actual = clamp_to_dtype(np.array([-3e38, 1e-12, 0, np.inf, 1], np.float32), FP16).astype(np.float16)
    np.testing.assert_array_equal(actual, [-65504, 2.0**-24, 0, np.inf, 1])


def create_random_model(rng):
    net = Net(rng.randrange(1000), opset=rng.choice([13, 17, 18, 21]))
    pool, shared = [net.input("x", net.normal(4, 8))], net.op("Identity", net.normal(8, 8, std=0.3))
    steps = [
        lambda a, b: net.op(rng.choice(["Add", "Mul", "Max"]), a, b),
        lambda a, b: net.op(rng.choice(["Tanh", "Softmax", "Identity", "Erf"]), a),
        lambda a, b: net.op("MatMul", a, shared),
        lambda a, b: net.linear("linear", a, 8),
        lambda a, b: net.op("Cast", net.op("Cast", a, to=rng.choice([1, 11])), to=1),
        lambda a, b: net.op("Where", net.op("Less", a, b), a, b),
        lambda a, b: net.op("Add", a, net.op("ConstantOfShape", net.op("Shape", b))),
        lambda a, b: net.op("Mul", a, net.op("Constant", value_float=0.3)),
        lambda a, b: net.op("Add", a, net.op("Range", 0.0, 1.0, 0.125)),
        lambda a, b: net.op("Resize", a, "", [1.0, 1.0]),
        lambda a, b: net.op("Clip", a, "", 0.9),
    ]
    for _ in range(rng.randint(2, 10)):
        pool.append(rng.choice(steps)(rng.choice(pool), rng.choice(pool)))
    model = net.model(*dict.fromkeys([pool[-1], rng.choice(pool[1:])]))
    expected = run_onnxruntime(model, net.feeds)
    for node in model.graph.node:
        node.name = rng.choice([node.name, "", "twin"])
    return model, net.feeds, expected


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_precisions_is_valid_and_close(seed, checked):
    rng = random.Random(seed)
    original, feeds, expected = create_random_model(rng)
    loaded, dtype = load_model(original), rng.choice(HALF_TYPES)
    model = lower_precision(loaded, dtype)
    for fraction in 0.3, 0.3, 1:
        model = widen_model(model, [name for name in list_node_names(model) if rng.random() < fraction])
        proto = checked(model)
        assert (proto.graph.input, proto.graph.output) == (original.graph.input, original.graph.output)
        assert {node.name for node in loaded.graph if node.op_type != "Constant"} <= set(list_node_names(model))
        assert max(map(measure_error, run_emulator(model, feeds), expected)) < 0.05
    assert max(map(measure_error, run_onnxruntime(proto, feeds), expected)) < 1e-6

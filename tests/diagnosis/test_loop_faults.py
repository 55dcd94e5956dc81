"""Faults in the body of a Loop, a Scan or an If."""

import numpy as np
import onnx
import pytest

import whydiff

NORM = """square = Mul(row, row)  mean = ReduceMean(square, axes)  epsilon = Constant<value = float {1e-12}>()
    guarded = Add(mean, epsilon)  root = Sqrt(guarded)  result = Div(row, root)"""
SINE = "angle = Mul(row, frequency)  result = Sin(angle)"
TAIL = "projected = MatMul(result, weight)  out = Tanh(projected)"
GRAPHS = {
    "Scan": """y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        body = body (float[8,16] row) => (float[8,16] out) { BODY }>""",
    "Loop": """y = Loop(trip_count, "") <body = body (int64 index, bool condition) => (bool again, float[8,16] out) {
        again = Identity(condition)  row = Gather<axis = 1>(x, index)  BODY }>""",
    "nested": """y = Scan(x) <num_scan_inputs = 1, body = outer (float[8,16] rows) => (float[8,16] stacked) {
        stacked = Scan(rows) <num_scan_inputs = 1, body = body (float[16] row) => (float[16] out) { BODY }> }>""",
    "If": """total = ReduceMax<keepdims = 0>(x)  is_set = Greater(total, lowest)  y = If(is_set) <
        then_branch = body () => (float[8,8,16] out) { row = Identity(x)  BODY },
        else_branch = other () => (float[8,8,16] negated) { negated = Neg(x) }>""",
}


def save_model(path, graph_text):
    header = '<ir_version: 10, opset_import: ["": 18]> g (float[8,8,16] x) => (float[8,8,16] y)'
    model = onnx.parser.parse_model(f"{header} {{ {graph_text} }}")
    weight = np.random.default_rng(1).normal(0, 0.25, (16, 16)).astype(np.float32)
    initializers = {"axes": [-1], "trip_count": 8, "frequency": np.float32(37.7), "lowest": np.float32(-1)}
    for name, value in (initializers | {"weight": weight}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(
    ("body", "scale", "cause", "node"),
    [(NORM, 1e-4, "underflow", "square"), (NORM, 300, "overflow", "square"), (SINE, None, "precision-loss", "result")],
    ids=["underflow", "overflow", "precision-loss"],
)
def test_fault_in_a_body_has_its_own_cause_and_repair(graph, body, scale, cause, node, tmp_path):
    model = save_model(tmp_path / "model.onnx", GRAPHS[graph].replace("BODY", f"{body}  {TAIL}"))
    x = np.random.default_rng(0).normal(size=(8, 8, 16))
    inputs = {"x": np.float32(x * scale if scale else np.round(x * 30))}
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target="emulate", inputs=inputs, precision="fp16")
    [finding] = report.findings
    assert finding.cause == cause
    assert node in finding.nodes
    assert report.fix.passed
    assert report.fix.error_after < 0.005
    assert not {"projected", "out", "y"} & {name for change in report.fix.changes for name in change.nodes}


def test_reference_uses_the_source_value_of_a_constant_in_a_body(tmp_path):
    body = """positive = Relu(row)  epsilon = Constant<value = float {1e-12}>()
        guarded = Add(positive, epsilon)  out = Log(guarded)"""
    model = save_model(tmp_path / "model.onnx", GRAPHS["Loop"].replace("BODY", body))
    inputs = {"x": np.random.default_rng(0).normal(size=(8, 8, 16)).astype(np.float32)}
    [finding] = whydiff.diagnose(model, target="emulate", inputs=inputs, precision="fp16").findings
    assert (finding.cause, finding.constants) == ("underflow", ("epsilon",))


def test_drift_of_a_carried_sum_widens_the_loop(tmp_path):
    graph = """count = Constant<value = int64 {3000}>()  y = Loop(count, "", x) <
        body = body (int64 index, bool condition, float[8,8,16] sum) => (bool again, float[8,8,16] next) {
            again = Identity(condition)  next = Add(sum, x) }>"""
    model, inputs = save_model(tmp_path / "model.onnx", graph), {"x": np.full((8, 8, 16), 0.1, np.float32)}
    report = whydiff.fix(model, tmp_path / "fixed.onnx", target="emulate", inputs=inputs, precision="fp16")
    assert [finding.cause for finding in report.findings] == ["precision-loss"]
    assert report.fix.passed

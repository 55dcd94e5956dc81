import numpy as np
import onnx
import onnx_ir as ir
import pytest

from whydiff.analysis.loops import find_inner_overflow
from whydiff.emulator import loop_bodies
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import load_model
from whydiff.graph.casting import lower_precision

# Tanh absorbs the overflow of `cube`. That of `square` zeroes its row.
MODEL = """<ir_version: 10, opset_import: ["": 18]> g (float[3,4] x) => (float[3,4] y) {
    y = Scan(x) <num_scan_inputs = 1, scan_output_axes = [0], body = b (float[4] row) => (float[4] out) {
        three = Constant<value_float=3.0>() cube = Pow(row, three) gate = Tanh(cube)
        top = ReduceMax<keepdims=0>(row) any = Cast<to=9>(top)
        normed = If(any) <
            then_branch = t () => (float[4] a) { square = Mul(row, row) sum = ReduceSum(square) a = Div(row, sum) },
            else_branch = e () => (float[4] b) { b = Neg(row) }>
        out = Mul(normed, gate) }> }"""


def run_until_scan(level):
    plan = ExecutionPlan(lower_precision(load_model(onnx.parser.parse_model(MODEL)), ir.DataType.FLOAT16))
    feeds = {"x": np.array([[0] * 4, [50] * 4, [level, 1, 1, 1]], np.float32)}
    narrow, exact = Interpreter(plan, feeds, Mode(narrow=True)), Interpreter(plan, feeds)
    for step in plan.walk(exact.evaluate_condition):
        narrow.advance(step)
        exact.advance(step)
        if step.op == "Scan":
            return step, narrow, exact
    raise AssertionError


def test_max_abs_spans_iterations_and_branches():
    step, interpreter, _ = run_until_scan(300)
    actual = loop_bodies.measure_max_abs(
        interpreter.plan, step, [interpreter[value] for value in step.inputs], {"cube", "square", "b"}
    )
    assert actual == pytest.approx({"cube": 300**3, "square": 300**2, "b": 0})


def test_only_the_harmful_overflow_is_named():
    assert find_inner_overflow(*run_until_scan(300)).nodes == ("square",)
    assert find_inner_overflow(*run_until_scan(100)) is None

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import Net
from planting import Fault, create_case, run

from whydiff.diagnosis.driver import diagnose
from whydiff.graph import load_model
from whydiff.graph.casting import lower_precision
from whydiff.graph.editing import Editor
from whydiff.repair.fixing import fix_model
from whydiff.report.fix_summary import summarize_fix
from whydiff.transforms.decomposition import replace_with_equivalents

ROW = np.linspace(0.5, 2, 6)
# The operator, its opset, its operands after the first, and its attributes.
OPERATORS = [
    *((op, 13, [ROW], {}) for op in ("Add", "Sub", "Div", "Max", "Min")),
    *((op, 11, [], {}) for op in ("Neg", "Abs", "Relu", "Sqrt", "Reciprocal", "Sigmoid", "Tanh", "Softplus")),
    *((op, 18, [], {}) for op in ("Softmax", "LogSoftmax", "Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid")),
    *((op, 21, [], {}) for op in ("Softmax", "HardSwish", "Mish", "Softsign", "Gelu", "ReduceL2", "ReduceL1")),
    ("Softmax", 13, [], {"axis": 0}),
    ("HardSwish", 14, [], {}),
    ("LeakyRelu", 17, [], {"alpha": 0.3}),
    ("Gelu", 20, [], {"approximate": "tanh"}),
    ("Clip", 18, [-0.5, 0.5], {}),
    ("PRelu", 18, [ROW], {}),
    ("Pow", 13, [2.0], {}),
    ("Pow", 13, [3], {}),
    ("Gemm", 13, [np.eye(6)[:3], ROW[:3]], {"transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", 13, [np.eye(4)], {"transA": 1}),
    ("ReduceLogSumExp", 13, [], {"axes": [1], "keepdims": 0}),
    ("ReduceLogSumExp", 18, [[-1]], {}),
    ("ReduceLogSumExp", 18, [], {}),
    ("ReduceMean", 11, [], {"axes": [0], "keepdims": 0}),
    ("ReduceMean", 18, [[-1]], {}),
    ("LayerNormalization", 17, [ROW, ROW], {}),
    ("LayerNormalization", 18, [ROW], {"axis": 1}),
]


@pytest.mark.parametrize("is_fp16", [False, True])
@pytest.mark.parametrize(("op", "opset", "operands", "attributes"), OPERATORS)
def test_a_rewrite_computes_the_same_with_other_operators(op, opset, operands, attributes, is_fp16):
    net = Net(opset=opset)
    source = net.model(net.op(op, net.input("x", net.normal(4, 6)), *operands, **attributes))
    editor = Editor(lower_precision(load_model(source), ir.DataType.FLOAT16) if is_fp16 else load_model(source))
    assert replace_with_equivalents(editor, [op]) == [op]
    model = ir.to_proto(editor.finish())
    onnx.checker.check_model(model, full_check=True)
    assert op not in {node.op_type for node in model.graph.node}
    actual, expected = (run(each, net.feeds)[f"{op}:0"] for each in (model, source))
    np.testing.assert_allclose(actual, expected, *[1e-2 if is_fp16 else 1e-5] * 2)


@pytest.mark.parametrize(("op", "opset"), [("Cos", 18), ("Softmax", 11), ("Elu", 13), ("Identity", 18)])
def test_an_operator_with_no_equivalent_is_unchanged(op, opset):
    net = Net(opset=opset)
    editor = Editor(load_model(net.model(net.op(op, net.input("x", net.normal(4, 6))))))
    assert replace_with_equivalents(editor, [op]) == []
    assert [node.op_type for node in editor.finish().graph] == [op]


@pytest.mark.parametrize(
    ("fault", "precision", "kinds"),
    [
        (Fault(("/Softmax",), op="Softmax"), None, ["rewrite"]),
        (Fault(("/b/MatMul",), only_fp16=True), "fp16", ["island"]),
        (Fault(("/Softmax", "/b/MatMul")), "fp16", ["barrier"]),
        (Fault(("/b/MatMul",)), None, []),
    ],
)
def test_fix_selects_the_cheapest_workaround(fault, precision, kinds, tmp_path):
    net = Net()
    y = net.linear("/b", net.op("/Softmax", net.linear("/a", net.input("x", net.normal(8, 16)), 16)), 16)
    diagnosis = diagnose(create_case(net.model(y), net.feeds, [fault], precision))
    result = summarize_fix(diagnosis, fix_model(diagnosis, tmp_path / "fixed.onnx"))
    assert ([change.kind for change in result.changes], result.passed) == (kinds, bool(kinds))
    if result.passed:
        onnx.checker.check_model(result.path, full_check=True)
        assert len(onnx.load(result.path).graph.output) == 1 + (kinds == ["barrier"])

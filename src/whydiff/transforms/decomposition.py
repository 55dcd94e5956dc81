"""Workarounds for a runtime's bug: other operators for the same arithmetic, or an output that blocks a fusion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx
import onnx_ir as ir

from whydiff.emulator.interpreter import compute_tensors
from whydiff.graph import constants
from whydiff.graph.casting import FLOAT
from whydiff.graph.editing import Editor
from whydiff.graph.function_bodies import inline_function_body
from whydiff.graph.ops import HALF_TYPES, get_name, get_subgraphs, is_float
from whydiff.records import Measurements
from whydiff.transforms.repair import Repair, RepairContext, get_nodes


class DecomposedNodes(Measurements):
    def format_detail(self) -> str:
        return "decomposed into other operators, to avoid the runtime's bug"


class FusionBarriers(Measurements):
    tensors: tuple[str, ...]

    def format_detail(self) -> str:
        return f"the new output {', '.join(self.tensors)} blocks the faulty fusion. Bind and ignore it"


def replace_with_equivalents(editor: Editor, names: Iterable[str]) -> list[str]:
    """Replaces each node that has an equivalent, and returns their names. The last new node takes over the name."""
    replaced = []
    for node in (editor.nodes[name] for name in names if name in editor.nodes):
        unused = not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if unused and not node.domain and (result := _add_equivalent(editor, node)):
            editor.replace_uses(node.outputs[0], result)
            editor.remove_node(node)
            if (last := result.producer()) is not None:
                last.name = node.name
                last.metadata_props.update(node.metadata_props)
                editor.nodes[get_name(node)] = last
            replaced.append(get_name(node))
    return replaced


def decompose_nodes(context: RepairContext, repairs: Sequence[Repair]) -> None:
    context.add_edit(
        "rewrite", replace_with_equivalents(context.editor, context.sort_nodes(get_nodes(repairs))), DecomposedNodes()
    )


def add_fusion_barriers(context: RepairContext, repairs: Sequence[Repair]) -> None:
    editor = context.editor
    if names := tuple(name for repair in repairs for name in repair.tensors if name in editor.values):
        for name, array in compute_tensors(context.plan, context.data.samples[0], names).items():
            if not (value := editor.values[name]).is_graph_output():
                value.shape = ir.Shape([None] * array.ndim)
                editor.model.graph.outputs.append(value)
        context.add_edit("barrier", context.sort_nodes(get_nodes(repairs)), FusionBarriers(tensors=names))


def _add_equivalent(editor: Editor, node: ir.Node) -> ir.Value | None:
    if (formula := _FORMULAS.get(node.op_type)) is None:
        return _EQUIVALENTS.get(node.op_type, _expand_function_body)(editor, node)
    if not is_float(node.outputs[0]) or len(node.inputs) != formula.__code__.co_argcount - 1:
        return None
    return formula(_create_emitter(editor, node), *node.inputs)


def _create_emitter(editor: Editor, node: ir.Node) -> Callable[..., ir.Value]:
    """Adds an operator before the node. Plain numbers take the type of the node's result."""

    def emit(op: str, *operands: ir.Value | float) -> ir.Value:
        values = [v if isinstance(v, ir.Value) else editor.add_number(v, node.outputs[0].dtype) for v in operands]
        return editor.add(op, values, before=node)

    return emit


def _create_reducer(editor: Editor, node: ir.Node) -> Callable[..., ir.Value] | None:
    """Adds another reduction over the node's own axes. None where they are not known, or there are none."""
    if (axes := constants.get_reduced_axes(node)) is None:
        return None
    noop = node.attributes.get_int("noop_with_empty_axes", 0)
    if not is_float(node.outputs[0]) or (not axes and noop):
        return None
    kept = node.attributes.get_int("keepdims", 1)
    return lambda op, value, keepdims=kept: editor.add_reduction(op, value, axes or None, node, keepdims)


def _decompose_log_sum_exp(editor: Editor, node: ir.Node) -> ir.Value | None:
    """With each row's maximum taken out first, so that no exponential overflows."""
    if (reduce := _create_reducer(editor, node)) is None:
        return None
    x, emit = node.inputs[0], _create_emitter(editor, node)
    largest = reduce("ReduceMax", x, 1)
    logarithm = emit("Log", reduce("ReduceSum", emit("Exp", emit("Sub", x, largest))))
    return emit("Add", logarithm, largest if node.attributes.get_int("keepdims", 1) else reduce("ReduceMax", x))


def _decompose_mean(editor: Editor, node: ir.Node) -> ir.Value | None:
    if (reduce := _create_reducer(editor, node)) is None:
        return None
    dtype, total = node.outputs[0].dtype, reduce("ReduceSum", node.inputs[0])
    sizes = [editor.add("Size", [value], before=node, dtype=ir.DataType.INT64) for value in (node.inputs[0], total)]
    count = editor.add("Cast", [editor.add("Div", sizes, before=node)], before=node, dtype=dtype, to=int(dtype or 0))
    return editor.add("Div", [total, count], before=node)


def _decompose_layer_norm(editor: Editor, node: ir.Node) -> ir.Value | None:
    """ONNX's own definition takes the variance in one pass, which cancels."""
    x, scale, *bias = (value for value in node.inputs if value is not None)
    if (axis := node.attributes.get_int("axis", -1)) >= 0:
        return _expand_function_body(editor, node)

    def cast(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        same = dtype is None or value.dtype == dtype
        return value if same else editor.add("Cast", [value], before=node, dtype=dtype, to=int(dtype or 0))

    axes, emit, wide = range(axis, 0), _create_emitter(editor, node), cast(x, FLOAT if x.dtype in HALF_TYPES else None)
    centred = emit("Sub", wide, editor.add_reduction("ReduceMean", wide, axes, node))
    variance = editor.add_reduction("ReduceMean", emit("Mul", centred, centred), axes, node)
    epsilon = editor.add_number(node.attributes.get_float("epsilon", 1e-5), wide.dtype)
    deviation = emit("Sqrt", emit("Add", variance, epsilon))
    scale_by_attribute = emit("Mul", cast(emit("Div", centred, deviation), x.dtype), scale)
    return emit("Add", scale_by_attribute, *bias) if bias else scale_by_attribute


def _decompose_power(editor: Editor, node: ir.Node) -> ir.Value | None:
    x, emit = node.inputs[0], _create_emitter(editor, node)
    exponent = constants.get_scalar(node.inputs[1])
    # An exponent with axes could add some to the result.
    if exponent not in (2, 3) or constants.skip_casts(node.inputs[1]).const_value.shape.rank():  # type: ignore[arg-type,union-attr]
        return None
    square = emit("Mul", x, x)
    return square if exponent == 2 else emit("Mul", square, x)


def _decompose_gemm(editor: Editor, node: ir.Node) -> ir.Value:
    def scale_by_attribute(value: ir.Value, attribute: str) -> ir.Value:
        factor = node.attributes.get_float(attribute, 1.0)
        return value if factor == 1 else editor.add("Mul", [value, editor.add_number(factor, value.dtype)], before=node)

    sides = [
        editor.add("Transpose", [value], before=node, perm=[1, 0]) if node.attributes.get_int(flag, 0) else value
        for value, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    ]
    product = scale_by_attribute(editor.add("MatMul", sides, before=node), "alpha")
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    return product if bias is None else editor.add("Add", [product, scale_by_attribute(bias, "beta")], before=node)


def _expand_function_body(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Many operators are defined by ONNX in terms of simpler ones."""
    given = {get_name(value): value for value in node.inputs if value is not None}
    infos = [ir.serde.serialize_value(value) for value in (*given.values(), node.outputs[0])]
    graph = onnx.helper.make_graph([ir.serde.serialize_node(node)], "", infos[:-1], infos[-1:])
    proto = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", editor.opset)])
    try:
        proto = inline_function_body(proto)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    body = ir.from_proto(proto).graph
    simple = all(step.op_type != node.op_type and len(step.outputs) == 1 and not get_subgraphs(step) for step in body)
    if not simple or any(step.outputs[0].dtype is None for step in body):
        return None
    for step in body:
        result = step.outputs[0]
        if step.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(result)) is not None:
            given[get_name(result)] = editor.add_constant("whydiff_constant", tensor)
        else:
            inputs = [value and given[get_name(value)] for value in step.inputs]
            given[get_name(result)] = editor.add(step.op_type, inputs, before=node, dtype=result.dtype)
            given[get_name(result)].producer().attributes.update(step.attributes)  # type: ignore[union-attr]
    return given[get_name(node.outputs[0])]


# Each takes a function that adds an operator, and then the node's inputs.
_FORMULAS: dict[str, Callable[..., ir.Value]] = {
    "Add": lambda op, a, b: op("Sub", a, op("Neg", b)),
    "Sub": lambda op, a, b: op("Add", a, op("Neg", b)),
    "Div": lambda op, a, b: op("Mul", a, op("Reciprocal", b)),
    "Max": lambda op, a, b: op("Neg", op("Min", op("Neg", a), op("Neg", b))),
    "Min": lambda op, a, b: op("Neg", op("Max", op("Neg", a), op("Neg", b))),
    "Neg": lambda op, x: op("Mul", x, -1.0),
    "Abs": lambda op, x: op("Max", x, op("Neg", x)),
    "Relu": lambda op, x: op("Max", x, 0.0),
    "Sqrt": lambda op, x: op("Pow", x, 0.5),
    "Reciprocal": lambda op, x: op("Div", 1.0, x),
    "Sigmoid": lambda op, x: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1.0)),
    "Tanh": lambda op, x: op("Sub", op("Mul", op("Sigmoid", op("Mul", x, 2.0)), 2.0), 1.0),
    "Softplus": lambda op, x: op("Add", op("Relu", x), op("Log", op("Add", op("Exp", op("Neg", op("Abs", x))), 1.0))),
}
_EQUIVALENTS: dict[str, Callable[[Editor, ir.Node], ir.Value | None]] = {
    "ReduceLogSumExp": _decompose_log_sum_exp,
    "Gemm": _decompose_gemm,
    "LayerNormalization": _decompose_layer_norm,
    "Pow": _decompose_power,
    "ReduceMean": _decompose_mean,
}

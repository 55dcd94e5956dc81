"""Cast insertion: the one routine behind --precision, interventions and repairs."""

import functools
from collections.abc import Callable, Collection

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.editing import Editor, is_added
from whydiff.graph.ops import (
    HALF_TYPES,
    PRODUCT_OPS,
    QUANTIZER_OPS,
    TYPE_ATTRIBUTES,
    get_subgraphs,
    is_float,
    is_tensor,
    iterate_nodes,
)
from whydiff.graph.opsets import convert_opset
from whydiff.graph.sizes import COORDINATE_INPUTS, find_shape_nodes
from whydiff.tensors.spec import Array

FLOAT = ir.DataType.FLOAT
# The first opset in which convolutions and pooling take bf16.
_BF16_OPSET = 22
# ONNX allows these in bf16, and TensorRT does not build them.
_NOT_IN_BF16 = frozenset({"HardSwish", "GRU"})


def lower_precision(model: ir.Model, dtype: ir.DataType) -> ir.Model:
    """The model with its float arithmetic in a 16-bit type. Inputs and outputs keep their types."""
    if dtype == ir.DataType.BFLOAT16 and (opset := model.opset_imports.get("", 1)) < _BF16_OPSET:
        ops = {n.op_type for n in iterate_nodes(model.graph) if not n.domain and any(map(is_float, n.inputs))}
        if any(_get_type_support(op, "", opset, dtype) != _get_type_support(op, "", _BF16_OPSET, dtype) for op in ops):
            model = convert_opset(model, _BF16_OPSET)
    editor = Editor(model)
    shape_nodes = find_shape_nodes(editor.model.graph)
    for node in editor.nodes.values():
        if node.op_type == "ConstantOfShape" and is_float(node.outputs[0]) and node not in shape_nodes:
            _replace_fill_with_expand(editor, node, dtype)

    def select_dtype(node: ir.Node) -> ir.DataType | None:
        # A Cast between a dequantizer and its product would keep a runtime from using integer kernels.
        quantized = node.op_type in PRODUCT_OPS and any(p.op_type == "DequantizeLinear" for p in node.predecessors())
        is_unsupported = dtype == ir.DataType.BFLOAT16 and node.op_type in _NOT_IN_BF16
        return None if node in shape_nodes or node.op_type in QUANTIZER_OPS or quantized or is_unsupported else dtype

    retype_nodes(editor, select_dtype)
    return editor.finish()


def _replace_fill_with_expand(editor: Editor, node: ir.Node, dtype: ir.DataType) -> None:
    """Turns a fill that `dtype` cannot hold into an Expand of a constant, which keeps its source tensor."""
    fill = node.attributes.get_tensor("value")
    read = constants.read_tensor
    if fill is not None and not np.array_equal(read(_cast_tensor(fill, dtype)), read(fill)):
        tensor = ir.Tensor(read(fill).reshape(()), fill.dtype)
        scalar = editor.add_constant(f"{node.name}_fill", tensor)
        node.op_type = "Expand"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(1, node.inputs[0])
        node.replace_input_with(0, scalar)


def upcast_nodes(editor: Editor, names: Collection[str]) -> None:
    selected_nodes = set(iterate_nodes(editor.nodes[name] for name in names if name in editor.nodes))
    retype_nodes(editor, lambda node: FLOAT if node in selected_nodes else None)


def clamp_to_dtype(array: Array, dtype: ir.DataType) -> Array:
    """Converts weights as TensorRT does: a finite value stays finite, and one that is not zero does not become zero."""
    limits = ml_dtypes.finfo(dtype.numpy())
    array = array.astype(np.float32, copy=False)
    magnitude = np.abs(array)
    if magnitude.size and not limits.smallest_subnormal <= magnitude.min() <= magnitude.max() <= limits.max:
        low, high = float(limits.smallest_subnormal), float(limits.max)
        is_out_of_range = ((magnitude < low) & (magnitude > 0)) | (magnitude > high)
        is_out_of_range &= np.isfinite(magnitude)
        array = array.copy()
        bounded = np.clip(np.asarray(magnitude)[is_out_of_range], low, high)
        array[is_out_of_range] = np.copysign(bounded, array[is_out_of_range])
    return array


def retype_nodes(editor: Editor, select_dtype: Callable[[ir.Node], ir.DataType | None]) -> None:
    """Makes each node compute in the type chosen for it, where its schema allows, and casts at every boundary."""
    required_types: dict[tuple[ir.Node, int], ir.DataType | None] = {}
    results: list[tuple[ir.Graph, list[ir.DataType | None]]] = []
    retyped: dict[ir.Value, ir.DataType] = {}

    def visit(graph: ir.Graph, boundary_type: ir.DataType | None) -> None:
        results.append((graph, [boundary_type if boundary_type and is_float(v) else v.dtype for v in graph.outputs]))
        retyped.update((value, boundary_type) for value in graph.inputs if boundary_type and is_float(value))
        for node in graph:
            dtype = None if node.op_type == "Constant" else select_dtype(node)
            inputs, outputs = _find_retypable_indices(node, dtype, editor.model.opset_imports) if dtype else ((), ())
            for index, value in enumerate(node.inputs):
                if value is not None and is_float(value) and node.op_type not in ("Cast", "Shape", "Size"):
                    required_types[node, index] = dtype if index in inputs else value.dtype
            if dtype and outputs:
                retyped.update((node.outputs[index], dtype) for index in outputs)
                _set_output_type(node, dtype)
            for inner in get_subgraphs(node):
                visit(inner, dtype if inputs or outputs else None)

    visit(editor.model.graph, None)
    for value, dtype in retyped.items():
        value.type = ir.TensorType(dtype)
    for node in iterate_nodes(editor.model.graph):
        source = node.inputs[0] if node.op_type == "Cast" else None
        if source is not None and source.const_value is not None and is_float(source) and node.outputs[0] in retyped:
            required_types[node, 0] = retyped[node.outputs[0]]
    _convert_inputs(editor, required_types)
    for graph, dtypes in results:
        for value, result in dict(zip(graph.outputs, dtypes, strict=True)).items():
            if result is not None and value.dtype != result:
                editor.replace_output(value, editor.add("Cast", [value], before=graph, dtype=result, to=result.value))
    _remove_identity_casts(editor)


def _convert_inputs(editor: Editor, required_types: dict[tuple[ir.Node, int], ir.DataType | None]) -> None:
    converted: dict[tuple[ir.Value, ir.DataType, ir.Graph | None], ir.Value] = {}
    is_exclusive: dict[ir.Value, bool] = {}
    for (node, index), dtype in required_types.items():
        value = node.inputs[index]
        if value is None or dtype is None or value.dtype == dtype:
            continue
        key = (value, dtype, node.graph if value.const_value is None else None)
        if key in converted:
            pass
        elif value.const_value is None:
            converted[key] = editor.add("Cast", [value], before=node, dtype=dtype, to=dtype.value)
        else:
            source = constants.get_source_tensor(value) or value.const_value
            tensor = _cast_tensor(source, dtype)
            if value not in is_exclusive:
                required = {required_types.get(use) for use in value.uses()}
                is_exclusive[value] = not value.is_graph_output() and required <= {dtype}
            if is_exclusive[value]:
                constants.assign_tensor(value, tensor)
            name = f"{value.name}_{dtype.short_name()}"
            converted[key] = value if is_exclusive[value] else editor.add_constant(name, tensor)
            constants.set_source_tensor(converted[key], source if dtype in HALF_TYPES else None)
        node.replace_input_with(index, converted[key])


def _cast_tensor(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    if dtype in HALF_TYPES:
        return constants.derive_tensor(tensor, dtype, lambda array: clamp_to_dtype(array, dtype))
    return constants.derive_tensor(tensor, dtype)


def _remove_identity_casts(editor: Editor) -> None:
    for node in list(iterate_nodes(editor.model.graph)):
        source = node.inputs[0] if node.op_type == "Cast" and is_added(node) else None
        if source is not None and source.dtype == node.outputs[0].dtype and not node.outputs[0].is_graph_output():
            editor.replace_uses(node.outputs[0], source)


def _set_output_type(node: ir.Node, dtype: ir.DataType) -> None:
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value") or ir.Tensor(np.zeros(1, np.float32))
        node.attributes.add(ir.AttrTensor("value", _cast_tensor(fill, dtype)))
    elif not node.domain:
        schema = onnx.defs.get_schema(node.op_type)
        for name in TYPE_ATTRIBUTES:
            if name in schema.attributes and (name in node.attributes or node.op_type not in QUANTIZER_OPS):
                node.attributes.add(ir.AttrInt64(name, dtype.value))


def _find_retypable_indices(node: ir.Node, dtype: ir.DataType, opsets: dict[str, int]) -> tuple[list[int], list[int]]:
    """The positions of the inputs and outputs that take the node's type. Empty where the node cannot take it."""
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if node.op_type == "BitCast" or not all(map(is_tensor, values)):
        return [], []
    inputs = [index for index, value in enumerate(node.inputs) if is_float(value)]
    outputs = [index for index, value in enumerate(node.outputs) if is_float(value)]
    type_support = _get_type_support(node.op_type, node.domain, opsets.get(node.domain, 1), dtype)
    if type_support is None:
        return (inputs, outputs) if dtype == FLOAT else ([], [])
    input_support, output_support = type_support
    if dtype != FLOAT:
        inputs = [index for index in inputs if index not in COORDINATE_INPUTS.get(node.op_type, ())]
        if node.op_type == "Range" or (inputs and not input_support[min(inputs[0], len(input_support) - 1)]):
            return [], []
    inputs = [index for index in inputs if input_support[min(index, len(input_support) - 1)]]
    return inputs, [index for index in outputs if output_support[min(index, len(output_support) - 1)]]


@functools.cache
def _get_type_support(op: str, domain: str, opset: int, dtype: ir.DataType) -> tuple[list[bool], list[bool]] | None:
    """For each formal input and output of an operator: whether it can have this type."""
    # The machine-learning operators keep their weights in attributes, whose type has to match.
    if domain == "ai.onnx.ml" or not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    name = f"tensor({dtype.name.lower()})"
    output_support = [name in formal.types for formal in schema.outputs]
    if op == "LayerNormalization":
        # Its statistics have the stash type, whatever the data has.
        output_support[1:] = [False, False]
    return [name in formal.types for formal in schema.inputs], output_support

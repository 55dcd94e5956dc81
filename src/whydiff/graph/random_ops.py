"""Replacing random operators by seeded tables, so that the reference and the target see the same noise."""

import zlib

import numpy as np
import onnx_ir as ir

from whydiff.graph.editing import Editor
from whydiff.graph.ops import RANDOM_OPS, get_name, iterate_nodes
from whydiff.graph.opsets import convert_opset

# Values in a table, which repeats in larger tensors. A prime, so that its period matches no row length.
TABLE_SIZE = 65521
# The first opset with Range, and with Slice bounds as inputs.
MIN_OPSET = 11
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training_mode := node.inputs[2]) is not None:
        return training_mode.const_value is None or bool(training_mode.const_value.numpy().any())
    return node.op_type in RANDOM_OPS and not node.domain


def freeze_random_ops(model: ir.Model, seed: int = 0) -> ir.Model:
    """A deterministic model whose noise has each operator's distribution, and depends only on `seed` and its name."""
    if not any(map(is_random, iterate_nodes(model.graph))):
        return model
    editor = Editor(model if model.opset_imports[""] >= MIN_OPSET else convert_opset(model, MIN_OPSET))
    for node in filter(is_random, list(editor.nodes.values())):
        generator = np.random.default_rng([seed, zlib.crc32(get_name(node).encode(errors="replace"))])
        for old, new in zip(node.outputs, _replace_node(editor, node, generator), strict=False):
            name = old.name
            if name and not old.is_graph_output():
                old.name, new.name = editor.names.create_name(f"{name}_random"), name
            editor.replace_uses(old, new)
        editor.remove_node(node)
    return editor.finish()


def _replace_node(editor: Editor, node: ir.Node, generator: np.random.Generator) -> list[ir.Value]:
    attributes, data = node.attributes, node.inputs[0] if node.inputs else None
    dtype = node.outputs[0].dtype or ir.DataType(attributes.get_int("dtype", 0) or (data and data.dtype) or FLOAT)

    def add(op: str, *inputs: ir.Value | None, dtype: ir.DataType | None = None, **attributes: object) -> ir.Value:
        return editor.add(op, inputs, before=node, dtype=dtype, **attributes)

    def cast(value: ir.Value | None, dtype: ir.DataType) -> ir.Value:
        return add("Cast", value, dtype=dtype, to=dtype.value)

    def create_integers(*values: int) -> ir.Value:
        return editor.add_number(values, INT64)

    def fill_from_table(table: np.ndarray, shape: ir.Value) -> ir.Value:
        # Reshape reads a 0 in `shape` as "keep this axis", so the element count comes from a tensor of that shape.
        size = add("Size", add("ConstantOfShape", shape, dtype=FLOAT), dtype=INT64)
        positions = add("Range", editor.add_number(0, INT64), size, editor.add_number(1, INT64))
        indices = add("Reshape", add("Mod", positions, editor.add_number(TABLE_SIZE, INT64)), shape)
        return add("Gather", editor.add_constant(f"{node.name}_noise", ir.tensor(table.astype(np.float32))), indices)

    shape = create_integers(*attributes["shape"].as_ints()) if data is None else add("Shape", data, dtype=INT64)
    if node.op_type.startswith("RandomNormal"):
        table = generator.normal(attributes.get_float("mean", 0.0), attributes.get_float("scale", 1.0), TABLE_SIZE)
        return [cast(fill_from_table(table, shape), dtype)]
    table = generator.uniform(attributes.get_float("low", 0.0), attributes.get_float("high", 1.0), TABLE_SIZE)
    if node.op_type == "Multinomial":
        rows = add("Slice", shape, create_integers(0), create_integers(1))
        counts = create_integers(attributes.get_int("sample_size", 1), 1)
        uniform = fill_from_table(table, add("Concat", rows, counts, axis=0))
        cumulative = add("CumSum", add("Softmax", cast(data, FLOAT), axis=1), editor.add_number(1, INT64))
        bounds = add("Slice", cumulative, *map(create_integers, (0, -1, 1)))
        is_past = add("Less", add("Reshape", bounds, create_integers(0, 1, -1)), uniform, dtype=ir.DataType.BOOL)
        return [cast(editor.add_reduction("ReduceSum", cast(is_past, FLOAT), [2], node, keepdims=0), dtype)]
    uniform = fill_from_table(table, shape)
    if node.op_type == "Bernoulli":
        return [cast(add("Less", uniform, cast(data, FLOAT), dtype=ir.DataType.BOOL), dtype)]
    if node.op_type == "Dropout":
        ratio = editor.add_number(0.5, FLOAT) if node.inputs[1] is None else cast(node.inputs[1], FLOAT)
        ratio = add("Mul", ratio, cast(node.inputs[2], FLOAT))
        is_kept = add("Not", add("Less", uniform, ratio, dtype=ir.DataType.BOOL))
        factors = add("Div", cast(is_kept, FLOAT), add("Sub", editor.add_number(1, FLOAT), ratio))
        return [add("Mul", data, cast(factors, dtype)), is_kept]
    return [cast(uniform, dtype)]

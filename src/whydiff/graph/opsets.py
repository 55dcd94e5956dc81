"""Raising a model's opset without changing what it computes."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from whydiff.errors import MAX_QUOTE_LENGTH, ModelError
from whydiff.graph import constants
from whydiff.graph.editing import Editor, NameGenerator
from whydiff.graph.ops import iterate_nodes, iterate_values
from whydiff.graph.typing import infer_types, strip_weights


def convert_opset(model: ir.Model, opset: int) -> ir.Model:
    """The same model at a newer opset."""
    old_opset = model.opset_imports[""]
    if old_opset < 9 and any(node.op_type == "Scan" for node in iterate_nodes(model.graph)):
        # The converter would drop the batch axis from the model's inputs and outputs.
        raise ModelError(f"A Scan of opset 8 cannot be converted to opset {opset}. Export the model at that opset.")
    if old_opset < 13 <= opset and _find_standard_nodes(model, "Hardmax"):
        model = _flatten_hardmax(model)
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(strip_weights(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"Cannot convert the model to opset {opset}: {str(error)[-MAX_QUOTE_LENGTH:]}. Export it at that opset."
        ) from error
    converted.graph.meta.update(model.graph.meta)
    converted.metadata_props.update(model.metadata_props)
    converted.graph.metadata_props.update(model.graph.metadata_props)
    if old_opset < 10 <= opset:
        # The converter replaces each Upsample with a Resize that has neither its name nor that of its output.
        resizes = _find_standard_nodes(converted, "Resize")
        for upsample, resize in zip(_find_standard_nodes(model, "Upsample"), resizes, strict=True):
            resize.name, resize.outputs[0].name = upsample.name, upsample.outputs[0].name
    before = {value.name: value for value in iterate_values(model.graph)}
    names = NameGenerator(node.name for node in iterate_nodes(converted.graph))
    for value in iterate_values(converted.graph):
        node, old = value.producer(), before.get(value.name)
        if old is not None:
            value.meta.update(old.meta)
            value.metadata_props.update(old.metadata_props)
            value.type, value.shape = old.type, old.shape
        if old is not None and old.const_value is not None:
            constants.assign_tensor(value, old.const_value)
        elif node is not None and (tensor := ir.convenience.get_const_tensor(value)) is not None:
            constants.assign_tensor(value, tensor)
        if node is not None and old is not None and (old_node := old.producer()) is not None:
            node.meta.update(old_node.meta)
            node.metadata_props.update(old_node.metadata_props)
        if node is not None and not node.name:
            node.name = names.create_name(node.op_type)
    if old_opset < 11 <= opset and _find_standard_nodes(converted, "Resize"):
        converted = _preserve_resize_sampling(converted, may_shrink=old_opset == 10)
    infer_types(converted)
    return converted


def _find_standard_nodes(model: ir.Model, op: str) -> list[ir.Node]:
    return [node for node in iterate_nodes(model.graph) if node.op_type == op and not node.domain]


def _flatten_hardmax(model: ir.Model) -> ir.Model:
    """Before opset 13, Hardmax spans all axes from `axis` on. The converter of onnx 1.23 leaves it with one."""
    editor = Editor(model)
    for node in _find_standard_nodes(editor.model, "Hardmax"):
        data, axis = node.inputs[0], node.attributes.get_int("axis", 1)
        if axis == -1:
            continue
        rows = editor.add("Flatten", [data], before=node, axis=axis)
        shape = editor.add("Shape", [data], before=node, dtype=ir.DataType.INT64)
        node.replace_input_with(0, rows)
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
        assert node.graph is not None
        restored = editor.add("Reshape", [node.outputs[0], shape], before=node.graph)
        node.append(node.graph[-1])
        editor.replace_uses(node.outputs[0], restored)
        node.outputs[0].shape = None
    return editor.model


def _preserve_resize_sampling(model: ir.Model, may_shrink: bool) -> ir.Model:
    """Before opset 11, coordinates are asymmetric, and `nearest` rounds down on an axis that grows and up on one that
    shrinks. The converter of onnx 1.23 keeps none of this, and that of 1.24 always rounds down.
    """
    editor = Editor(model)
    for node in _find_standard_nodes(editor.model, "Resize"):
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        if node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        data, region, scales = node.inputs
        assert scales is not None
        known = None if scales.const_value is None else constants.read_tensor(scales.const_value)
        shrinks = may_shrink and (known is None or bool((known < 1).any()))
        grows = known is None or bool((known > 1).any())
        node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks and not grows else "floor"))
        if shrinks and grows:
            one = editor.add_number(1, ir.DataType.FLOAT)
            smaller = editor.add(
                "Resize",
                [data, region, editor.add("Min", [scales, one], before=node)],
                before=node,
                coordinate_transformation_mode="asymmetric",
                nearest_mode="ceil",
            )
            node.replace_input_with(0, smaller)
            node.replace_input_with(2, editor.add("Max", [scales, one], before=node))
    return editor.model

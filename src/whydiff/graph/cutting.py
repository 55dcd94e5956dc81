"""Variants of a model with other inputs or outputs."""

from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_operands
from whydiff.tensors.spec import Array


def expose_tensors(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """The model with these inner tensors as further outputs."""
    editor = Editor(model)
    values = [editor.values[name] for name in names]
    editor.model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    return editor.model


def extract_subgraph(model: ir.Model, inputs: Mapping[str, Array], outputs: Collection[str] | None = None) -> ir.Model:
    """The part of the model that makes `outputs`, where `inputs` are inputs instead of being computed."""
    editor = Editor(model)
    graph = editor.model.graph
    if outputs is not None:
        graph.outputs.clear()
        graph.outputs.extend(editor.values[name] for name in outputs)
    for name, array in inputs.items():
        old = editor.values[name]
        if not old.is_graph_input():
            new = ir.val(editor.names.create_name(f"{name}_given") if old.is_graph_output() else name, type=old.type)
            if not old.is_graph_output():
                old.name = editor.names.create_name(f"{name}_unused")
            graph.inputs.append(new)
            editor.replace_uses(old, new)
            old = new
        if outputs is not None or old.shape is None:
            old.shape = ir.Shape(array.shape if outputs is not None else [None] * array.ndim)
    editor.finish(prune=True)
    if outputs is not None:
        for value in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(value)
    return editor.model


def find_ancestors(values: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that these values depend on, not looking past `stop` or at constants."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if (node := value.producer()) is not None and node not in found and value.const_value is None:
            found.add(node)
            pending.extend(operand for operand in get_operands(node) if operand not in stop)
    return found

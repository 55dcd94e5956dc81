"""The checks that a damaged model fails. ONNX's own checker is stricter, and refuses models that runtimes accept."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.external import iterate_tensors
from whydiff.graph.ops import get_subgraphs


def check_nodes(model: ir.Model) -> None:
    """Raises ValueError for a node that is not connected, or does not fit its operator."""

    def check_graph(graph: ir.Graph, outer: ChainMap[ir.Value, None]) -> None:
        known = outer.new_child(dict.fromkeys([*graph.inputs, *graph.initializers.values()]))
        for node in graph:
            for value in node.inputs:
                if value is not None and value not in known:
                    raise ValueError(f"{node.name} reads {value.name}, which nothing makes")
            if not node.outputs:
                raise ValueError(f"{node.name} has no output")
            if schema := _get_signature(node.op_type, node.domain, model.opset_imports.get(node.domain, 0)):
                _check_signature(node, *schema)
            for inner in get_subgraphs(node):
                check_graph(inner, known)
            known.update(dict.fromkeys(node.outputs))
        for value in graph.outputs:
            if value not in known or not value.name:
                raise ValueError(f"nothing makes the output {value.name}")

    check_graph(model.graph, ChainMap())


def check_interface(model: ir.Model) -> None:
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype == ir.DataType.UNDEFINED:
            raise ValueError(f"{value.name} has no element type")


@functools.cache
def _get_signature(op: str, domain: str, opset: int) -> tuple[range, dict[str, tuple[int, bool]]] | None:
    """How many inputs an operator takes, and for each attribute its type and whether it is required."""
    if not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    formals: Mapping[str, Any] = schema.attributes
    attributes = {name: (int(formal.type), formal.required) for name, formal in formals.items()}
    return range(schema.min_input, schema.max_input + 1), attributes


def _check_signature(node: ir.Node, counts: range, attributes: dict[str, tuple[int, bool]]) -> None:
    if len(node.inputs) not in counts:
        raise ValueError(f"{node.name} has {len(node.inputs)} inputs, which {node.op_type} does not take")
    for name, (kind, required) in attributes.items():
        if node.attributes[name].type != kind if name in node.attributes else required:
            raise ValueError(f"the attribute {name} of {node.name} is missing or has the wrong type")


def check_tensors(model: ir.Model) -> None:
    """Raises ValueError for a tensor whose data does not fill its shape."""
    for tensor, _ in iterate_tensors(model):
        try:
            if min(tensor.shape.numpy(), default=0) < 0:
                raise ValueError
            if not isinstance(tensor, ir.ExternalTensor):
                constants.read_tensor(tensor)
        except (ValueError, TypeError, AssertionError):
            raise ValueError(f"the data of the tensor {tensor.name} does not fit its type and shape") from None

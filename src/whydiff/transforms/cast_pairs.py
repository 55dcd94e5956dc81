"""Removing casts from fp32 to a 16-bit type and back, which only lose range and digits."""

from collections.abc import Sequence

import onnx_ir as ir

from whydiff.graph.ops import HALF_TYPES, get_name, iterate_nodes
from whydiff.records import Measurements
from whydiff.transforms.repair import Repair, RepairContext, get_nodes


class RemovedCastPairs(Measurements):
    repeat_noun = "Cast pairs"

    def format_detail(self) -> str:
        return "removed, since the nodes before and after compute in fp32"


def list_upcasts(node: ir.Node) -> list[ir.Node]:
    """For a Cast from fp32 to a 16-bit type: its consumers that cast back to fp32."""
    source = node.inputs[0] if node.op_type == "Cast" else None
    if source is None or source.dtype != ir.DataType.FLOAT or node.outputs[0].dtype not in HALF_TYPES:
        return []
    return [n for n in node.successors() if n.op_type == "Cast" and n.outputs[0].dtype == ir.DataType.FLOAT]


def is_redundant_downcast(node: ir.Node) -> bool:
    return 0 < len(list_upcasts(node)) == len(node.successors()) and not node.outputs[0].is_graph_output()


def remove_cast_pairs(context: RepairContext, repairs: Sequence[Repair]) -> None:
    """For headroom, one faulty pair removes all its repeats too."""
    editor, names, removed = context.editor, get_nodes(repairs), []
    for node in list(iterate_nodes(editor.model.graph)) if names else ():
        if (context.adds_headroom or node.name in names) and is_redundant_downcast(node):
            assert node.inputs[0] is not None
            for upcast in list_upcasts(node):
                editor.replace_uses(upcast.outputs[0], node.inputs[0])
                editor.remove_node(upcast)
            editor.remove_node(node)
            removed.append(get_name(node))
    context.add_edit("rewrite", removed, RemovedCastPairs())

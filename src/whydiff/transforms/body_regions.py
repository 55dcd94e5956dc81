"""Computing some nodes in the body of a Loop or a Scan in fp32, while the loop keeps its types."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from whydiff.graph.editing import is_added
from whydiff.graph.ops import is_arithmetic
from whydiff.transforms.fp32_regions import WidenedNodes, make_exact
from whydiff.transforms.repair import Repair, RepairContext


def widen_body_nodes(names: Collection[str], context: RepairContext, repairs: Sequence[Repair]) -> None:
    nodes = {name: node for name, node in context.editor.nodes.items() if name in names}
    make_exact(context.editor, nodes)
    listed = [name for name, node in nodes.items() if is_arithmetic(node) and not is_added(node)]
    for repair in repairs[:1]:
        context.add_edit("island", listed, WidenedNodes(reason=repair.reason))

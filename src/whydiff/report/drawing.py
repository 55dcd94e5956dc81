"""A finding's neighbourhood, laid out in layers from top to bottom. Coordinates are pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from whydiff.report.results import Neighbour

# Nodes drawn. Chosen to keep the diagram within a few screens.
MAX_NODES = 40
# Pixels, chosen for two lines of text per box. Edges attach at least _EDGE_INSET from a corner.
BOX_WIDTH, BOX_HEIGHT, _LAYER_HEIGHT, _GAP, _MARGIN, _EDGE_INSET = 176, 38, 60, 14, 2, 24


@dataclass(frozen=True)
class Box:
    node: Neighbour
    x: float
    y: float
    width: int = BOX_WIDTH
    height: int = BOX_HEIGHT


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    # SVG path data.
    edges: list[str]
    omitted_count: int


@dataclass(eq=False)
class _Slot:
    """A position in a layer: a node's box, or a dummy vertex that routes an edge between the boxes."""

    node: Neighbour | None
    layer: int
    sources: list[_Slot] = field(default_factory=list)
    centre: float = 0

    @property
    def half_width(self) -> float:
        return BOX_WIDTH / 2 if self.node else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.layer * _LAYER_HEIGHT


def draw_neighbourhood(neighbourhood: Sequence[Neighbour]) -> Drawing:
    culprit = next((index for index, node in enumerate(neighbourhood) if node.culprit), 0)
    start = max(0, min(culprit - MAX_NODES // 2, len(neighbourhood) - MAX_NODES))
    nodes = neighbourhood[start : start + MAX_NODES]
    slots = _assign_layers(nodes)
    slots += _add_dummy_slots(slots)
    layers = 1 + max(slot.layer for slot in slots)
    for layer in range(layers):
        _position_layer([slot for slot in slots if slot.layer == layer])
    return Drawing(
        max(slot.centre + slot.half_width for slot in slots) + _MARGIN,
        (layers - 1) * _LAYER_HEIGHT + BOX_HEIGHT + 2 * _MARGIN,
        [Box(slot.node, slot.centre - slot.half_width, slot.top) for slot in slots if slot.node],
        [_format_edge(source, slot) for slot in slots for source in slot.sources],
        len(neighbourhood) - len(nodes),
    )


def _assign_layers(nodes: Sequence[Neighbour]) -> list[_Slot]:
    """Each node one layer below its lowest source; a node without sources just above its first consumer."""
    slots: list[_Slot] = []
    by_name: dict[str, _Slot] = {}
    for node in nodes:
        sources = [by_name[name] for name in dict.fromkeys(node.inputs) if name in by_name]
        by_name[node.name] = _Slot(node, max((source.layer + 1 for source in sources), default=0), sources)
        slots.append(by_name[node.name])
    for slot in slots:
        if not slot.sources:
            consumers = (consumer for consumer in slots if slot in consumer.sources)
            slot.layer = min((consumer.layer - 1 for consumer in consumers), default=0)
    return slots


def _add_dummy_slots(slots: list[_Slot]) -> list[_Slot]:
    """Reroutes every edge that skips layers. Edges from one node share their dummy vertices."""
    virtual_nodes: dict[tuple[_Slot, int], _Slot] = {}
    for slot in slots:
        for index, source in enumerate(list(slot.sources)):
            for layer in range(source.layer + 1, slot.layer):
                slot.sources[index] = virtual_nodes.setdefault(
                    (source, layer), _Slot(None, layer, [slot.sources[index]])
                )
    return list(virtual_nodes.values())


def _position_layer(layer: list[_Slot]) -> None:
    """Puts each slot below its leftmost source, or as near to that as the slots on its left allow."""
    for slot in layer:
        slot.centre = min((source.centre for source in slot.sources), default=0)
    edge: float = _MARGIN
    for slot in sorted(layer, key=lambda slot: (slot.centre if slot.sources else BOX_WIDTH, slot.node is None)):
        slot.centre = max(slot.centre, edge + slot.half_width)
        edge = slot.centre + slot.half_width + _GAP


def _format_edge(source: _Slot, target: _Slot) -> str:
    """A curve down to the next layer, which ends in an arrowhead on a box and runs on through a dummy vertex."""
    start, end = source.top + BOX_HEIGHT, target.top
    max_end_offset = max(target.half_width - _EDGE_INSET, 0)
    x = target.centre + max(-max_end_offset, min((source.centre - target.centre) / 2, max_end_offset))
    max_start_offset = max(source.half_width - _EDGE_INSET, 0)
    start_x = source.centre + max(-max_start_offset, min(x - source.centre, max_start_offset))
    arrowhead_path = "v5m-3.5 -5l3.5 5l3.5 -5" if target.node else f"v{BOX_HEIGHT + 6}"
    return f"M{start_x:g} {start}C{start_x:g} {start + 9} {x:g} {end - 15} {x:g} {end - 6}{arrowhead_path}"

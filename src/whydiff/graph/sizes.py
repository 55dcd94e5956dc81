"""Telling the tensors that describe shapes from those that carry data."""

import onnx_ir as ir

from whydiff.graph.ops import QUANTIZER_OPS, SHAPE_OPS, get_operands, get_subgraphs, is_float, iterate_nodes

# Inputs that describe coordinates. The schema may allow 16 bits there, but runtimes or the results do not.
COORDINATE_INPUTS = {
    "Resize": (1, 2),
    "Upsample": (1,),
    "Range": (0, 1, 2),
    "OneHot": (0, 1),
    "NonMaxSuppression": (3, 4),
}


def find_shape_values(graph: ir.Graph) -> set[ir.Value]:
    """The integer and boolean tensors that are computed from shapes and constants alone."""
    found: set[ir.Value] = set()
    for node in graph:
        fixed = all(value in found or value.const_value is not None for value in get_operands(node))
        if fixed or node.op_type in SHAPE_OPS:
            found.update(value for value in node.outputs if value.const_value is None and not is_float(value))
    return found


def find_shape_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Float arithmetic on shapes and constants that only ends in sizes, indices or coordinates."""
    nodes = list(iterate_nodes(graph))
    data = {value for inner in (graph, *(g for node in nodes for g in get_subgraphs(node))) for value in inner.inputs}
    for node in nodes:
        if node.op_type not in SHAPE_OPS and any(value in data for value in get_operands(node)):
            data.update(node.outputs)
    shape_nodes: set[ir.Node] = set()

    def is_coordinate(consumer: ir.Node, index: int) -> bool:
        if consumer in shape_nodes or index in COORDINATE_INPUTS.get(consumer.op_type, ()):
            return True
        return not (any(map(is_float, consumer.outputs)) or consumer.op_type in QUANTIZER_OPS or consumer in data_nodes)

    data_nodes = {node for node in nodes if any(value in data for value in node.outputs)}
    for node in reversed(nodes):
        floats = [value for value in node.outputs if is_float(value)]
        uses = [use for value in floats for use in value.uses()]
        if (node not in data_nodes and (not floats or any(is_coordinate(*use) for use in uses))) or (
            uses and all(index in COORDINATE_INPUTS.get(consumer.op_type, ()) for consumer, index in uses)
        ):
            shape_nodes.add(node)
    return shape_nodes - {node for node in shape_nodes if node.op_type in SHAPE_OPS}

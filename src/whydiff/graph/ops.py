"""Families of operators, and walks over a graph's nodes."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

# Sums of products: they mix many values, so a wrong one cannot be absorbed beyond them.
PRODUCT_OPS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Attention"})
# Every output element is a copy of an input element.
LAYOUT_OPS = frozenset(
    {"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Concat"}
    | {"DepthToSpace", "SpaceToDepth", "Dropout"}
)
INDEXING_OPS = frozenset(
    {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Where", "Pad", "Trilu", "Compress"}
)
DATA_MOVEMENT_OPS = LAYOUT_OPS | INDEXING_OPS
# A small change in the input can change the output by a whole step. So can a Cast to an integer type.
DISCONTINUOUS_OPS = frozenset(
    {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Hardmax", "Round", "Floor", "Ceil", "Sign"}
    | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Unique"}
)
RANDOM_OPS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
SHAPE_OPS = frozenset({"Shape", "Size"})
CAST_OPS = frozenset({"Cast", "CastLike"})
QUANTIZER_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
# The attributes through which an operator chooses the type of its output.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOAT_TYPES = (ir.DataType.FLOAT, *HALF_TYPES)


def get_name(item: ir.Node | ir.Value) -> str:
    """Loading gives every node and every used value a name."""
    return item.name or ""


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def iterate_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """These nodes, each followed by those inside it."""
    for node in nodes:
        yield node
        for graph in get_subgraphs(node):
            yield from iterate_nodes(graph)


def list_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(inner for node in iterate_nodes(graph) for inner in get_subgraphs(node))]


def iterate_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for inner in list_graphs(graph):
        yield from inner.inputs
        yield from inner.initializers.values()
        yield from (value for node in inner for value in node.outputs)


def find_captured_values(node: ir.Node) -> list[ir.Value]:
    """The outer values that a node's subgraphs read."""
    inside = {graph for subgraph in get_subgraphs(node) for graph in list_graphs(subgraph)}
    used = (value for graph in get_subgraphs(node) for inner in iterate_nodes(graph) for value in inner.inputs)
    return list(dict.fromkeys(value for value in used if value is not None and value.graph not in inside))


def get_operands(node: ir.Node) -> list[ir.Value]:
    return [*(value for value in node.inputs if value is not None), *find_captured_values(node)]


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in FLOAT_TYPES and is_tensor(value)


def is_arithmetic(node: ir.Node) -> bool:
    """Whether the node does arithmetic, rather than make, move or convert values."""
    return node.op_type not in DATA_MOVEMENT_OPS | CAST_OPS | QUANTIZER_OPS | {"Constant", "ConstantOfShape", "If"}

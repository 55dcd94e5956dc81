"""The nodes that belong in an fp32 region although the samples happen to round exactly in them."""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.constants import skip_casts
from whydiff.graph.cutting import find_ancestors
from whydiff.graph.ops import CAST_OPS, DATA_MOVEMENT_OPS, HALF_TYPES, PRODUCT_OPS, get_name, is_arithmetic, is_float
from whydiff.metrics.formats import HALF_FORMATS, OVERFLOW_HEADROOM

# The largest integer up to which fp32 represents every integer. A larger value is a mask, and no index.
MAX_INDEX = 2**24
# Times the sample's length, where the build declares no shape range. From a 2 s clip to a 30 s one.
MAX_LENGTH_FACTOR = 16.0
# Arithmetic nodes. A smaller expression, such as a sum of a sum, also occurs where nothing cancels.
MIN_EXPRESSION_SIZE = 3


def find_input_casts(nodes: Iterable[ir.Node]) -> set[str]:
    """The casts and data movement through which fp32 or integer values reach `nodes` rounded to 16 bits."""
    paths: dict[ir.Node, set[str]] = {}

    def find_paths(consumer: ir.Node) -> set[str]:
        if consumer not in paths:
            paths[consumer] = set()
            for value in consumer.inputs:
                if value and value.dtype in HALF_TYPES and (node := value.producer()) and node.graph is consumer.graph:
                    is_source = node.op_type in CAST_OPS and node.inputs[0] and node.inputs[0].dtype not in HALF_TYPES
                    if is_source or (node.op_type in DATA_MOVEMENT_OPS | CAST_OPS and find_paths(node)):
                        paths[consumer] |= {get_name(node), *paths.get(node, ())}
        return paths[consumer]

    return {name for node in nodes if node.op_type not in PRODUCT_OPS for name in find_paths(node)}


def find_repeated_expressions(plan: ExecutionPlan, nodes: Iterable[ir.Node]) -> set[str]:
    """Other instances of the expression that `nodes` form, such as E[x^2] - E[x]^2. Products are too costly to add."""
    expression = {node for node in nodes if node.op_type not in CAST_OPS}
    if sum(map(is_arithmetic, expression)) < MIN_EXPRESSION_SIZE or any(n.op_type in PRODUCT_OPS for n in expression):
        return set()

    def match_node(node: ir.Node, other: ir.Node | None, matches: dict[ir.Value, ir.Value]) -> bool:
        if other is None or (node.op_type, len(node.inputs)) != (other.op_type, len(other.inputs)):
            return False
        for operands in zip(node.inputs, other.inputs, strict=True):
            value, candidate = (operand and skip_casts(operand) for operand in operands)
            if not value or not candidate or value.const_value is not None:
                if bool(value) != bool(candidate) or (candidate and candidate.const_value is None):
                    return False
            elif value in matches:
                if matches[value] is not candidate:
                    return False
            else:
                matches[value] = candidate
                producer = value.producer()
                if producer in expression and not (producer and match_node(producer, candidate.producer(), matches)):
                    return False
        return True

    root, names = max(expression, key=lambda node: plan.steps[get_name(node)].position), set()
    for step in plan.steps.values():
        matches: dict[ir.Value, ir.Value] = {}
        if step.half_type and match_node(root, step.node, matches):
            producers = [other.producer() for value, other in matches.items() if value.producer() in expression]
            names |= {step.name, *(get_name(node) for node in producers if node)}
    return names


def find_index_arithmetic(plan: ExecutionPlan) -> set[str]:
    """The 16-bit nodes that compute a decision, such as a length after a stride, from integers and scalars alone."""
    nodes: set[ir.Node | None] = set()
    for step in plan.steps.values():
        floats = [value for value in step.inputs if value and is_float(value)]
        varying = [value for value in floats if value.const_value is None]
        is_lookup = step.op.startswith("Gather") and floats and not varying
        if (
            step.op not in PRODUCT_OPS
            and not is_lookup
            and all(v.producer() in nodes or _is_scalar_input(v) for v in varying)
        ):
            nodes.add(step.node)
    decisions = [step for step in plan.steps.values() if step.is_discontinuous and step.node in nodes]
    ancestors = find_ancestors(value for step in decisions for value in step.outputs) & nodes
    return {step.name for step in plan.steps.values() if step.node in ancestors and step.half_type}


def find_inexact_index_arithmetic(plan: ExecutionPlan, max_abs: Mapping[str, float]) -> set[str]:
    """All index arithmetic, if one of its values comes close to the integers that its type cannot represent."""
    names = find_index_arithmetic(plan)
    is_static = all(value.shape is not None and value.shape.is_static() for value in plan.model.graph.inputs)
    headroom = OVERFLOW_HEADROOM if is_static else MAX_LENGTH_FACTOR
    for value in (value for name in names for value in plan.steps[name].outputs if value.dtype):
        if value.dtype in HALF_FORMATS:
            max_exact_integer = 2 / HALF_FORMATS[value.dtype].epsilon
            if max_exact_integer / headroom < max_abs.get(get_name(value), 0.0) <= MAX_INDEX:
                return names
    return set()


def _is_scalar_input(value: ir.Value) -> bool:
    """A graph input with at most one value per batch item."""
    return value.is_graph_input() and value.shape is not None and all(size == 1 for size in value.shape[1:])

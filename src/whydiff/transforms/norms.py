"""Decomposed fp16 norms, made safe for any input by scaling each large row down first.

x / rms(x) does not depend on the scale of x, apart from its epsilon. Rows that are small enough are left exactly as
they are, so no epsilon and no small row is pushed towards underflow. In the others the epsilon is negligible.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_name
from whydiff.metrics.formats import FP16_MIN_SUBNORMAL

_FP16 = ir.DataType.FLOAT16
# No tensor inside a norm may pass this. It takes the first of these ceilings that ensures it.
MAX_INNER_MAGNITUDE = 2.0**14
CEILINGS = [2.0**exponent for exponent in range(7, -1, -1)]
# For each operator that squares or sums: the power of x that its output goes with.
REDUCTION_POWERS = {"ReduceMean": 2, "ReduceSum": 2, "ReduceSumSquare": 2, "ReduceL2": 1}
# Of the smallest mean square in a scaled row. A smaller epsilon is below one fp16 rounding.
MAX_EPSILON_FRACTION = 5e-4


@dataclass(frozen=True)
class Norm:
    # From the square to the division, in order.
    nodes: tuple[ir.Node, ...]
    axes: list[int] | None
    # Rows are scaled until no value is larger than this.
    ceiling: float

    @property
    def input(self) -> ir.Value:
        assert self.nodes[0].inputs[0] is not None
        return self.nodes[0].inputs[0]

    @property
    def inner(self) -> list[ir.Value]:
        return [node.outputs[0] for node in self.nodes[:-1]]

    def list_input_uses(self) -> list[tuple[ir.Node, int]]:
        """Where the norm takes its input: in the square, and in the numerator."""
        x = constants.skip_casts(self.input)
        ends = (self.nodes[0], self.nodes[-1])
        return [(n, i) for n in ends for i, value in enumerate(n.inputs) if value and constants.skip_casts(value) is x]


def find_norms(graph: ir.Graph, sizes: Mapping[str, int]) -> list[Norm]:
    """`sizes` has the bytes of each tensor in the reference run."""
    starts = (node for node in graph if is_square(node) or node.op_type in ("ReduceSumSquare", "ReduceL2"))
    starts = (node for node in starts if node.outputs[0].dtype == _FP16)
    matches = ((_match_norm(node, sizes, ceiling) for ceiling in CEILINGS) for node in starts)
    return [norm for each in matches if (norm := next(filter(None, each), None))]


def rescale_norm(editor: Editor, norm: Norm, exponent: int) -> None:
    """The norm's input is stored as its true value over 2**exponent."""
    first, x, uses = norm.nodes[0], norm.input, norm.list_input_uses()
    row_max = editor.add_reduction("ReduceMax", editor.add("Abs", [x], before=first), norm.axes, first)
    scale_ratio = editor.add("Mul", [row_max, editor.add_number(1 / norm.ceiling, _FP16)], before=first)
    divisor = editor.add("Max", [scale_ratio, editor.add_number(2.0**-exponent, _FP16)], before=first)
    scaled = editor.add("Div", [x, divisor], before=first)
    for node, index in uses:
        node.replace_input_with(index, scaled)
    for node in norm.nodes:
        for index, value in enumerate(node.inputs):
            if (
                node.op_type in ("Add", "Max", "Clip")
                and value
                and value.dtype == _FP16
                and constants.get_scalar(value) == 0
            ):
                constants.record_change(editor.model, get_name(value), 0.0, FP16_MIN_SUBNORMAL)
                node.replace_input_with(index, editor.add_number(FP16_MIN_SUBNORMAL, _FP16))


def is_square(node: ir.Node) -> bool:
    if node.op_type == "Pow":
        return constants.get_scalar(node.inputs[1]) == 2
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def _get_sole_consumer(node: ir.Node) -> ir.Node | None:
    consumers = node.outputs[0].consumers()
    has_single_consumer = (
        len(consumers) == 1 and consumers[0].graph is node.graph and not node.outputs[0].is_graph_output()
    )
    return consumers[0] if has_single_consumer else None


def _match_norm(first: ir.Node, sizes: Mapping[str, int], ceiling: float) -> Norm | None:
    total = first if first.op_type in REDUCTION_POWERS else _get_sole_consumer(first)
    x = first.inputs[0]
    if total is None or x is None or (total is not first and total.op_type not in ("ReduceMean", "ReduceSum")):
        return None
    if (axes := constants.get_reduced_axes(total)) is None:
        return None
    terms = max(1.0, sizes.get(get_name(total.inputs[0] or x), 0) / (sizes.get(get_name(total.outputs[0])) or 1))
    is_mean = total.op_type == "ReduceMean"
    if not is_mean and (_has_dynamic_length(x, axes) or terms * ceiling**2 > MAX_INNER_MAGNITUDE):
        return None
    # The power of x that the current tensor goes with, and its bounds in a row that has been scaled.
    power: float = REDUCTION_POWERS[total.op_type]
    minimum, maximum = (
        (ceiling**2 / terms, ceiling**2) if is_mean else (ceiling**power, (terms * ceiling**2) ** (power / 2))
    )
    nodes = list(dict.fromkeys([first, total]))
    while (node := _get_sole_consumer(nodes[-1])) is not None and node.outputs[0].dtype == _FP16:
        current = nodes[-1].outputs[0]
        others = [value for value in node.inputs if value is not None and value is not current]
        nodes.append(node)
        if others and others[0].dtype == _FP16 and constants.skip_casts(others[0]) is constants.skip_casts(x):
            divides = node.op_type == "Div" and node.inputs[1] is current and power == 1
            fits = divides or (node.op_type == "Mul" and power == -1)
            return Norm(tuple(nodes), axes or None, ceiling) if fits else None
        if (effect := _get_power_and_factor(node, current, others, minimum if power > 0 else 0.0)) is None:
            return None
        power *= effect[0]
        minimum, maximum = sorted(bound ** effect[0] * effect[1] for bound in (minimum, maximum))
        if maximum > MAX_INNER_MAGNITUDE:
            return None
    return None


def _has_dynamic_length(x: ir.Value, axes: list[int]) -> bool:
    """Whether a sum over these axes may have more terms on another input."""
    if x.shape is None:
        return x.graph is None or not all(value.shape and value.shape.is_static() for value in x.graph.inputs)
    return not all(x.shape.is_static(axis) for axis in axes or range(len(x.shape)))


def _get_power_and_factor(
    node: ir.Node, current: ir.Value, others: list[ir.Value], minimum: float
) -> tuple[float, float] | None:
    """The power and the factor that the node applies, if that is all it does to a value of at least `minimum`."""
    op, is_first = node.op_type, node.inputs[0] is current
    if op in ("Cast", "Identity", "Expand", "Unsqueeze") and is_first:
        return 1, 1
    if op in ("Sqrt", "Reciprocal"):
        return (0.5 if op == "Sqrt" else -1), 1
    number = constants.get_scalar(others[0]) if len(others) == 1 else None
    if number is None or not np.isfinite(number):
        return None
    if op in ("Add", "Max") or (op == "Clip" and node.inputs[1] is others[0]):
        return (1, 1) if 0 <= number < MAX_EPSILON_FRACTION * minimum else None
    if op == "Pow" and is_first:
        return number, 1
    if op in ("Mul", "Div") and number > 0:
        return (1, number) if op == "Mul" else (1, 1 / number) if is_first else (-1, number)
    return None

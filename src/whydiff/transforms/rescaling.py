"""Keeping large tensors in fp16 by storing them divided by a power of two, which costs no digits.

The factor goes in before the first large tensor, passes through every operator that scales with its input, and comes
out where the values fit again, or vanishes in a norm.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.graph import constants
from whydiff.graph.casting import clamp_to_dtype
from whydiff.graph.editing import Editor
from whydiff.graph.ops import DATA_MOVEMENT_OPS, SHAPE_OPS, get_name, is_float
from whydiff.metrics.formats import FP16, OVERFLOW_HEADROOM
from whydiff.metrics.statistics import compute_max_abs
from whydiff.records import Measurements
from whydiff.transforms import norms
from whydiff.transforms.repair import Repair, RepairContext, get_nodes, merge_repairs

# A larger factor would push ordinary values out of the bottom of the range.
MAX_EXPONENT = 12
_FP16 = ir.DataType.FLOAT16
SCALING_WITH_ALL_INPUTS = frozenset({"Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat", "Where", "Clip", "Pad"})
SCALING_WITH_FIRST_INPUT = (DATA_MOVEMENT_OPS - SCALING_WITH_ALL_INPUTS) | {
    *("Relu", "LeakyRelu", "PRelu", "Neg", "Abs", "Cast", "CumSum", "Resize"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
}
MULTIPLYING_OPS = frozenset({"Mul", "Div", "MatMul", "Gemm", "Conv", "ConvTranspose"})
SCALE_INVARIANT_OPS = frozenset(
    {"LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization"}
)


class RescaledNorms(Measurements):
    repeat_noun = "norms"
    max_row_magnitude: float

    def format_detail(self) -> str:
        return f"each input row is first divided down to a magnitude of at most {self.max_row_magnitude:g}, in fp16"


class RescaledTensors(Measurements):
    max_exponent: int

    def format_detail(self) -> str:
        return f"the result is stored in fp16 divided by up to 2^{self.max_exponent}, and restored where it fits again"


def rescale_tensors(context: RepairContext, repairs: Sequence[Repair]) -> None:
    """A region that cannot be kept in range goes to fp32, which may in turn block the factor of another one."""
    pending = list(repairs)
    max_abs = {name: value * context.headroom_factor for name, value in context.data.max_abs.items()}
    while True:
        rescaling = Rescaling(context.editor, max_abs, context.data.sizes, context.get_fp32_nodes())
        if not (blocked := [repair for repair in pending if not rescaling.covers(repair.nodes)]):
            break
        context.regions.extend(merge_repairs(blocked))
        pending = [repair for repair in pending if repair not in blocked]
    rescaled_norms, exponents = rescaling.apply(get_nodes(pending), context.adds_headroom)
    ceiling = max((norm.ceiling for norm in rescaled_norms), default=0)
    names = [get_name(norm.nodes[0]) for norm in rescaled_norms]
    context.add_edit("rescale", names, RescaledNorms(max_row_magnitude=ceiling))
    context.add_edit("rescale", exponents, RescaledTensors(max_exponent=max(exponents.values(), default=0)))


class Rescaling:
    """`max_abs` and `sizes` describe the reference's tensors. The nodes in `fp32_nodes` are not changed."""

    def __init__(
        self, editor: Editor, max_abs: Mapping[str, float], sizes: Mapping[str, int], fp32_nodes: Collection[str]
    ) -> None:
        self._editor, self._max_abs, self._fp32_nodes = editor, max_abs, fp32_nodes
        self._graph = editor.model.graph
        found = norms.find_norms(self._graph, sizes)
        self.norms = [norm for norm in found if not any(node.name in fp32_nodes for node in norm.nodes)]
        self._in_norms = {node for norm in self.norms for node in norm.nodes}
        self._absorbed = {use for norm in self.norms for use in norm.list_input_uses()}
        nodes = list(self._graph)
        self._next_nodes: dict[ir.Node | None, Any] = dict(zip(nodes, [*nodes[1:], self._graph], strict=False))
        self._exponents: dict[ir.Value | None, int] = {}
        # Squares, and what is made of them alone. They span twice as many octaves, and a root or a logarithm makes the
        # small ones matter again.
        self._squares: set[ir.Value | None] = set()
        for node in nodes:
            varying = [
                v for index in self._get_scalable_inputs(node) if (v := node.inputs[index]) and v.const_value is None
            ]
            if norms.is_square(node) or (
                varying and self._squares.issuperset(varying) and node.op_type not in SCALE_INVARIANT_OPS
            ):
                self._squares.update(node.outputs)
        self._scalable: set[ir.Value] = set()
        for node in reversed(self._graph):
            if self._get_scalable_inputs(node):
                self._scalable.update(value for value in node.outputs if self._can_scale(value))

    def covers(self, names: Iterable[str]) -> bool:
        """Whether all outputs of these nodes can be kept in range."""
        nodes = [self._editor.nodes[name] for name in names]
        return all(node in self._in_norms or all(map(self._is_safe, node.outputs)) for node in nodes)

    def apply(self, faulty: Collection[str], headroom: bool) -> tuple[list[norms.Norm], dict[str, int]]:
        """Returns the norms that it rescales, and the exponent of each other node whose output it scales."""
        if not headroom:
            self._scalable &= self._find_connected(faulty)
        scaled = [node for node in list(self._graph) if self._visit_node(node)]
        margin = (
            (OVERFLOW_HEADROOM**2 if any(n.name in faulty for n in self._in_norms) else OVERFLOW_HEADROOM)
            if headroom
            else 0
        )
        rescaled = []
        for norm in self.norms:
            exponent = max(self._exponents.get(node.inputs[index], 0) for node, index in norm.list_input_uses())
            near = max(map(self._get_max_abs, norm.inner)) * margin > FP16.max
            if exponent or near or any(node.name in faulty for node in norm.nodes):
                norms.rescale_norm(self._editor, norm, self._exponents.get(norm.input, 0))
                rescaled.append(norm)
        return rescaled, {get_name(node): self._exponents.get(node.outputs[0], 0) for node in scaled}

    def _find_connected(self, names: Collection[str]) -> set[ir.Value]:
        found: set[ir.Value] = set()
        pending = [value for name in names for value in self._editor.nodes[name].outputs]
        while pending:
            if (value := pending.pop()) in self._scalable and value not in found:
                found.add(value)
                nodes = [node for node in (value.producer(), *value.consumers()) if node is not None]
                pending += [other for node in nodes for other in (*node.inputs, *node.outputs) if other is not None]
        return found

    def _get_max_abs(self, value: ir.Value | None) -> float:
        if value is not None and value.const_value is not None and value.name not in self._max_abs:
            return compute_max_abs(upcast_to_fp32(constants.read_tensor(value.const_value)))
        return 0.0 if value is None else self._max_abs.get(get_name(value), 0.0)

    def _get_min_exponent(self, value: ir.Value) -> int:
        """The least exponent that leaves the tensor its headroom."""
        fits = value.dtype != _FP16 or not self._get_max_abs(value)
        return -MAX_EXPONENT if fits else math.ceil(math.log2(self._get_max_abs(value) * OVERFLOW_HEADROOM / FP16.max))

    def _is_safe(self, value: ir.Value) -> bool:
        return value in self._scalable or value.dtype != _FP16 or self._get_max_abs(value) <= FP16.max

    def _can_scale(self, value: ir.Value) -> bool:
        return (
            0 < self._get_min_exponent(value) <= MAX_EXPONENT
            and not value.is_graph_output()
            and value not in self._squares
            and not self._is_added_to_epsilon(value)
            and all(
                (node, index) in self._absorbed
                or node.op_type in SHAPE_OPS
                or (index in self._get_scalable_inputs(node) and all(map(self._is_safe, node.outputs)))
                for node, index in value.uses()
            )
        )

    def _is_added_to_epsilon(self, value: ir.Value) -> bool:
        producer = value.producer()
        assert producer is not None
        terms = (
            constants.get_scalar(v)
            for n in (producer, *value.consumers())
            if n.op_type in SCALING_WITH_ALL_INPUTS
            for v in n.inputs
        )
        return any(term and abs(term) < FP16.tiny * 2.0 ** self._get_min_exponent(value) for term in terms)

    def _get_scalable_inputs(self, node: ir.Node) -> list[int]:
        """The inputs that may be scaled. Empty for a node that a factor cannot pass."""
        op = node.op_type
        if node.graph is not self._graph or node.domain or node.name in self._fp32_nodes or node in self._in_norms:
            return []
        if not is_float(node.outputs[0]) or {"min", "max", "value"} & node.attributes.keys():
            return []
        floats = [index for index, value in enumerate(node.inputs) if is_float(value)]
        if op in SCALING_WITH_ALL_INPUTS | MULTIPLYING_OPS:
            return floats
        if op in SCALE_INVARIANT_OPS and any(value.uses() for value in node.outputs[1:]):
            return []
        passes = op in SCALING_WITH_FIRST_INPUT | SCALE_INVARIANT_OPS or (
            op == "Pow" and constants.get_scalar(node.inputs[1]) in (2, 3)
        )
        return [0] if passes and 0 in floats else []

    def _visit_node(self, node: ir.Node) -> bool:
        """Returns whether the node's output stays scaled."""
        data = self._get_scalable_inputs(node)
        if not any(self._exponents.get(node.inputs[i]) for i in data) and self._scalable.isdisjoint(node.outputs):
            return False
        min_exponent = max(map(self._get_min_exponent, node.outputs))
        exponent = self._scale_inputs(
            node, data, min_exponent if self._scalable.intersection(node.outputs) else min(min_exponent, 0)
        )
        for value in filter(is_float, node.outputs):
            if value in self._scalable:
                self._exponents[value] = exponent
            elif exponent:
                self._remove_factor(value, exponent)
        return not self._scalable.isdisjoint(node.outputs)

    def _scale_inputs(self, node: ir.Node, data: list[int], min_exponent: int) -> int:
        """Scales the node's inputs so that its output's exponent is at least `needed`, and returns that exponent."""
        op, given = node.op_type, [self._exponents.get(value, 0) for value in node.inputs]
        if op in SCALE_INVARIANT_OPS:
            epsilon = node.attributes.get_float("epsilon", 1e-5)
            constants.record_change(self._editor.model, f"{node.name}.epsilon", epsilon, epsilon / 4.0 ** given[0])
            node.attributes.add(ir.AttrFloat32("epsilon", epsilon / 4.0 ** given[0]))
            return 0
        if op in MULTIPLYING_OPS:
            natural = given[0] + (-given[1] if op == "Div" else given[1])
            exponent = max(natural, min_exponent, given[2] if len(given) > 2 else min_exponent)
            index = 0 if op == "Div" else max((0, 1), key=lambda i: self._get_max_abs(node.inputs[i]) / 2.0 ** given[i])
            self._set_input_exponent(node, index, given[index] + exponent - natural)
            if 2 in data:
                self._set_input_exponent(node, 2, exponent)
            return exponent
        power = int(constants.get_scalar(node.inputs[1]) or 1) if op == "Pow" else 1
        exponent = max(math.ceil(min_exponent / power), *(given[index] for index in data))
        for index in data:
            self._set_input_exponent(node, index, exponent)
        return exponent * power

    def _set_input_exponent(self, node: ir.Node, index: int, exponent: int) -> None:
        value = node.inputs[index]
        assert value is not None and value.dtype is not None
        if not (shift := exponent - self._exponents.get(value, 0)):
            return
        if value.const_value is None:
            node.replace_input_with(index, self._multiply_value(value, -shift, node))
            return
        dtype, max_abs = value.dtype, self._get_max_abs(value)
        constants.record_change(self._editor.model, get_name(value), max_abs, max_abs * 2.0**-shift)
        source = constants.derive_tensor(
            constants.get_source_tensor(value) or value.const_value,
            ir.DataType.FLOAT,
            lambda a: a.astype("f4") * 2.0**-shift,
        )
        scaled = self._editor.add_constant(
            f"{value.name}_scaled", constants.derive_tensor(source, dtype, lambda a: clamp_to_dtype(a, dtype))
        )
        constants.set_source_tensor(scaled, source)
        node.replace_input_with(index, scaled)

    def _remove_factor(self, value: ir.Value, exponent: int) -> None:
        consumers = set(value.consumers())
        restored = self._multiply_value(value, exponent, self._next_nodes[value.producer()])
        self._editor.replace_uses(value, restored, excluded_consumers=set(value.consumers()) - consumers)

    def _multiply_value(self, value: ir.Value, exponent: int, before: ir.Node | ir.Graph) -> ir.Value:
        """In steps, since fp16 holds no normal power of two beyond 2**14 either way."""
        while exponent:
            step = max(-14, min(14, exponent))
            value = self._editor.add("Mul", [value, self._editor.add_number(2.0**step, value.dtype)], before=before)
            exponent -= step
        return value

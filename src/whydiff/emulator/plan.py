"""A model as a list of steps, each with the tensors that it uses last."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from whydiff.emulator import kernels
from whydiff.emulator.quantizers import find_dequantizers
from whydiff.graph import constants
from whydiff.graph.casting import clamp_to_dtype
from whydiff.graph.ops import (
    DISCONTINUOUS_OPS,
    HALF_TYPES,
    QUANTIZER_OPS,
    find_captured_values,
    get_name,
    get_operands,
    get_subgraphs,
    is_float,
    iterate_values,
)
from whydiff.metrics.formats import HALF_FORMATS, INT8, Format, create_quantized_format

# Constants of up to this many elements are kept once they have been read.
MAX_CACHED_CONSTANT_SIZE = 4096
_INTEGER_OPS = ("QLinear", "QGemm", "QAttention", "DynamicQuantize")


@dataclass(eq=False)
class Step:
    node: ir.Node
    name: str
    # "Identity" where the step only forwards values: the end of an If's branch, or the second half of a Q/DQ pair.
    op: str
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]
    # For each output, the 16-bit type that it is stored in, if any.
    storage: tuple[ir.DataType | None, ...]
    # For a quantizer that only dequantizers read: those. The step then does the work of both halves.
    dequantizers: list[ir.Node] = field(default_factory=list)
    position: int = 0
    last_used: list[ir.Value] = field(default_factory=list)
    branches: tuple[list[Step], list[Step]] | None = None
    # For the last step of a branch: the If.
    branch_of: Step | None = None

    @functools.cached_property
    def description(self) -> bytes:
        return kernels.serialize_node(self.node, [value for value in self.inputs[len(self.node.inputs) :] if value])

    @functools.cached_property
    def source_description(self) -> bytes:
        """`description` with the source values of the constants in the node's subgraphs."""
        values = (value for graph in get_subgraphs(self.node) for value in iterate_values(graph))
        sources = {
            get_name(v): t for v in values if v.const_value and (t := constants.get_source_tensor(v)) is not None
        }
        return kernels.replace_inner_constants(self.description, sources) if sources else self.description

    @functools.cached_property
    def half_type(self) -> ir.DataType | None:
        """The 16-bit type in which this step reads or writes, if any."""
        read = (value.dtype for value in self.inputs if value is not None and self.op != "Cast")
        return next((dtype for dtype in (*self.storage, *read) if dtype in HALF_TYPES), None)

    @functools.cached_property
    def quantizes(self) -> bool:
        """Whether the step loses something to quantization that the reference can do without."""
        return bool(self.dequantizers) or (
            self.op in QUANTIZER_OPS and constants.get_source_tensor(self.outputs[0]) is not None
        )

    @functools.cached_property
    def produces_codes(self) -> bool:
        """Whether the step quantizes for an integer operator, which the reference cannot do without."""
        return (self.op.endswith("QuantizeLinear") and not self.dequantizers) or self.op.startswith(_INTEGER_OPS)

    @functools.cached_property
    def format(self) -> Format | None:
        if self.produces_codes:
            return INT8
        if self.quantizes:
            codes = self.outputs[0] if self.dequantizers else self.inputs[0]
            return create_quantized_format((codes and codes.dtype) or ir.DataType.INT8)
        return HALF_FORMATS[self.half_type] if self.half_type else None

    @functools.cached_property
    def is_discontinuous(self) -> bool:
        to_integer = self.op == "Cast" and self.outputs[0].dtype is not None and self.outputs[0].dtype.is_integer()
        return (self.op in DISCONTINUOUS_OPS or to_integer) and any(map(is_float, self.inputs))


class ExecutionPlan:
    def __init__(self, model: ir.Model, plugins: Sequence[Path] = ()) -> None:
        self.model = model
        self.inputs = tuple(model.graph.inputs)
        self.plugins = tuple(plugins)
        self.opsets = tuple({"": 18, **model.opset_imports}.items())
        self.steps: dict[str, Step] = {}
        self.producers: dict[ir.Value, Step] = {}
        # Called with the fraction of a pass that is done.
        self.on_progress: Callable[[float], None] = lambda fraction: None
        # Results of the current step, which interpreters with the same operands share.
        self.step_cache: dict[Any, Any] = {}
        self._small_constants: dict[Any, Any] = {}
        self.main_steps = self._create_steps(model.graph, None)

    def walk(self, condition: Callable[[ir.Value], Any]) -> Iterator[Step]:
        """The steps in order. An If is replaced by the steps of the branch that `condition` selects."""

        def expand(steps: list[Step]) -> Iterator[Step]:
            for step in steps:
                if step.branches is None:
                    yield step
                else:
                    assert step.node.inputs[0] is not None
                    yield from expand(step.branches[0 if condition(step.node.inputs[0]) else 1])

        for step in expand(self.main_steps):
            self.step_cache.clear()
            self.on_progress(step.position / len(self.steps))
            yield step
        self.step_cache.clear()

    def get_constant(self, value: ir.Value, source: bool) -> Any:
        """A constant in fp32: as the file has it, or as its source does."""
        source_tensor = constants.get_source_tensor(value)
        tensor = source_tensor if source and source_tensor is not None else value.const_value
        assert tensor is not None
        store = self._small_constants if tensor.size <= MAX_CACHED_CONSTANT_SIZE else self.step_cache
        if (key := (value, tensor is source_tensor)) not in store:
            if isinstance(tensor, ir.LazyTensor) and source_tensor is not None and tensor is not source_tensor:
                # Lowering left this weight to be converted on demand, and fp32 is the quicker way there.
                store[key] = kernels.round_to_dtype(
                    clamp_to_dtype(self.get_constant(value, True), tensor.dtype), tensor.dtype
                )
            else:
                store[key] = kernels.upcast_to_fp32(constants.read_tensor(tensor))
        return store[key]

    def clear_constants(self) -> None:
        self._small_constants.clear()

    def _create_steps(self, graph: ir.Graph, branch_of: Step | None) -> list[Step]:
        steps = [self._create_step(node) for node in graph if node.outputs[0].const_value is None]
        if branch_of is not None:
            node = branch_of.node
            steps.append(
                Step(node, branch_of.name, "Identity", tuple(graph.outputs), branch_of.outputs, branch_of.storage)
            )
            steps[-1].position, steps[-1].branch_of = len(self.steps), branch_of
        last: dict[ir.Value, Step] = {}
        for step in steps:
            for value in (*(get_operands(step.node) if step.branches else step.inputs), *step.outputs):
                if value is not None and value.graph is graph and value.const_value is None:
                    last[value] = step
        for value, step in last.items():
            if branch_of is not None or not value.is_graph_output():
                _mark_last_use(step, value)
        return steps

    def _create_step(self, node: ir.Node) -> Step:
        storage = tuple(
            value.dtype if value.dtype in HALF_TYPES and is_float(value) else None for value in node.outputs
        )
        inputs = (*node.inputs, *find_captured_values(node))
        step = Step(node, get_name(node), node.op_type, inputs, tuple(node.outputs), storage, find_dequantizers(node))
        if node.op_type == "DequantizeLinear" and (producer := self.producers.get(inputs[0])) and producer.dequantizers:  # type: ignore[arg-type]
            step.op, step.inputs = "Identity", inputs[:1]
        step.position = len(self.steps)
        self.steps[step.name] = step
        self.producers.update(dict.fromkeys(node.outputs, step))
        if node.op_type == "If":
            then, otherwise = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
            step.branches = self._create_steps(then, step), self._create_steps(otherwise, step)
        return step


def _mark_last_use(step: Step, value: ir.Value) -> None:
    for last in [branch[-1] for branch in step.branches] if step.branches else [step]:
        last.last_used.append(value)

"""Runs of one model in lockstep, a node at a time, so that memory follows the widest layer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from whydiff.emulator.emulation import EXACT, Mode, compute_step
from whydiff.emulator.kernels import round_to_dtype, upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.errors import ModelError
from whydiff.graph.ops import HALF_TYPES, get_name, iterate_nodes
from whydiff.tensors.spec import Feeds

# How ONNX Runtime and ONNX's evaluator say that they do not know an operator.
UNKNOWN_OPERATOR_MESSAGES = ("not a registered", "No Op registered", "No opset import", "is unknown, known functions")
FAILURE_PREFIX = "emulation raises an exception at"
# Characters of a runtime's error message that are kept. Its cause comes last.
MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class Failed:
    """Stands for a tensor that could not be computed, as when a rounded index is out of bounds."""

    message: str


@dataclass(eq=False)
class Interpreter:
    plan: ExecutionPlan
    feeds: Feeds
    mode: Mode = EXACT
    # The nodes that compute in fp32 in any mode.
    exact_nodes: Container[str] = ()
    # Tensors that take these values, whatever is computed.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # A failure in the reference is the fault of the model or its inputs, and raises ModelError.
    is_reference: bool = False
    # Returns the operands with which a step runs.
    edit_operands: Callable[[Step, list[Any]], list[Any]] = lambda step, operands: operands

    def __post_init__(self) -> None:
        self.values: dict[ir.Value, Any] = {v: upcast_to_fp32(self.feeds.get(get_name(v))) for v in self.plan.inputs}
        # Tensors with more digits than their declared type holds, which a 16-bit consumer has to round.
        self.unrounded: set[ir.Value] = set()
        self._previous_step: Step | None = None

    def __getitem__(self, value: ir.Value) -> Any:
        return self.get_operand(value, self.mode.narrow, rounding=False)

    def get_operand(self, value: ir.Value | None, narrow: bool = False, rounding: bool = True) -> Any:
        if value is None:
            return None
        if value.const_value is not None:
            is_overridden = value.name in self.overrides
            return self.overrides[get_name(value)] if is_overridden else self.plan.get_constant(value, not narrow)
        array = self.values[value]
        if narrow and rounding and value.dtype and value in self.unrounded and isinstance(array, np.ndarray):
            return round_to_dtype(array, value.dtype)
        return array

    def advance(self, step: Step, exact: bool = False) -> None:
        for value in self._previous_step.last_used if self._previous_step else ():
            self.values.pop(value, None)
            self.unrounded.discard(value)
        self._previous_step, mode, executed = step, self.mode, step
        if exact or step.name in self.exact_nodes:
            mode = Mode(dither=mode.dither, random_seed=mode.random_seed)
        if step.branch_of is not None and not self._takes_branch(step):
            # All interpreters visit the first one's branch. One that decides otherwise runs the whole If here.
            executed = step.branch_of
        operands = [self.get_operand(value, mode.narrow, rounding=step.op != "Cast") for value in executed.inputs]
        results = self.try_compute(executed, self.edit_operands(executed, operands), mode)
        for value, result in zip(step.outputs, results, strict=True):
            self.set_value(value, self.overrides.get(get_name(value), result), is_unrounded=not mode.narrow)

    def try_compute(self, step: Step, operands: Sequence[Any], mode: Mode) -> list[Any]:
        if failure := next((operand for operand in operands if isinstance(operand, Failed)), None):
            return [failure] * len(step.outputs)
        try:
            return compute_step(self.plan, step, operands, mode)
        except MemoryError:
            raise
        except Exception as error:
            if self.is_reference:
                raise ModelError(_format_error_message(step.node, error)) from error
            return [Failed(f"{FAILURE_PREFIX} {step.name} ({step.op}): {_extract_reason(error)}")] * len(step.outputs)

    def set_value(self, value: ir.Value, array: Any, is_unrounded: bool = False) -> None:
        self.values[value] = array
        if is_unrounded and self.mode.narrow and value.dtype in HALF_TYPES:
            self.unrounded.add(value)
        else:
            self.unrounded.discard(value)

    def evaluate_condition(self, value: ir.Value) -> bool:
        return not isinstance(self[value], Failed) and bool(np.all(self[value]))

    def get_outputs(self) -> Feeds:
        """The model's outputs, in fp32 where they are 16-bit. One that failed is its failure message."""
        results = {
            get_name(value): self.get_operand(value, self.mode.narrow) for value in self.plan.model.graph.outputs
        }
        return {
            name: np.array(a.message, object) if isinstance(a, Failed) else _detach_value(a)
            for name, a in results.items()
        }

    def run(self) -> Feeds:
        return run_together([self])[0]

    def _takes_branch(self, branch_end: Step) -> bool:
        step = branch_end.branch_of
        assert step is not None and step.branches is not None and step.inputs[0] is not None
        value, is_then_branch = step.inputs[0], branch_end is step.branches[0][-1]
        return not isinstance(self[value], Failed) and self.evaluate_condition(value) == is_then_branch


def run_lockstep(*interpreters: Interpreter) -> Iterator[Step]:
    """Yields each step once all interpreters, which share a plan, have run it in order."""
    with np.errstate(all="ignore"):
        for step in interpreters[0].plan.walk(interpreters[0].evaluate_condition):
            for interpreter in interpreters:
                interpreter.advance(step)
            yield step


def run_together(interpreters: Sequence[Interpreter]) -> list[Feeds]:
    for _ in run_lockstep(*interpreters):
        pass
    with np.errstate(all="ignore"):
        return [interpreter.get_outputs() for interpreter in interpreters]


def compute_tensors(plan: ExecutionPlan, feeds: Feeds, names: Collection[str]) -> Feeds:
    """The reference's values of some inner tensors, in the order of `names`."""
    reference = Interpreter(plan, feeds, is_reference=True)
    tensors = {name: feeds[name] for name in names if name in feeds}
    for step in run_lockstep(reference):
        tensors.update(
            (get_name(value), _detach_value(reference[value])) for value in step.outputs if value.name in names
        )
        if len(tensors) == len(names):
            break
    return {name: tensors[name] for name in names if name in tensors}


def find_failure(outputs: Feeds) -> str | None:
    """The message of the first output that could not be computed."""
    texts = (str(value) for value in outputs.values() if isinstance(value, np.ndarray) and value.shape == ())
    return next((text for text in texts if text.startswith(FAILURE_PREFIX)), None)


def _detach_value(value: Any) -> Any:
    """A copy that does not keep ONNX Runtime's arena or a mapped file alive."""
    return np.array(value) if isinstance(value, np.ndarray) else value


def _extract_reason(error: Exception) -> str:
    return " ".join(str(error).split()).rpartition("Status Message: ")[2][-MAX_REASON_LENGTH:].rstrip(".")


def _format_error_message(node: ir.Node, error: Exception) -> str:
    if not any(message in str(error) for message in UNKNOWN_OPERATOR_MESSAGES):
        reason = _extract_reason(error)
        return f"The reference fails at {node.name} ({node.op_type}): {reason}. Check the inputs' shapes and values."
    unknown = (n for n in iterate_nodes([node]) if not onnx.defs.has(n.op_type, n.domain) and n.op_type in str(error))
    node = next(unknown, node)
    return (
        f"The node {node.name} is the custom operator {node.domain or 'ai.onnx'}::{node.op_type}, which the "
        "reference cannot run. Give an ONNX Runtime library for it with --reference-plugin, or export the model "
        "with standard operators."
    )

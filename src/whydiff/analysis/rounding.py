"""Why rounding matters at a node: underflow, an fp16 accumulator, TF32, cancellation, or too few digits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.analysis.backward_slice import MIN_NAMED_FRACTION, BackwardSlice
from whydiff.analysis.fault import Fault, measure_value_range
from whydiff.analysis.quantization import create_quantizer_fault
from whydiff.emulator.accumulators import count_terms, estimate_error_gain
from whydiff.emulator.emulation import Mode, get_format, has_narrow_accumulator
from whydiff.emulator.plan import Step
from whydiff.graph import constants
from whydiff.graph.ops import PRODUCT_OPS, get_name, is_arithmetic
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import FP16, TF32, Format
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.statistics import compute_max_abs, estimate_rms, flatten_sequence, is_float_array
from whydiff.records import Cause, Measurements
from whydiff.tensors.spec import Array

SUM_OPS = frozenset({"Add", "Sub", "Sum", "Mean", "ReduceSum", "ReduceMean", "BatchNormalization"}) | PRODUCT_OPS
# A cause accounts for an error if it gives at least this fraction of it.
MIN_EXPLAINED_FRACTION = 0.5
# A sum only forwards an operand whose RMS is at least this fraction of its own, which is 1 / sqrt(2).
MIN_FORWARDED_FRACTION = 0.7


class LocalRounding(Measurements):
    """The rounding of one node, and the error that it causes at the root of its slice."""

    format: Format
    op: str
    root: str
    error: float

    def format_cause(self) -> str:
        return f"TF32 cuts the operands of {self.op} to 10 mantissa bits"

    def format_detail(self) -> str:
        effect = f"off by {self.error:.2g}" if math.isfinite(self.error) else "NaN or Inf"
        return f"{self.format_cause()}. From this alone, {self.root} is {effect}."


class ConstantUnderflow(LocalRounding):
    name: str
    value: float
    stored_value: float

    def format_cause(self) -> str:
        return (
            f"The constant {self.name} is {self.value:.3g}, which {self.format.name} stores as {self.stored_value:.3g}"
        )


class ValueUnderflow(LocalRounding):
    node: str
    count: int
    size: int
    median: float

    def format_cause(self) -> str:
        return (
            f"{self.count} of {self.size} values of {self.node} are near {self.median:.2g}, below "
            f"{self.format.name}'s smallest normal value of {self.format.tiny:.2g}"
        )


class NarrowAccumulation(LocalRounding):
    term_count: int
    max_error: float

    def format_cause(self) -> str:
        return (
            f"{self.op} adds {self.term_count} terms whose partial sums far exceed their total. Its error ranges from "
            f"{self.format.noise:.1g} with an fp32 accumulator to {self.max_error:.2g} with an fp16 one, by kernel"
        )


class LostDigits(LocalRounding):
    max_abs: float
    # The RMS of the result, where the operands cancel.
    remainder: float | None

    def format_cause(self) -> str:
        spacing = 2.0 ** np.floor(np.log2(self.max_abs or 1.0)) * self.format.epsilon
        values = f"values of up to {self.max_abs:.4g}, where {self.format.name} has steps of {spacing:.2g}"
        if self.remainder is None:
            return f"{self.op} needs the last digits of {values}"
        return f"{self.op} takes {values}, and leaves about {self.remainder:.2g}"


def create_rounding_fault(backward_slice: BackwardSlice, contributors: list[Step], local_error: float) -> Fault:
    root, top, mode = backward_slice.root, contributors[0], backward_slice.mode
    if top.quantizes:
        return create_quantizer_fault(top, backward_slice.cache, local_error, root)
    format, threshold = get_format(top, mode), MIN_NAMED_FRACTION * min(backward_slice.contributions[top], 1.0)
    significant = [step for step in contributors if backward_slice.contributions[step] > threshold]
    common: dict[str, Any] = {"format": format, "root": root.name, "error": local_error}
    lost_constants: list[ir.Value] = []
    cause: Cause
    if named := [step for step in significant if _has_underflow(backward_slice, step)]:
        top, cause = named[0], "underflow"
        lost_constants = [value for step in named for value in _find_vanished_constants(backward_slice, step)]
        measurements = _measure_underflow(backward_slice, top, common)
    elif format is TF32:
        cause, named, measurements = "tf32", [top], LocalRounding(op=top.op, **common)
    elif has_narrow_accumulator(top, mode) and _is_caused_by_accumulator(backward_slice, top):
        operands = [backward_slice.cache[value] for value in top.inputs]
        max_error = format.noise * estimate_error_gain(top.node, operands, chain=None)
        measurements = NarrowAccumulation(
            op=top.op, term_count=count_terms(top.node, operands), max_error=max_error, **common
        )
        cause, named = "accumulation", [top]
    else:
        named = [step for step in significant if not _is_pass_through(backward_slice, step)]
        measurements = _measure_lost_digits(backward_slice, common)
        cause = "precision-loss" if measurements.remainder is None else "cancellation"
    is_single = cause in ("accumulation", "tf32")
    region = {step.name for step in backward_slice.list_path([top] if is_single else contributors)}
    array = _get_expected(backward_slice, top.outputs[0])
    return Fault(
        cause=cause,
        measurements=measurements,
        nodes=tuple(step.name for step in sorted({*named, top if is_single else root}, key=lambda step: step.position)),
        region=frozenset(region | (find_accumulator_region(top) if cause == "accumulation" else set())),
        pattern=(top.op if is_single else root.op,),
        local_error=local_error,
        constants=tuple(map(get_name, lost_constants)),
        values=measure_value_range(get_name(top.outputs[0]), array, format.name, format.tiny, format.max),
    )


def find_accumulator_region(step: Step) -> set[str]:
    """A product and its neighbours. TensorRT turns an fp32 product between two fp16 casts back into an fp16 one."""
    nodes = [step.node]
    for node in nodes:
        if node is step.node or not is_arithmetic(node):
            nodes += [n for n in node.successors() if n not in nodes and n.graph is node.graph]
    return {get_name(node) for node in (*nodes, *(n for n in step.node.predecessors() if n.op_type == "Cast"))}


def _get_expected(backward_slice: BackwardSlice, value: ir.Value) -> Array:
    return np.asarray(flatten_sequence(backward_slice.cache[value]), np.float32)


def _is_pass_through(backward_slice: BackwardSlice, step: Step) -> bool:
    """Whether the step only passes on a large value that it was given, as a residual connection does."""
    if step.op not in ("Add", "Sub", "Sum"):
        return not is_arithmetic(step.node) and step.op != "Cast"
    values = [step.outputs[0], *(value for value in step.inputs if value and value.const_value is None)]
    result_rms, *operand_rms = (estimate_rms(_get_expected(backward_slice, value)) for value in values)
    return max(operand_rms, default=0.0) > MIN_FORWARDED_FRACTION * result_rms


def _find_vanished_constants(backward_slice: BackwardSlice, step: Step) -> list[ir.Value]:
    """The step's constants that lie wholly below the normal range of their type."""
    tiny = get_format(step, backward_slice.mode).tiny
    known = [
        value for value in step.inputs if value and value.const_value is not None and constants.get_source_tensor(value)
    ]
    return [value for value in known if 0 < compute_max_abs(_get_expected(backward_slice, value)) < tiny]


def _has_underflow(backward_slice: BackwardSlice, step: Step) -> bool:
    if step.half_type is None or step.quantizes:
        return False
    if _find_vanished_constants(backward_slice, step):
        return True
    expected, results = (
        _get_expected(backward_slice, step.outputs[0]),
        backward_slice.emulate_step(step, backward_slice.mode),
    )
    is_small = np.abs(expected) < get_format(step, backward_slice.mode).tiny
    if not is_small.any() or np.shape(results[0]) != expected.shape:
        return False
    effect = backward_slice.measure_effect(step, [np.where(is_small, results[0], expected), *results[1:]])
    return not effect < MIN_EXPLAINED_FRACTION * min(backward_slice.contributions[step], 1.0)


def _measure_underflow(backward_slice: BackwardSlice, step: Step, common: dict[str, Any]) -> LocalRounding:
    for value in _find_vanished_constants(backward_slice, step):
        source, stored = (compute_max_abs(backward_slice.plan.get_constant(value, flag)) for flag in (True, False))
        return ConstantUnderflow(op=step.op, name=get_name(value), value=source, stored_value=stored, **common)
    values = np.abs(_get_expected(backward_slice, step.outputs[0]))
    small = values[(values > 0) & (values < common["format"].tiny)]
    return ValueUnderflow(
        op=step.op, node=step.name, count=small.size, size=values.size, median=np.median(small), **common
    )


def _is_caused_by_accumulator(backward_slice: BackwardSlice, step: Step) -> bool:
    with_fp32_sum = backward_slice.measure_effect(step, backward_slice.emulate_step(step, Mode(narrow=True)))
    result = backward_slice.emulate_step(step, backward_slice.mode)[0]
    is_inexact = measure_error(result, _get_expected(backward_slice, step.outputs[0])) > FP16.min_noise_floor
    return is_inexact and with_fp32_sum < backward_slice.contributions[step] / NOISE_MARGIN


def _measure_lost_digits(backward_slice: BackwardSlice, common: dict[str, Any]) -> LostDigits:
    root = backward_slice.root
    values = [value for value in root.inputs if value and is_float_array(backward_slice.cache[value])]
    operands = [_get_expected(backward_slice, value) for value in values or filter(None, root.inputs[:1])]
    remainder = estimate_rms(_get_expected(backward_slice, root.outputs[0]))
    cancels = root.op in PRODUCT_OPS or (
        root.op in SUM_OPS and remainder < max(map(estimate_rms, operands)) / NOISE_MARGIN
    )
    max_abs = max(map(compute_max_abs, operands))
    return LostDigits(op=root.op, max_abs=max_abs, remainder=remainder if cancels else None, **common)

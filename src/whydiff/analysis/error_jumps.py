"""Nodes at which the error jumps.

A separate interpreter runs with overflows repaired. Wherever its error jumps, the jump is examined and the interpreter
is reset to the reference, so that faults behind this one show in the same pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from whydiff.analysis.backward_slice import ActivationCache, BackwardSlice
from whydiff.analysis.decisions import (
    create_decision_fault,
    create_decision_metric,
    find_tied_items,
    get_decision,
    has_near_ties,
)
from whydiff.analysis.fault import TOTAL_LOSS_ERROR, Fault
from whydiff.analysis.loops import refine_loop_fault
from whydiff.analysis.quantization import examine_quantizer
from whydiff.analysis.rounding import create_rounding_fault
from whydiff.emulator.emulation import Mode, get_format
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import Step
from whydiff.graph.ops import LAYOUT_OPS, get_name, is_float
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import FP32, Format
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.ordering import Ties
from whydiff.metrics.statistics import is_float_array

# A node amplifies error where its own is this many times that of its operands.
MIN_JUMP_FACTOR = 4.0
# The same ratio, from which a node is recorded as a jump. Two of them in a row amplify as much as MIN_JUMP_FACTOR.
MIN_RECORDED_GAIN = 2.0
# Bytes of decisions that are stored so that they can be overridden.
MAX_OVERRIDE_BYTES = 32 << 20


class Jump(NamedTuple):
    # The relative L2 error of a node's results, and its ratio to that of the operands.
    error: float
    gain: float


class ErrorJumpTracker:
    def __init__(self, reference: Interpreter, mode: Mode) -> None:
        self._reference, self._mode = reference, mode
        self._cache = ActivationCache(reference)
        self._errors: dict[ir.Value, float] = {}
        self._override_bytes = 0
        self._min_noise_floor = FP32.min_noise_floor
        self.interpreter = Interpreter(reference.plan, reference.feeds, mode)
        # After a reset, the interpreter's outputs are no sample of the noise.
        self.was_reset = False
        self.faults: list[Fault] = []
        self.formats: set[Format] = set()
        self.near_ties: dict[str, Ties | None] = {}
        self.added_errors: dict[str, float] = {}
        self.jumps: dict[str, Jump] = {}

    def observe(self, step: Step, is_out_of_range: bool, extreme_values: set[ir.Value]) -> float:
        """Advances the interpreter, and returns the error of the step's outputs."""
        self.interpreter.advance(step, exact=is_out_of_range)
        if (format := get_format(step, self._mode)) is not FP32:
            self.formats.add(format)
            self._min_noise_floor = max(self._min_noise_floor, 0.0 if step.quantizes else format.min_noise_floor)
        error = inherited = max((self._errors.get(value, 0.0) for value in step.inputs if value), default=0.0)
        is_copy = step.op in LAYOUT_OPS and self.interpreter.unrounded.isdisjoint(step.inputs)
        if not is_copy and extreme_values.isdisjoint(step.outputs):
            error = self._measure_error(step, self.interpreter.__getitem__)
            self.added_errors[step.name] = error - inherited
            is_jump = error > max(NOISE_MARGIN * self._min_noise_floor, MIN_RECORDED_GAIN * inherited)
            if is_jump and is_float(step.outputs[0]) and not (step.is_discontinuous or step.quantizes):
                self.jumps[step.name] = Jump(error, error / inherited if inherited else math.inf)
            if fault := self._examine_step(step, error, inherited):
                self.faults.append(refine_loop_fault(fault, step, self.interpreter, self._reference))
            if fault or (error > max(TOTAL_LOSS_ERROR, MIN_JUMP_FACTOR * inherited) and not step.produces_codes):
                self._reset_to_reference(step)
        for value in step.outputs:
            self._errors[value] = 0.0 if self.interpreter[value] is self._reference[value] else error
        self._cache.retain(step)
        for value in step.last_used:
            self._errors.pop(value, None)
        return error

    def release_tensors(self) -> None:
        del self.interpreter, self._cache, self._reference

    def _measure_error(self, step: Step, get_value: Callable[[ir.Value], Any]) -> float:
        return max(measure_error(get_value(value), self._reference[value]) for value in step.outputs)

    def _examine_step(self, step: Step, error: float, inherited: float) -> Fault | None:
        if step.produces_codes or not (is_float_array(self._reference[step.outputs[0]]) or step.is_discontinuous):
            return None
        if step.is_discontinuous:
            return self._examine_decision(step, error, inherited)
        if step.quantizes:
            return examine_quantizer(step, self._cache, self._mode)
        if error < max(NOISE_MARGIN * self._min_noise_floor, MIN_JUMP_FACTOR * inherited) or math.isinf(inherited):
            return None
        backward_slice = BackwardSlice(self._cache, step, self._mode, lambda get: self._measure_error(step, get))
        contributors = backward_slice.list_contributors()
        local_error = math.hypot(*(backward_slice.contributions[step] for step in contributors))
        if not contributors or local_error < min(error, 1) / MIN_JUMP_FACTOR:
            return None
        if local_error < NOISE_MARGIN * get_format(contributors[0], self._mode).min_noise_floor:
            return None
        return create_rounding_fault(backward_slice, contributors, local_error)

    def _examine_decision(self, step: Step, error: float, inherited: float) -> Fault | None:
        reference, noise = self._reference, max(inherited, self._min_noise_floor)
        if error or has_near_ties(step, [value and reference[value] for value in step.inputs], noise):
            self.near_ties[step.name] = find_tied_items(step, reference[step.outputs[0]], noise)
        if np.array_equal(self.interpreter[get_decision(step)], reference[get_decision(step)]):
            return None
        overrides = {get_name(value): np.array(reference[value]) for value in step.outputs if value.name}
        self._override_bytes += sum(array.nbytes for array in overrides.values())
        if self._override_bytes > MAX_OVERRIDE_BYTES:
            return None
        backward_slice = BackwardSlice(self._cache, step, self._mode, create_decision_metric(step, reference))
        if backward_slice.list_contributors():
            # Coarse rounding makes these ties, so a change in their order is a fault.
            self.near_ties[step.name] = None
        return create_decision_fault(backward_slice, overrides, error)

    def _reset_to_reference(self, step: Step) -> None:
        self.was_reset = True
        for value in step.outputs:
            self.interpreter.set_value(value, self._reference[value], is_unrounded=True)

"""Underflow in a tensor that also overflows. The repair of the overflow hides it from every other analysis."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from whydiff.analysis.fault import Fault, create_repaired_interpreter
from whydiff.analysis.sample_analysis import SampleAnalysis
from whydiff.emulator.emulation import Mode
from whydiff.emulator.kernels import round_to_dtype
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.formatting import format_number
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.formats import HALF_FORMATS
from whydiff.metrics.statistics import is_float_array
from whydiff.metrics.summaries import ValueRange
from whydiff.records import Measurements
from whydiff.tensors.spec import Feeds

# Octaves below the smallest normal value, where fp16 has at most 4 bits left.
MIN_UNDERFLOW_DEPTH = 6
# Of a tensor's values. With fewer that deep, no pass is spent on a trial.
MIN_UNDERFLOW_FRACTION = 0.02


class WideRange(Measurements):
    values: ValueRange
    error: float

    def format_detail(self) -> str:
        return (
            f"{self.values.tensor} also has values near {2.0**self.values.first_exponent:.2g}, below "
            f"{self.values.format}'s smallest normal value of {self.values.format_min:.2g}, so no scale fits it into "
            f"the range. From their rounding alone, the error is {format_number(self.error)}."
        )


def find_hidden_underflows(plan: ExecutionPlan, feeds: Feeds, mode: Mode, analysis: SampleAnalysis) -> SampleAnalysis:
    underflows = [fault for fault in analysis.faults if fault.cause == "underflow"]
    found = []
    for fault in analysis.faults:
        if fault.cause != "overflow" or fault.constants or not fault.values or not _has_small_values(fault.values):
            continue
        if all(fault.region.isdisjoint(other.region) for other in underflows):
            outputs = _run_with_underflow(plan, feeds, mode, analysis.faults, fault)
            if not analysis.noise_floor.is_within_noise(outputs, analysis.fp32_outputs):
                error = get_max_error(analysis.noise_floor.measure(outputs, analysis.fp32_outputs))
                measurements = WideRange(values=fault.values, error=error)
                found.append(replace(fault, cause="underflow", measurements=measurements, local_error=error))
    return analysis.replace_faults([*analysis.faults, *found], analysis.repaired_outputs) if found else analysis


def _has_small_values(values: ValueRange) -> bool:
    bin_count = max(0, int(np.log2(values.format_min)) - MIN_UNDERFLOW_DEPTH - values.first_exponent)
    return sum(values.counts[:bin_count]) > MIN_UNDERFLOW_FRACTION * sum(values.counts)


def _run_with_underflow(plan: ExecutionPlan, feeds: Feeds, mode: Mode, faults: list[Fault], overflow: Fault) -> Feeds:
    """The outputs with `faults` repaired, except that subnormal values in the region of `overflow` are rounded."""

    def round_small_values(step: Step, operands: list[Any]) -> list[Any]:
        return [
            np.where(np.abs(array) < HALF_FORMATS[value.dtype].tiny, round_to_dtype(array, value.dtype), array)
            if value in plan.producers and value.dtype in HALF_FORMATS and is_float_array(array)
            else array
            for value, array in zip(step.inputs, operands, strict=True)
        ]

    interpreter = create_repaired_interpreter(plan, feeds, mode, faults)
    interpreter.edit_operands = lambda s, operands: (
        round_small_values(s, operands) if s.name in overflow.region else operands
    )
    return interpreter.run()

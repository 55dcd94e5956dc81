"""Checking a reference that the user gave: does the model, in fp32, agree with it?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from whydiff.analysis.baseline import Baseline, Score
from whydiff.analysis.fault import Fault
from whydiff.analysis.noise_sampling import resample_rounding
from whydiff.analysis.sample_analysis import analyze_sample
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.detectors.conditioning import measure_conditioning
from whydiff.diagnosis.detectors.export import locate_export_faults
from whydiff.diagnosis.detectors.harness import find_mistake
from whydiff.diagnosis.detectors.nondeterminism import find_random_outputs
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.emulator.arithmetic import TENSORRT
from whydiff.emulator.emulation import create_mode
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan
from whydiff.formatting import format_number
from whydiff.graph.casting import lower_precision
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.formats import FP16, FP32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.statistics import flatten_sequence, is_float_array
from whydiff.metrics.tolerance import MAX_MATCH_ERROR
from whydiff.records import Cause, Measurements
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool


class ReferenceMismatch(Measurements):
    kind: Literal["faulty", "not finite", "target", "model"]
    error: float
    # The target's distance from the model in fp32, where it was observed.
    target_error: float | None

    def format_title(self) -> str:
        return {
            "faulty": "the reference has the same faults as the target",
            "not finite": "the reference holds NaN or Inf",
            "target": "the reference disagrees with the model",
            "model": "the model disagrees with the reference",
        }[self.kind]

    def format_detail(self) -> str:
        return {
            "faulty": "It has the model's own faults of arithmetic. Compute it in fp32.",
            "not finite": "The model in fp32 is finite. Compute the reference in fp32.",
            "target": "The reference is further from the model than its arithmetic explains. Diagnose it as a target.",
            "model": "Even in fp32 this file does not compute what the reference does. Either the conversion changed "
            "the model, or the reference comes from other weights or inputs.",
        }[self.kind]

    def format_proof(self) -> str:
        target = "" if self.target_error is None else f", and from the target by {format_number(self.target_error)}"
        return f"the model in fp32 differs from the reference by {format_number(self.error)}{target}."


def check_given_reference(diagnosis: Diagnosis) -> Detection | None:
    """Makes the given outputs the expected ones, or returns the fault for which they cannot be."""
    case, prediction, outputs = diagnosis.case, diagnosis.prediction, diagnosis.case.reference.outputs
    if outputs is None:
        return reject("no reference is given")
    notes = []
    if case.reference.kind in ("saved", "framework") and (random := find_random_outputs(diagnosis) & outputs[0].keys()):
        notes.append(
            f"The reference's {', '.join(sorted(random))} was not compared, since it has other random numbers."
        )
        outputs = Spool({name: value for name, value in sample.items() if name not in random} for sample in outputs)
    for sample, given in enumerate(outputs):
        baseline, agrees = _test_rounding(diagnosis, sample, given)
        diagnosis = replace(diagnosis, baseline=baseline)
        if not agrees:
            break
    gap = baseline.compare(outputs, baseline.fp32_outputs)
    can_outvote = not agrees and case.target.is_real_runtime and not prediction.faults
    can_outvote = can_outvote and not any(map(_is_degenerate, outputs, baseline.fp32_outputs))
    if can_outvote and baseline.compare(diagnosis.initial.outputs, outputs).is_within_noise:
        mistake = find_mistake(diagnosis, outputs, gap.sample)
        advice = mistake.measurements.format_detail() if mistake else "Check that they come from these very inputs."
        distance = f"both are {format_number(gap.error)} from the model on these inputs"
        notes.append(f"The target agrees with the reference, but {distance}. {advice}")
    elif not agrees and prediction.lost_constants:
        return Detection(baseline=baseline, notes=notes)
    elif not agrees:
        faults = _explain_mismatch(diagnosis, outputs, gap)
        return Detection(baseline=replace(baseline, rejected_outputs=outputs), faults=faults, notes=notes)
    elif gap.error > max(MAX_MATCH_ERROR, baseline.get_floor(gap.sample)):
        notes.append(f"The reference's own rounding puts it {format_number(gap.error)} from the model in fp32.")
    expected = Spool({**fp32, **given} for fp32, given in zip(baseline.fp32_outputs, outputs, strict=True))
    return Detection(baseline=replace(baseline, expected_outputs=expected), notes=notes)


def _test_rounding(diagnosis: Diagnosis, sample: int, given: Feeds) -> tuple[Baseline, bool]:
    """Whether rounding explains the distance from the model in fp32: the target's, or TF32 or fp16 by its pattern."""
    case, baseline = diagnosis.case, diagnosis.baseline
    expected = baseline.fp32_outputs[sample]

    def is_within(noise_floor: NoiseFloor) -> bool:
        return noise_floor.allow_for(FP32.min_noise_floor).is_within_noise(given, expected)

    if is_within(baseline.noise_floors[sample]):
        return baseline, True
    baseline, _ = resample_rounding(case, diagnosis.prediction, baseline, sample, given)
    if is_within(baseline.noise_floors[sample]):
        return baseline, True
    # Unless it ran here in fp32, it may have run on a GPU, or in 16 bits.
    is_fp32 = case.reference.kind == "source" or (case.reference.program and case.reference.program.is_fp32_on_cpu())
    for dtype in () if is_fp32 else (None, ir.DataType.FLOAT16):
        plan = ExecutionPlan(lower_precision(case.model, dtype), case.plugins) if dtype else case.plan
        analysis = analyze_sample(plan, case.samples[sample], create_mode(TENSORRT))
        noise_floor = analysis.noise_floor
        if is_within(noise_floor) and noise_floor.is_pattern_plausible(given, analysis.repaired_outputs, expected):
            limit = NOISE_MARGIN * max(get_max_error(noise_floor.floors), FP16.noise)
            if get_max_error(noise_floor.measure(given, expected)) <= limit:
                return baseline, True
    return baseline, False


def _explain_mismatch(diagnosis: Diagnosis, outputs: Sequence[Feeds], gap: Score) -> Sequence[Fault]:
    case, prediction, baseline = diagnosis.case, diagnosis.prediction, diagnosis.baseline
    target_error = diagnosis.score(diagnosis.initial).error if case.target.is_real_runtime else None
    mismatch = ReferenceMismatch(kind="model", error=gap.error, target_error=target_error)
    is_users_run = case.reference.kind != "source" and case.reference.program is None
    if is_users_run and (mistake := find_mistake(diagnosis, outputs, gap.sample, "reference")):
        return [mistake]
    fp32_outputs = baseline.fp32_outputs[gap.sample]
    if prediction.faults and baseline.compare(outputs, prediction.emulated_outputs).is_within_noise:
        mismatch = replace(mismatch, kind="faulty")
    elif unstable := measure_conditioning(diagnosis, gap.sample, gap.error):
        return unstable.faults
    elif any(_is_finite(fp32_outputs[name]) and not _is_finite(value) for name, value in outputs[gap.sample].items()):
        mismatch = replace(mismatch, kind="not finite")
    elif case.reference.program is not None:
        return locate_export_faults(diagnosis, case.reference.program, gap.sample, mismatch)
    elif case.reference.kind == "target":
        mismatch = replace(mismatch, kind="target")
    cause: Cause = "export" if mismatch.kind == "model" else "reference-bug"
    return [confirm_by_observation(Fault(cause=cause, measurements=mismatch, blocks_repair=True))]


def _is_degenerate(given: Feeds, fp32_outputs: Feeds) -> bool:
    """NaN or one repeated value, where the model gives neither. Two sides that agree on it have both failed."""

    def is_informative(value: object) -> bool:
        array = np.ravel(flatten_sequence(value))
        return _is_finite(value) and (array.size == 1 or bool((array != array[:1]).any()))

    return any(is_informative(fp32_outputs[name]) and not is_informative(value) for name, value in given.items())


def _is_finite(value: object) -> bool:
    return not is_float_array(array := upcast_to_fp32(flatten_sequence(value))) or bool(np.isfinite(array).all())

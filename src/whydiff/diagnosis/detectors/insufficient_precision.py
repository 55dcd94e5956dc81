"""Expected rounding error that is a finding all the same: it exceeds the tolerance, or is too large to use."""

from __future__ import annotations

from dataclasses import replace

from whydiff.analysis.baseline import Score
from whydiff.analysis.dominant_nodes import MAX_HARMLESS_DIFFERENCES
from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.detectors.conditioning import measure_conditioning
from whydiff.diagnosis.state import Detection, Diagnosis, reject, run_trial
from whydiff.emulator.emulation import uses_tf32
from whydiff.formatting import format_number
from whydiff.metrics.formats import TF32, format_names
from whydiff.metrics.limits import MAX_USABLE_ERROR
from whydiff.metrics.tolerance import Tolerance
from whydiff.records import Cause, Measurements
from whydiff.transforms.repair import Repair, disable_tf32, enforce_types

MAX_NAMED_NODES = 5
# Of the largest added error. A node that adds less is not named.
MIN_ADDED_FRACTION = 1 / 3
# With no nodes, the search for a repair widens those that add the most error.
WIDEN_AS_NEEDED = Repair(kind="island", target_settings=(enforce_types,))


class InsufficientPrecision(Measurements):
    formats: str
    floor: float

    def format_title(self) -> str:
        return f"{self.formats.partition(' and ')[0]} has insufficient precision for this model, most of all"

    def format_detail(self) -> str:
        return (
            f"No single node is at fault: {self.formats} rounding adds up to {format_number(self.floor)} over the "
            f"model, above the limit of {MAX_USABLE_ERROR:g}. The nodes named add the most."
        )


class ExceededTolerance(Measurements):
    repeat_noun = "products"
    formats: str
    tolerance: Tolerance
    floor: float
    # For TF32: the setting that turns it off, and the score with it off.
    setting: str = ""
    without_tf32: Score | None = None

    def format_detail(self) -> str:
        detail = (
            f"The error is expected for {self.formats}: the tolerance ({self.tolerance}) is tighter than that allows."
        )
        return detail + (f" To turn it off: {self.setting}." if self.setting else "")

    def format_proof(self) -> str:
        if (score := self.without_tf32) is None:
            return f"{self.formats} rounding alone gives {format_number(self.floor)}."
        outcome = "passes" if score.meets_tolerance else "still fails"
        return f"without TF32 the error is {format_number(score.error)}, which {outcome}."


def detect_insufficient_precision(diagnosis: Diagnosis) -> Detection | None:
    score, baseline, prediction = diagnosis.score(diagnosis.initial), diagnosis.baseline, diagnosis.prediction
    if diagnosis.confirmed_faults or score.meets_tolerance or score.severity <= MAX_USABLE_ERROR:
        return reject("a fault explains the error, or the outputs are usable")
    outputs = prediction.repaired_outputs[score.sample], baseline.fp32_outputs[score.sample]
    deviations = baseline.noise_floors[score.sample].measure(*outputs).values()
    significant = (
        d for d in deviations if d.max_row_error or d.error * d.size > MAX_HARMLESS_DIFFERENCES or not d.size
    )
    if (floor := max((deviation.error for deviation in significant), default=0.0)) <= MAX_USABLE_ERROR:
        return reject("rounding alone gives only %.2g", floor)
    if unstable := measure_conditioning(diagnosis, score.sample, score.error):
        return unstable
    steps, cause = diagnosis.case.plan.steps, _get_least_precise_cause(diagnosis)
    added = {
        n: e for n, e in prediction.statistics.added_errors.items() if cause != "quantization" or steps[n].quantizes
    }
    top = sorted(added, key=lambda name: -added[name])[:MAX_NAMED_NODES]
    fault = Fault(
        cause=cause,
        measurements=InsufficientPrecision(formats=format_names(baseline.formats), floor=floor),
        nodes=tuple(name for name in top if added[name] > MIN_ADDED_FRACTION * added[top[0]]),
        repairs=(WIDEN_AS_NEEDED,),
    )
    return Detection(faults=[fault])


def detect_exceeded_tolerance(diagnosis: Diagnosis) -> Detection | None:
    if diagnosis.confirmed_faults or diagnosis.score(diagnosis.initial).meets_tolerance is not False:
        return reject("a fault explains the error, or no tolerance is exceeded")
    return explain_tolerance_failure(diagnosis)


def explain_tolerance_failure(diagnosis: Diagnosis) -> Detection:
    case, score, cause = diagnosis.case, diagnosis.score(diagnosis.initial), _get_least_precise_cause(diagnosis)
    formats, floor = format_names(diagnosis.baseline.formats), diagnosis.baseline.get_floor(score.sample)
    measurements = ExceededTolerance(formats=formats, tolerance=case.tolerance, floor=floor)
    if cause != "tf32":
        return Detection(faults=[Fault(cause=cause, measurements=measurements, repairs=(WIDEN_AS_NEEDED,))])
    target, notes, is_observed = disable_tf32(case.target), [], False
    measurements = replace(measurements, setting=target.advice if target else "build with trtexec --noTF32")
    if target is not None and target.runs_new_models:
        if (trial := run_trial(case, "Building without TF32", case.model, target)).failure:
            notes.append(f"The model could not be tried without TF32: {trial.failure}")
        else:
            measurements = replace(measurements, without_tf32=diagnosis.score(trial))
            is_observed = target.is_real_runtime and diagnosis.score(trial).error < score.error / 2
    nodes = tuple(name for name, step in case.plan.steps.items() if uses_tf32(step, case.mode))
    repair = Repair(kind="setting", target_settings=(disable_tf32,))
    fault = Fault(cause=cause, measurements=measurements, nodes=nodes, repeat_count=len(nodes) or 1, repairs=(repair,))
    return Detection(faults=[confirm_by_observation(fault) if is_observed else fault], notes=notes)


def _get_least_precise_cause(diagnosis: Diagnosis) -> Cause:
    least_precise = max(diagnosis.baseline.formats, key=lambda format: (format.noise, format is not TF32), default=None)
    if least_precise is TF32:
        return "tf32"
    steps = diagnosis.case.plan.steps.values()
    is_quantized = any(step.format is least_precise and (step.quantizes or step.produces_codes) for step in steps)
    return "quantization" if is_quantized else "precision-loss"

"""Faults of arithmetic that the emulator predicts, and errors that rounding alone explains."""

from __future__ import annotations

from dataclasses import replace

from whydiff.analysis.baseline import Baseline
from whydiff.analysis.fault import create_repaired_interpreter
from whydiff.analysis.noise_sampling import measure_near_ties, resample_rounding
from whydiff.analysis.sample_analysis import SampleAnalysis
from whydiff.diagnosis.confirmation import confirm_by_repair, set_outcome
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, merge_detection, reject
from whydiff.tensors.spool import Spool


def accept_within_tolerance(diagnosis: Diagnosis) -> Detection | None:
    if not diagnosis.score(diagnosis.initial).meets_tolerance:
        return reject("no tolerance is given, or it is exceeded")
    return Detection(faults=set_outcome(diagnosis.prediction.faults, status="tolerated"), residual=None)


def accept_rounding(diagnosis: Diagnosis) -> Detection | None:
    assert diagnosis.residual is not None
    if (score := diagnosis.score(diagnosis.residual)).is_within_noise or not diagnosis.residual.target.is_real_runtime:
        return Detection(residual=None)
    return reject("the error is %.3g times its limit", max(score.error_ratios))


def detect_predicted_faults(diagnosis: Diagnosis) -> Detection | None:
    trial, faults, baseline = diagnosis.residual, diagnosis.prediction.faults, diagnosis.baseline
    if trial is None or not faults:
        return reject("the emulator predicts no fault")
    score = diagnosis.score(trial)
    if all(fault.overrides for fault in faults) and trial.target.is_real_runtime and not score.is_within_noise:
        # Overriding a decision also hides a bug in its operator, so the wrong elements must be those near a tie.
        baseline = measure_near_ties(diagnosis.case, diagnosis.prediction, baseline, score.sample)
        if not _is_near_ties(baseline, trial, score.sample):
            reject("outputs differ where no decision is near a tie")
            return Detection(baseline=baseline)
    detection = Detection(baseline=baseline).combine(
        confirm_by_repair(replace(diagnosis, baseline=baseline), faults, trial)
    )
    if any(fault.cause == "accumulation" and fault.status == "rejected" for fault in detection.faults):
        # The floor has these products exact, but a wide accumulator still has rounded operands.
        case, others = diagnosis.case, [fault for fault in faults if fault.cause != "accumulation"]
        mode = case.mode._replace(chain=None)
        outputs = (create_repaired_interpreter(case.plan, feeds, mode, others).run() for feeds in case.samples)
        return replace(detection, baseline=baseline.add_noise_samples(outputs))
    return detection


def detect_resampled_rounding(diagnosis: Diagnosis) -> Detection | None:
    """The emulator saw one of many outcomes of the roundings. Another may be as large, or flip a decision."""
    trial = diagnosis.residual
    assert trial is not None
    baseline, sample, analyses = add_noise_samples(diagnosis, trial)
    if not analyses or any(fault.repairs for fault in diagnosis.confirmed_faults):
        return Detection(baseline=baseline)
    prediction = diagnosis.prediction
    if not trial.target.runs_new_models:
        outputs = (
            analyses[0].emulated_outputs if i == sample else o for i, o in enumerate(prediction.emulated_outputs)
        )
        prediction = replace(prediction, emulated_outputs=Spool(outputs))
    detection = Detection(baseline=baseline, prediction=prediction)
    faults = [fault for fault in analyses[0].faults if fault.overrides]
    return detection.combine(confirm_by_repair(merge_detection(diagnosis, detection), faults, trial))


def add_noise_samples(diagnosis: Diagnosis, trial: Trial) -> tuple[Baseline, int, list[SampleAnalysis]]:
    """Stops at the first sample that stays off. Returns its index, and the runs whose flipped decisions explain it."""
    baseline, ratios = diagnosis.baseline, diagnosis.score(trial).error_ratios
    for sample in sorted((i for i, ratio in enumerate(ratios) if ratio > 1), key=lambda i: -ratios[i]):
        baseline, analyses = resample_rounding(
            diagnosis.case, diagnosis.prediction, baseline, sample, trial.outputs[sample]
        )
        if not baseline.noise_floors[sample].is_within_noise(trial.outputs[sample], baseline.fp32_outputs[sample]):
            return baseline, sample, analyses if analyses and _is_near_ties(baseline, trial, sample) else []
    return baseline, 0, []


def _is_near_ties(baseline: Baseline, trial: Trial, sample: int) -> bool:
    return baseline.noise_floors[sample].is_explained_by_near_ties(trial.outputs[sample], baseline.fp32_outputs[sample])

"""The order of hypotheses: is the reference right, is the difference real, and which fault accounts for it?"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from whydiff.analysis.baseline import Baseline
from whydiff.analysis.case import Case
from whydiff.analysis.prediction import Prediction, predict
from whydiff.diagnosis.detectors.arbitration import check_operator_implementations
from whydiff.diagnosis.detectors.assumptions import check_emulation_limits, check_tf32_assumption
from whydiff.diagnosis.detectors.conditioning import detect_ill_conditioned_faults, detect_ill_conditioning
from whydiff.diagnosis.detectors.dynamic_quantization import check_dynamic_quantization
from whydiff.diagnosis.detectors.export import check_frozen_values, check_training_mode, explain_run_failure
from whydiff.diagnosis.detectors.failures import detect_crash, explain_refusal
from whydiff.diagnosis.detectors.harness import detect_harness_mistake
from whydiff.diagnosis.detectors.insufficient_precision import detect_exceeded_tolerance, detect_insufficient_precision
from whydiff.diagnosis.detectors.nondeterminism import check_random_outputs, detect_nondeterminism
from whydiff.diagnosis.detectors.references import check_given_reference
from whydiff.diagnosis.detectors.rounding import (
    accept_rounding,
    accept_within_tolerance,
    detect_predicted_faults,
    detect_resampled_rounding,
)
from whydiff.diagnosis.detectors.runtime_bugs import detect_runtime_bugs
from whydiff.diagnosis.detectors.saturation import detect_int8_saturation
from whydiff.diagnosis.detectors.skipped_quantizers import detect_skipped_quantizers
from whydiff.diagnosis.detectors.uncalibrated_int8 import detect_uncalibrated_int8
from whydiff.diagnosis.detectors.unclamped_constants import detect_unclamped_constants
from whydiff.diagnosis.detectors.undefined_reference import (
    check_generated_calibration,
    detect_lost_constants,
    detect_undefined_outputs,
)
from whydiff.diagnosis.detectors.unexplained import detect_unexplained
from whydiff.diagnosis.detectors.zero_points import detect_ignored_zero_points, detect_refused_zero_points
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, logger, merge_detection, run_trial
from whydiff.errors import ModelError
from whydiff.targets.process import run_while_waiting
from whydiff.targets.worker import ProgramTarget

Detector = Callable[[Diagnosis], Detection | None]

# These run in place of all others where the target gives no outputs.
FAILURE_DETECTORS: tuple[Detector, ...] = (detect_refused_zero_points, detect_crash)
# These all run, and may revise the baseline.
REFERENCE_CHECKS: tuple[Detector, ...] = (
    check_operator_implementations,
    check_tf32_assumption,
    check_random_outputs,
    check_emulation_limits,
    check_given_reference,
    check_training_mode,
    check_frozen_values,
    check_dynamic_quantization,
)
# These run in order while a residual remains.
DETECTORS: tuple[Detector, ...] = (
    accept_within_tolerance,
    detect_nondeterminism,
    detect_ignored_zero_points,
    detect_int8_saturation,
    detect_ill_conditioned_faults,
    detect_unclamped_constants,
    detect_harness_mistake,
    detect_skipped_quantizers,
    detect_uncalibrated_int8,
    detect_predicted_faults,
    accept_rounding,
    detect_ill_conditioning,
    detect_resampled_rounding,
    accept_rounding,
    detect_runtime_bugs,
    detect_unexplained,
)
# These all run last.
FINAL_CHECKS: tuple[Detector, ...] = (
    detect_lost_constants,
    detect_undefined_outputs,
    detect_insufficient_precision,
    detect_exceeded_tolerance,
    check_generated_calibration,
)


def diagnose(case: Case, timed: bool = False) -> Diagnosis:
    predict_once = functools.cache(lambda: predict(case))
    try:
        initial = _run_initial_trial(case, predict_once, timed)
        prediction, baseline = predict_once()
    except ModelError as error:
        raise explain_run_failure(case, error) from error.__cause__
    diagnosis = Diagnosis(case=case, prediction=prediction, baseline=baseline, initial=initial, residual=initial)
    if initial.failure is not None:
        diagnosis = _run_detectors(diagnosis, FAILURE_DETECTORS, needs_residual=True)
        if diagnosis.residual is not None:
            raise explain_refusal(case, initial.failure)
        return diagnosis
    diagnosis = _run_detectors(diagnosis, REFERENCE_CHECKS)
    diagnosis = _run_detectors(diagnosis, DETECTORS, needs_residual=True)
    return _run_detectors(diagnosis, FINAL_CHECKS)


def _run_detectors(diagnosis: Diagnosis, detectors: Sequence[Detector], needs_residual: bool = False) -> Diagnosis:
    for detect in detectors:
        if needs_residual and diagnosis.residual is None:
            break
        logger.debug("%s", detect.__name__)
        if detection := detect(diagnosis):
            diagnosis = merge_detection(diagnosis, detection)
            faults = ", ".join(f"{fault.cause} ({fault.status})" for fault in detection.faults) or "no fault"
            logger.debug(
                "  result: %s; %s remains unexplained", faults, "an error" if diagnosis.residual else "nothing"
            )
    return diagnosis


def _run_initial_trial(case: Case, predict_once: Callable[[], tuple[Prediction, Baseline]], timed: bool) -> Trial:
    """The emulator works while the target builds, unless that would disturb a timing."""
    if not case.target.is_real_runtime and not case.target.arithmetic.uncalibrated_int8:
        outputs = predict_once()[0].emulated_outputs
        return Trial(model=case.model, target=case.target, samples=case.samples, outputs=outputs)
    if timed or not isinstance(case.target, ProgramTarget):
        predict_once()
    with run_while_waiting(predict_once):
        return run_trial(case, "Building", case.model, case.target, timed=timed)

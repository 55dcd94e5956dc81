"""What is assumed about the target's arithmetic, and whether the outputs bear it out."""

import copy
from dataclasses import replace

from whydiff.analysis.prediction import predict
from whydiff.diagnosis.detectors.zero_points import format_zero_point_warning
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.emulator.interpreter import Interpreter
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.error_patterns import is_pattern_confirmed, is_pattern_rejected
from whydiff.metrics.formats import BF16, FP16, TF32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.residual_tests import MIN_STABLE_SIZE
from whydiff.metrics.tolerance import MAX_MATCH_ERROR

# Of the emulated TF32 error. A smaller error is TF32's only if it follows the emulated pattern.
MIN_TF32_FRACTION = 0.25


def check_tf32_assumption(diagnosis: Diagnosis) -> Detection | None:
    """For a target of unknown arithmetic, TF32 holds only if the error has the emulated size and pattern."""
    case = diagnosis.case
    if not case.target.assumes_tf32 or diagnosis.baseline.formats != {TF32}:
        return reject("TF32 is known, or is not the only format that rounds")
    if any(_may_be_tf32(diagnosis, sample) for sample in range(len(case.samples))):
        return reject("the error is consistent with TF32")
    target = copy.copy(case.target)
    target.arithmetic, target.settings = replace(target.arithmetic, tf32=False), {"TF32": "off"}
    prediction, baseline = predict(case := replace(case, target=target))
    note = (
        "The error lacks the size or the pattern of TF32, so the target is held to fp32. If it does use TF32, say so "
        "with --trtexec."
    )
    notes = [] if baseline.score(diagnosis.initial.outputs).is_within_noise else [note]
    residual = diagnosis.residual and replace(diagnosis.residual, target=target)
    return Detection(case=case, prediction=prediction, baseline=baseline, notes=notes, residual=residual)


def check_emulation_limits(diagnosis: Diagnosis) -> Detection | None:
    case, arithmetic, notes = diagnosis.case, diagnosis.case.target.arithmetic, list(diagnosis.prediction.notes)
    if not case.target.is_real_runtime:
        notes += filter(None, [format_zero_point_warning(case)])
        if not (arithmetic.obeys_types or arithmetic.may_narrow_to) and diagnosis.baseline.formats & {FP16, BF16}:
            notes.append(
                "The file's 16-bit types were emulated, as TensorRT 11 obeys them. With these flags TensorRT 8 and 10 "
                "compute in fp32, where faults of 16-bit arithmetic do not show."
            )
    return Detection(notes=notes) if notes else None


def _may_be_tf32(diagnosis: Diagnosis, sample: int) -> bool:
    case, noise_floor = diagnosis.case, diagnosis.baseline.noise_floors[sample]
    actual, expected = diagnosis.initial.outputs[sample], diagnosis.baseline.fp32_outputs[sample]
    emulated, deviations = diagnosis.prediction.emulated_outputs[sample], noise_floor.measure(actual, expected)
    error, floor = get_max_error(deviations), get_max_error(noise_floor.measure(emulated, expected))
    if error <= MAX_MATCH_ERROR:
        return False
    if (
        sum(deviation.size for deviation in deviations.values()) >= MIN_STABLE_SIZE
        and error < MIN_TF32_FRACTION * floor
    ):
        if is_pattern_confirmed(noise_floor, actual, emulated, expected):
            return True
    elif error > NOISE_MARGIN * floor or not is_pattern_rejected(noise_floor, actual, emulated, expected):
        return True
    truncated = Interpreter(case.plan, case.samples[sample], case.mode._replace(truncating=True)).run()
    return is_pattern_confirmed(noise_floor, actual, truncated, expected)

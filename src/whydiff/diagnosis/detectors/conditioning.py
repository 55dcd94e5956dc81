"""Inputs on which the reference itself is unstable."""

import math

from whydiff.analysis.fault import Fault
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import Step
from whydiff.formatting import format_number
from whydiff.metrics.deviation import get_max_error, measure_error
from whydiff.metrics.limits import MAX_USABLE_ERROR
from whydiff.metrics.noise_floor import FP32_RESOLUTION
from whydiff.records import Measurements

# Relative L2 error. A reference that moves this much under fp32's own rounding cannot judge a runtime.
MIN_UNSTABLE_ERROR = 0.02
# The instability accounts for a difference of up to this many times its size, since it varies widely between samples.
MAX_INSTABILITY_RATIO = 30


class UnstableReference(Measurements):
    step: Step
    error: float

    def format_detail(self) -> str:
        return (
            f"On these inputs the reference is unstable, from {self.step.name} ({self.step.op}) on, so no runtime "
            "can be judged by them. Try realistic inputs, with true lengths and masks."
        )

    def format_proof(self) -> str:
        return f"changes in fp32's last bits move the reference by {format_number(self.error)}."


def detect_ill_conditioned_faults(diagnosis: Diagnosis) -> Detection | None:
    """An unstable reference makes any rounding look like a fault, so it is ruled out before faults are confirmed."""
    score = diagnosis.score(diagnosis.initial)
    faults = diagnosis.prediction.faults
    # Instability does not account for corrupted rows, where the target is known to have them.
    is_corrupted = math.isinf(score.error) or not diagnosis.case.target.is_real_runtime
    certain = [fault for fault in faults if fault.corrupts_rows and is_corrupted]
    stays_unusable = certain and diagnosis.baseline.get_floor(score.sample) > MAX_USABLE_ERROR
    if score.is_within_noise or (all(fault.corrupts_rows for fault in faults) and not stays_unusable):
        return reject("no fault depends on amplified rounding")
    unstable = measure_conditioning(diagnosis, score.sample, score.error)
    return unstable and Detection(faults=certain).combine(unstable)


def detect_ill_conditioning(diagnosis: Diagnosis) -> Detection | None:
    assert diagnosis.residual is not None
    if (score := diagnosis.score(diagnosis.residual)).error <= MIN_UNSTABLE_ERROR / MAX_INSTABILITY_RATIO:
        return reject("the error of %.2g is too small", score.error)
    return measure_conditioning(diagnosis, score.sample, diagnosis.score(diagnosis.initial).error)


def measure_conditioning(diagnosis: Diagnosis, sample: int, difference: float) -> Detection | None:
    """Perturbs every result of the reference in its last bits, and tests whether that accounts for `difference`."""
    if any(fault.cause == "ill-conditioned" for fault in diagnosis.faults):
        return Detection(residual=None)
    case = diagnosis.case
    case.start_stage("Testing the reference's stability")
    feeds = case.samples[sample]
    reference, perturbed = (
        Interpreter(case.plan, feeds, is_reference=True),
        Interpreter(case.plan, feeds, Mode(dither=1)),
    )
    errors: dict[object, float] = {}
    max_gain, amplifier = 0.0, None
    for step in run_lockstep(reference, perturbed):
        # A flipped tie is a discontinuity, which has its own detector.
        for value in step.outputs if step.is_discontinuous or step.produces_codes else ():
            perturbed.set_value(value, reference[value])
        error = max(measure_error(perturbed[value], reference[value]) for value in step.outputs)
        inherited = max([FP32_RESOLUTION, *(errors.get(value, 0.0) for value in step.inputs)])
        errors.update(dict.fromkeys(step.outputs, error))
        if (gain := min(error, 1.0) / inherited) > 2 * max_gain:
            max_gain, amplifier = gain, step
    error = get_max_error(
        diagnosis.baseline.noise_floors[sample].measure(perturbed.get_outputs(), reference.get_outputs())
    )
    if error < max(MIN_UNSTABLE_ERROR, min(difference, 1.0) / MAX_INSTABILITY_RATIO) or amplifier is None:
        return reject("perturbing the reference moves it by only %.2g", error)
    measurements = UnstableReference(step=amplifier, error=error)
    fault = Fault(cause="ill-conditioned", measurements=measurements, nodes=(amplifier.name,), blocks_repair=True)
    return Detection(faults=[fault], residual=None)

"""A target that gives no outputs: it refuses the model, crashes or hangs."""

from whydiff.analysis.case import Case
from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.detectors.zero_points import format_zero_point_warning
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.errors import TargetCrashedError, TargetError, TargetFailedError
from whydiff.records import Measurements


class Crash(Measurements):
    message: str

    def format_title(self) -> str:
        return "the target crashed or hung"

    def format_detail(self) -> str:
        return self.message

    def format_proof(self) -> str:
        return "the reference runs the same model on the same inputs."


def detect_crash(diagnosis: Diagnosis) -> Detection | None:
    if not isinstance(failure := diagnosis.initial.failure, TargetCrashedError):
        return reject("the target ended by itself")
    fault = Fault(cause="runtime-bug", measurements=Crash(message=str(failure)), blocks_repair=True)
    return Detection(faults=[confirm_by_observation(fault)], residual=None)


def explain_refusal(case: Case, refusal: TargetError) -> TargetError:
    """The error to raise for a refusal that no detector explains."""
    if isinstance(refusal, TargetFailedError) and case.target.arithmetic.narrow_accumulators:
        if warning := format_zero_point_warning(case):
            return TargetFailedError(f"{refusal}\nA possible cause: {warning}")
    return refusal

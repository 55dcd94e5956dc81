"""A difference that no hypothesis accounts for: what was ruled out, and what is left."""

from whydiff.analysis.fault import TOTAL_LOSS_ERROR, Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.state import Detection, Diagnosis
from whydiff.formatting import format_number
from whydiff.records import Measurements


class Unexplained(Measurements):
    error: float
    floor: float
    is_after_repairs: bool
    can_build: bool
    rejections: tuple[Measurements, ...]

    def format_detail(self) -> str:
        sentences = ["The difference is real: emulated rounding and overflow do not account for it."]
        sentences += [rejection.format_detail() for rejection in self.rejections]
        if self.can_build:
            sentences.append("Still possible: a runtime bug that disappears when inner tensors are inspected.")
        else:
            candidates = [
                "a runtime bug",
                "build flags other than those given",
                "other preprocessing, or two mistakes at once",
                "a stale engine or cache with other weights",
            ]
            # Other weights leave nothing of the outputs, and other flags change them little.
            ordered = reversed(candidates) if self.error > TOTAL_LOSS_ERROR else candidates
            sentences += [
                f"Still possible: {'; '.join(ordered)}.",
                "With a target that can build other models (tensorrt, command:), whydiff can inspect inner tensors.",
            ]
        return " ".join(filter(None, sentences))

    def format_proof(self) -> str:
        when = " after the repairs" * self.is_after_repairs
        return f"the error is {format_number(self.error)}{when}, against a floor of {format_number(self.floor)}."


def detect_unexplained(diagnosis: Diagnosis) -> Detection | None:
    assert diagnosis.residual is not None
    score, can_build = diagnosis.score(diagnosis.residual), diagnosis.residual.target.runs_new_models
    measurements = Unexplained(
        error=score.error,
        floor=diagnosis.baseline.get_floor(score.sample),
        is_after_repairs=diagnosis.residual.outputs is not diagnosis.initial.outputs,
        can_build=can_build,
        rejections=diagnosis.rejections,
    )
    fault = Fault(cause="unexplained", measurements=measurements, blocks_repair=not can_build)
    return Detection(faults=[confirm_by_observation(fault)], residual=None)

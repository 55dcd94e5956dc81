"""Turns the best fit into a fault, or into a record of what was ruled out."""

from collections.abc import Sequence

from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_reproduction
from whydiff.diagnosis.detectors.harness.mistake import Fit
from whydiff.diagnosis.detectors.harness.probe import probe_harness
from whydiff.diagnosis.detectors.harness.search import MistakeSearch
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.formatting import format_number
from whydiff.records import Measurements, MistakeKind
from whydiff.tensors import Feeds


class HarnessMistake(Measurements):
    kind: MistakeKind
    side: str
    detail: str

    def format_title(self) -> str:
        return f"{'an' if self.kind[0] in 'aeiou' else 'a'} {self.kind} mistake around the {self.side}"

    def format_detail(self) -> str:
        return f"{self.detail}."


class RejectedMistakes(Measurements):
    kinds: tuple[MistakeKind, ...]
    # Those of `kinds` that match outputs which hold too little information to confirm them.
    unconfirmed_kinds: tuple[MistakeKind, ...]
    # False where the budget of passes ended the search.
    is_complete: bool
    # The closest mistake, if one removes most of the error.
    closest: str | None = None
    error: float = 0.0
    # A runtime bug that reproduces the outputs as `closest` does.
    alternative: str | None = None

    def format_detail(self) -> str:
        extent = "" if self.is_complete else " (only the likeliest of each, to bound the cost)"
        sentences = [f"Harness mistakes that were tried{extent}: {', '.join(self.kinds)}."] * bool(self.kinds)
        if self.unconfirmed_kinds:
            kinds = ", ".join(self.unconfirmed_kinds)
            sentences.append(f"The outputs are too few or too saturated to confirm those that match: {kinds}.")
        if self.closest:
            doubt = f"so would {self.alternative}" if self.alternative else "rounding does not account for the rest"
            sentences.append(f"One reproduces the outputs to {format_number(self.error)}, but {doubt}: {self.closest}.")
        return " ".join(sentences)


def detect_harness_mistake(diagnosis: Diagnosis) -> Detection | None:
    trial, prediction, score = diagnosis.initial, diagnosis.prediction, diagnosis.score(diagnosis.initial)
    if not trial.target.has_harness or score.is_within_noise:
        return reject("whydiff feeds the target itself, or the outputs are within noise")
    if prediction.faults and diagnosis.baseline.compare(trial.outputs, prediction.emulated_outputs).is_within_noise:
        return reject("the emulator predicts these outputs")
    search = MistakeSearch(diagnosis, trial.outputs, score.sample)
    if fit := search.find_best_fit():
        persists = probe_harness(diagnosis, fit.mistake, score.sample)
        if persists is False:
            return reject("the harness passes the tensors of a model without operators unchanged")
        if persists or not fit.mistake.alternative:
            return Detection(faults=[_create_fault(fit, "target")], residual=None)
    closest = fit or next(iter(search.rank_fits()), None)
    rejection = RejectedMistakes(
        kinds=tuple(search.tried_kinds),
        unconfirmed_kinds=tuple(search.unconfirmed_kinds),
        is_complete=search.is_complete,
        closest=closest.mistake.detail if closest else None,
        error=closest.error if closest else 0.0,
        alternative=fit.mistake.alternative if fit else None,
    )
    return Detection(rejections=[rejection])


def find_mistake(diagnosis: Diagnosis, outputs: Sequence[Feeds], sample: int, side: str = "target") -> Fault | None:
    fit = MistakeSearch(diagnosis, outputs, sample).find_best_fit()
    return _create_fault(fit, side) if fit and not fit.mistake.alternative else None


def _create_fault(fit: Fit, side: str) -> Fault:
    measurements = HarnessMistake(kind=fit.mistake.kind, side=side, detail=fit.mistake.detail)
    fault = Fault(cause="harness", measurements=measurements, mistake=fit.mistake.kind, blocks_repair=True)
    return confirm_by_reproduction(fault, fit.error, side)

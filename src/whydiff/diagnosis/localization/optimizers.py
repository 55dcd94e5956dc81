"""Which of a runtime's graph optimizers makes it wrong."""

from __future__ import annotations

from whydiff.diagnosis.state import Diagnosis, Trial, run_trial
from whydiff.search import minimize_subset
from whydiff.targets.protocol import Target
from whydiff.transforms.repair import Repair

MAX_OPTIMIZER_TRIALS = 24


def find_faulty_optimizers(diagnosis: Diagnosis, trial: Trial) -> tuple[tuple[str, ...], Repair] | None:
    """Their names, if they can be told apart, and the setting that turns them off. None if they are not at fault."""
    case, target = diagnosis.case, trial.target

    def passes_on_target(other: Target) -> bool:
        return diagnosis.score(run_trial(case, "Disabling optimizers", trial.model, other)).is_within_noise

    if (
        (unoptimized := target.adjust("no-optimizers")) is None
        or trial.samples is not case.samples
        or not passes_on_target(unoptimized)
    ):
        return None
    names = target.list_optimizers()
    if not names or not passes_on_target(target.disable_optimizers(names)):
        return (), Repair(kind="setting", target_settings=(lambda other: other.adjust("no-optimizers"),))
    faulty = minimize_subset(
        names, lambda names: passes_on_target(target.disable_optimizers(names)), MAX_OPTIMIZER_TRIALS
    )
    return tuple(faulty), Repair(kind="setting", target_settings=(lambda other: other.disable_optimizers(faulty),))

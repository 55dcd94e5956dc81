"""From a diagnosis to a written model: the first repair that passes on the target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from whydiff.analysis.fault import Fault
from whydiff.analysis.prediction import count_held_out
from whydiff.diagnosis.driver import diagnose
from whydiff.diagnosis.state import Diagnosis
from whydiff.errors import TargetError
from whydiff.graph.saving import save_model
from whydiff.records import Record
from whydiff.repair.verification import VerifiedRepair, generate_verified_repairs, list_repairable_faults


class FixResult(Record):
    repair: VerifiedRepair
    passed: bool
    # None where nothing was written.
    path: Path | None
    # Where the check failed: the diagnosis of the nearest repair.
    remaining: Diagnosis | None
    refusals: Sequence[TargetError]


def list_blocking_faults(diagnosis: Diagnosis) -> list[Fault]:
    return [fault for fault in diagnosis.confirmed_faults if fault.blocks_repair]


def can_fix(diagnosis: Diagnosis) -> bool:
    return not list_blocking_faults(diagnosis) and any(fault.repairs for fault in diagnosis.confirmed_faults)


def fix_model(diagnosis: Diagnosis, output: Path) -> FixResult:
    """A sound model stays as it is unless a repair passes. A faulty one is written with the nearest repair."""
    is_blocked, refusals = bool(list_blocking_faults(diagnosis)), []
    held_out_count = count_held_out(len(diagnosis.case.samples))
    best = unchanged = VerifiedRepair(
        trial=diagnosis.initial, score=diagnosis.reported_score, held_out_count=held_out_count
    )
    faults = list_repairable_faults(diagnosis)
    for repair in () if is_blocked and not faults else generate_verified_repairs(diagnosis, faults):
        if repair.trial.failure and repair.trial is not diagnosis.initial:
            refusals.append(repair.trial.failure)
        elif is_blocked or (repair.is_acceptable if diagnosis.confirmed_faults else repair.score.is_acceptable):
            best = repair
            break
        elif diagnosis.confirmed_faults and (best is unchanged or repair.score.error < best.score.error):
            best = repair
    is_unchanged = best.trial is diagnosis.initial
    passed = not diagnosis.confirmed_faults or (not is_unchanged and not is_blocked and best.is_acceptable)
    if is_written := passed or bool(best.edits):
        diagnosis.case.progress("Writing", None)
        save_model(best.trial.model, output)
    remaining = None
    if not passed and not is_blocked and (is_unchanged or not best.score.is_acceptable):
        case = replace(diagnosis.case, model=best.trial.model, target=best.trial.target)
        remaining = diagnosis if best.trial.model is diagnosis.initial.model else diagnose(case)
    return FixResult(
        repair=best, passed=passed, path=output if is_written else None, remaining=remaining, refusals=refusals
    )

"""Several targets on identical inputs. Each is diagnosed on its own, and then every pair is judged."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from whydiff.analysis.baseline import Score
from whydiff.analysis.case import Case
from whydiff.diagnosis.detectors.insufficient_precision import explain_tolerance_failure
from whydiff.diagnosis.driver import diagnose
from whydiff.diagnosis.state import Diagnosis, merge_detection
from whydiff.graph.editing import NameGenerator
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.tolerance import decide_verdict
from whydiff.records import Record, Verdict


class PairResult(Record):
    first: str
    second: str
    verdict: Verdict
    score: Score
    floor: float
    has_failed: bool


def compare_targets(cases: Sequence[Case]) -> tuple[dict[str, Diagnosis], list[PairResult]]:
    """Each target's diagnosis under a unique name, and the pairs."""
    names = NameGenerator()
    diagnoses = {names.create_name(case.target.name): diagnose(case) for case in cases}
    pairs = [_compare_pair(diagnoses, *names) for names in itertools.combinations(diagnoses, 2)]
    for pair in (pair for pair in pairs if pair.verdict == "diverges"):
        if not (diagnoses[pair.first].confirmed_faults or diagnoses[pair.second].confirmed_faults):
            name = max(pair.first, pair.second, key=lambda name: diagnoses[name].reported_score.error)
            diagnoses[name] = merge_detection(diagnoses[name], explain_tolerance_failure(diagnoses[name]))
    return diagnoses, pairs


def _compare_pair(diagnoses: Mapping[str, Diagnosis], first_name: str, second_name: str) -> PairResult:
    first, second = diagnoses[first_name], diagnoses[second_name]
    noise_floors = tuple(map(NoiseFloor.merge, first.baseline.noise_floors, second.baseline.noise_floors))
    baseline = replace(first.baseline, noise_floors=noise_floors)
    score = baseline.compare(first.initial.outputs, second.initial.outputs)
    has_failed = bool(first.initial.failure or second.initial.failure)
    is_within_noise = score.is_within_noise or not (first.confirmed_faults or second.confirmed_faults)
    verdict = "diverges" if has_failed else decide_verdict(score.error, is_within_noise, score.meets_tolerance)
    floor = baseline.get_floor(score.sample)
    return PairResult(
        first=first_name, second=second_name, verdict=verdict, score=score, floor=floor, has_failed=has_failed
    )

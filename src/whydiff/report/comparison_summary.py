"""The result of `compare`, as the report holds it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from whydiff.diagnosis.comparison import PairResult
from whydiff.diagnosis.state import Diagnosis
from whydiff.metrics.formats import format_names
from whydiff.metrics.statistics import flatten_sequence
from whydiff.report.assembly import list_notes
from whydiff.report.findings import create_findings
from whydiff.report.results import Comparison, Pair

TF32_SWITCHES = (
    'To turn TF32 off: --noTF32 for trtexec, "use_tf32": "0" for ONNX Runtime\'s CUDA provider, and '
    "NVIDIA_TF32_OVERRIDE=0 for its TensorRT provider. Polygraphy leaves TF32 off unless it is given --tf32."
)


def summarize_comparison(diagnoses: Mapping[str, Diagnosis], results: Sequence[PairResult]) -> dict[str, Any]:
    """The fields of a report in which a comparison differs from the first target's diagnosis."""
    pairs = tuple(_create_pair(diagnoses, result) for result in results)
    diverging = {name for pair in pairs if pair.verdict == "diverges" for name in (pair.first, pair.second)}
    findings, notes = [], []
    for name, diagnosis in diagnoses.items():
        for finding in create_findings(diagnosis.case.plan, diagnosis.confirmed_faults):
            if name in diverging:
                findings.append(replace(finding, headline=f"{name}: {finding.headline}"))
            else:
                notes.append(f"{name} agrees with the others, but not with the reference: {finding.headline}.")
    all_settings = [diagnosis.case.target.settings for diagnosis in diagnoses.values()]
    settings = {key: tuple(other.get(key, "-") for other in all_settings) for keys in all_settings for key in keys}
    settings = {key: values for key, values in settings.items() if len(set(values)) > 1}
    rounds_differently = "TF32" in settings and not findings and any(pair.verdict == "expected" for pair in pairs)
    notes += [TF32_SWITCHES] * (rounds_differently or any(finding.cause == "tf32" for finding in findings))
    # A note that does not hold for every target says which one it is about.
    target_notes = {name: list_notes(diagnosis) for name, diagnosis in diagnoses.items()}
    common = [
        note for note in next(iter(target_notes.values())) if all(note in other for other in target_notes.values())
    ]
    notes += [f"{name}: {note}" for name in diagnoses for note in target_notes[name] if note not in common]
    furthest = max(pairs, key=lambda pair: (pair.verdict == "diverges", pair.verdict == "expected", pair.error))
    return {
        **{name: getattr(furthest, name) for name in ("verdict", "evidence", "error", "floor")},
        "target": ", ".join(diagnoses),
        "formats": format_names({format for diagnosis in diagnoses.values() for format in diagnosis.baseline.formats}),
        "findings": tuple(findings),
        "notes": (*notes, *common),
        "comparison": Comparison(tuple(diagnoses), pairs, settings),
        "outputs": (),
        "profile": (),
        "predicted_error": None,
    }


def _create_pair(diagnoses: Mapping[str, Diagnosis], result: PairResult) -> Pair:
    first, second, score = diagnoses[result.first].case, diagnoses[result.second].case, result.score
    shapes = {
        name: "x".join(map(str, np.shape(flatten_sequence(a)))) for name, a in first.samples[score.sample].items()
    }
    return Pair(
        first=result.first,
        second=result.second,
        verdict=result.verdict,
        evidence="observed" if first.target.is_real_runtime and second.target.is_real_runtime else "predicted",
        error=math.inf if result.has_failed else score.error,
        floor=result.floor,
        max_abs_error=max((deviation.max_abs for deviation in score.deviations[score.sample].values()), default=0.0),
        shapes=",".join(f"{name}:{shape or 'scalar'}" for name, shape in shapes.items()),
    )

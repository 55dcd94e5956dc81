"""From a finished diagnosis to a report."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import onnx
import onnxruntime

from whydiff.diagnosis.state import Diagnosis
from whydiff.formatting import format_count, format_number
from whydiff.graph.editing import is_added
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import Deviation
from whydiff.metrics.formats import HALF_FORMATS, TF32, format_names
from whydiff.metrics.summaries import ProfilePoint
from whydiff.metrics.tolerance import MAX_MATCH_ERROR, decide_verdict
from whydiff.report.findings import create_findings, format_status_notes
from whydiff.report.model import BuildCost, Report
from whydiff.report.results import OutputResult
from whydiff.targets.protocol import Target
from whydiff.transforms.repair import disable_tf32
from whydiff.version import __version__

MAX_PROFILE_POINTS = 1000


def measure_cost(targets: Sequence[Target], seconds: float) -> BuildCost:
    return BuildCost(sum(t.cost.builds for t in targets), sum(t.cost.cached for t in targets), round(seconds, 2))


def assemble_report(diagnosis: Diagnosis, **fields: Any) -> Report:
    """`fields` give what the diagnosis does not know, and take precedence over what it does."""
    case, score, has_failed = diagnosis.case, diagnosis.reported_score, diagnosis.initial.failure is not None
    findings, output_names = (
        create_findings(case.plan, diagnosis.confirmed_faults),
        map(get_name, case.model.graph.outputs),
    )
    defaults: dict[str, Any] = {
        "verdict": diagnosis.verdict,
        "evidence": "observed" if case.target.is_real_runtime else "predicted",
        "target": case.target.name,
        "reference": case.reference.description,
        "inputs": case.samples.description,
        "error": score.error,
        "floor": diagnosis.baseline.get_floor(score.sample),
        "formats": format_names(diagnosis.baseline.formats),
        "findings": tuple(findings),
        "notes": list_notes(diagnosis),
        "outputs": () if has_failed else tuple(_list_outputs(diagnosis)),
        "unchecked_outputs": tuple(name for name in output_names if any(name not in d for d in score.deviations)),
        "predicted_error": diagnosis.prediction.error,
        "pass_mark": str(case.tolerance) or None,
        "profile": _sample_profile(diagnosis, {name for finding in findings for name in finding.nodes}),
        "versions": {
            "whydiff": __version__,
            "onnx": onnx.__version__,
            "onnxruntime": onnxruntime.__version__,
            "target": case.target.name,
        },
    }
    return Report(**defaults | fields)


def list_notes(diagnosis: Diagnosis) -> tuple[str, ...]:
    notes = (*diagnosis.notes, *format_status_notes(diagnosis), *diagnosis.case.notes, *_format_notes(diagnosis))
    return tuple(dict.fromkeys(notes))


def _format_notes(diagnosis: Diagnosis) -> Iterator[str]:
    case, statistics = diagnosis.case, diagnosis.prediction.statistics
    if narrow := [HALF_FORMATS[dtype] for dtype in case.target.arithmetic.may_narrow_to]:
        yield (
            "With weak typing the runtime picks layer types, so its error lies between fp32's and that of "
            f"{format_names(narrow)}. With every layer in {narrow[0].name}, "
            f"{format_number(diagnosis.prediction.error)} is predicted."
        )
    if diagnosis.verdict == "expected" and diagnosis.baseline.formats == {TF32}:
        target = disable_tf32(case.target)
        yield f"TF32 explains the difference. To turn it off: {target.advice if target else 'trtexec --noTF32'}."
    if any(step.op == "DequantizeLinear" and not step.quantizes for step in case.plan.steps.values()):
        yield "Without the fp32 source as --reference, the quantization of weights goes unmeasured."
    if statistics.harmless_overflows and diagnosis.initial.failure is None:
        node, absorber = next(iter(statistics.harmless_overflows.items()))
        count = format_count(len(statistics.harmless_overflows), "harmless overflow")
        yield f"Predicted: {count}. The first is at {node}, and {absorber} absorbs it."
    ranking = [name for name, ties in statistics.near_ties.items() if ties]
    if ranking and not diagnosis.confirmed_faults and diagnosis.reported_score.error > MAX_MATCH_ERROR:
        yield f"{ranking[0]} orders near-ties, so a mere change in their order is not counted."


def _list_outputs(diagnosis: Diagnosis) -> Iterator[OutputResult]:
    score = diagnosis.reported_score
    failing = {name for _, name in score.violations}
    for name in dict.fromkeys(name for deviations in score.deviations for name in deviations):
        by_sample = {index: deviations[name] for index, deviations in enumerate(score.deviations) if name in deviations}
        sample, deviation = max(by_sample.items(), key=lambda item: (item[1].error_ratio > 1, item[1].error))
        meets_tolerance = None if score.meets_tolerance is None else name not in failing
        yield OutputResult(
            name=name,
            verdict=decide_verdict(deviation.error, deviation.error_ratio <= 1, meets_tolerance),
            sample=sample,
            error=deviation.error,
            floor=diagnosis.baseline.noise_floors[sample].floors.get(name, Deviation()).error,
            worst_row_error=deviation.max_row_error,
            max_abs_error=deviation.max_abs,
            cosine=deviation.cosine,
            mismatch=deviation.mismatch,
        )


def _sample_profile(diagnosis: Diagnosis, culprits: Container[str]) -> tuple[ProfilePoint, ...]:
    steps = diagnosis.case.plan.steps
    points = [point for point in diagnosis.prediction.statistics.profile if not is_added(steps[point.node].node)]
    batches = itertools.batched(points, math.ceil(len(points) / MAX_PROFILE_POINTS) or 1)
    return tuple(max(batch, key=lambda point: (point.node in culprits, point.error)) for batch in batches)

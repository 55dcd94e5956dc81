"""The result of `fix`, as the report holds it."""

from collections.abc import Iterator

import onnx_ir as ir

from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.plan import ExecutionPlan
from whydiff.formatting import format_count, format_number
from whydiff.graph import constants
from whydiff.graph.ops import is_arithmetic, iterate_nodes
from whydiff.repair.fixing import FixResult, list_blocking_faults
from whydiff.repair.stress_test import StressResult
from whydiff.repair.upstream_regions import list_instabilities
from whydiff.report.findings import create_findings, get_norm_name
from whydiff.report.results import Change, ConstantChange, DerivedCheck, Fix, LengthRange
from whydiff.transforms.repair import Edit


def summarize_fix(diagnosis: Diagnosis, result: FixResult) -> Fix:
    case, trial, score = diagnosis.case, result.repair.trial, result.repair.score
    changes = [Change("setting", (), f"The build needs {trial.target.advice}.")] * bool(trial.target.advice)
    changes += [_create_change(case.plan, edit) for edit in result.repair.edits]
    return Fix(
        path=str(result.path or ""),
        passed=result.passed,
        evidence="observed" if trial.target.is_real_runtime else "predicted",
        changes=tuple(changes),
        error_before=diagnosis.reported_score.error,
        error_after=score.error,
        floor=diagnosis.baseline.get_floor(score.sample),
        widened_nodes=len(_find_fp32_nodes(trial.model) - _find_fp32_nodes(case.plan.model))
        if result.repair.edits
        else 0,
        samples=len(case.samples),
        unseen_samples=result.repair.held_out_count,
        latency_before_ms=diagnosis.initial.latency_ms,
        latency_after_ms=trial.latency_ms if changes else None,
        build_command=trial.target.format_build_command(result.path, case.samples) if result.path else "",
        remaining=() if result.passed else tuple(_list_remaining(diagnosis, result)),
        constants=tuple(ConstantChange(*change) for change in constants.list_changes(trial.model))
        if result.path
        else (),
        derived_check=_summarize_stress(result.repair.stress_result),
    )


def _summarize_stress(result: StressResult | None) -> DerivedCheck | None:
    if result is None or not (result.passed or result.failed or result.inconclusive_count):
        return None
    amplitudes = [1.0, *(derived.amplitude for derived in result.passed)]
    lengths = {axis: [size, *(d.lengths[axis] for d in result.passed)] for axis, size in result.sample_lengths.items()}
    return DerivedCheck(
        passed=len(result.passed),
        failed=len(result.failed),
        inconclusive=result.inconclusive_count,
        min_amplitude=min(amplitudes),
        max_amplitude=max(amplitudes),
        lengths=tuple(LengthRange(axis, min(sizes), max(sizes)) for axis, sizes in lengths.items()),
    )


def _create_change(plan: ExecutionPlan, edit: Edit) -> Change:
    noun = {"locations": "node"}.get(edit.measurements.repeat_noun, edit.measurements.repeat_noun.removesuffix("s"))
    if noun == "norm":
        noun = get_norm_name(plan.steps[edit.nodes[0]].node) or noun
    subject = f"{format_count(len(edit.nodes), noun)}, first" if len(edit.nodes) > 1 else f"The {noun}"
    return Change(edit.kind, edit.nodes, f"{subject} {edit.nodes[0]}: {edit.measurements.format_detail()}.")


def _find_fp32_nodes(model: ir.Model) -> set[str | None]:
    return {n.name for n in iterate_nodes(model.graph) if is_arithmetic(n) and n.outputs[0].dtype == ir.DataType.FLOAT}


def _list_remaining(diagnosis: Diagnosis, result: FixResult) -> Iterator[str]:
    faults, score = list_blocking_faults(diagnosis), result.repair.score
    for derived in result.repair.stress_result.failed if result.repair.stress_result else ():
        lengths = "".join(f", with {axis} = {size}" for axis, size in derived.lengths.items())
        yield f"A fault remains on a derived input of {derived.amplitude:g} times the sample's amplitude{lengths}."
    if result.repair.edits and list_instabilities(diagnosis):
        yield (
            "The repaired model was written, but its outputs cannot be verified element by element. On a runtime, its "
            "error may be as large as the reference's instability. Evaluate it with a metric of your task."
        )
    if result.remaining is not None:
        limit = (
            f"the tolerance ({diagnosis.case.tolerance})"
            if score.meets_tolerance is False
            else "the expected rounding error"
        )
        yield f"The error of {format_number(score.error)} still exceeds {limit}."
        diagnosis, faults = result.remaining, result.remaining.confirmed_faults
    yield from (f"{finding.headline}. {finding.detail}" for finding in create_findings(diagnosis.case.plan, faults))

"""The sentences and numbers that the terminal and the page share."""

import math
from dataclasses import dataclass
from typing import Literal

from whydiff.formatting import format_count, format_number
from whydiff.metrics.limits import MAX_USABLE_ERROR, NOISE_MARGIN
from whydiff.records import Verdict
from whydiff.report.model import Report
from whydiff.report.results import (
    Comparison,
    ConstantChange,
    DerivedCheck,
    Finding,
    Fix,
    OutputResult,
    Pair,
    Reproducer,
)

Tone = Literal["good", "fair", "bad"]
TONES: dict[Verdict, Tone] = {"match": "good", "expected": "fair", "diverges": "bad"}
OUTPUT_COLUMNS = ("output", "verdict", "error", "floor", "max row", "max abs", "cosine", "sample")
# Characters shown of a name, an input description and a list of names. Chosen for a terminal of 100 columns.
_MAX_NAME_LENGTH, _MAX_FACT_LENGTH, _MAX_LIST_LENGTH = 60, 120, 240


@dataclass(frozen=True)
class Headline:
    """The first line of a report."""

    label: str
    tone: Tone
    sentence: str


def escape_unprintable(text: str) -> str:
    """Escapes control characters, bidirectional overrides and surrogates."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def truncate_middle(text: str, length: int = _MAX_NAME_LENGTH) -> str:
    """Drops the middle of a long name, since paths and node names differ most at their ends."""
    text = escape_unprintable(text)
    if len(text) <= length:
        return text
    head = (length - 3) // 3
    return f"{text[:head]}...{text[len(text) - (length - 3 - head) :]}"


def format_omitted_count(count: int, noun: str) -> str:
    return f"... and {format_count(count, f'more {noun}')} in the JSON report"


def create_headline(report: Report) -> Headline:
    subject = f"{truncate_middle(report.model)} on {truncate_middle(report.target)}"
    outputs = sort_by_severity(report.outputs)[:1]
    mismatches = (f"{truncate_middle(output.name)}: {output.mismatch}" for output in outputs if output.mismatch)
    mismatch, metric, failed = next(mismatches, ""), _get_metric_name(report), report.verdict == "diverges"
    if reproducer := report.reproducer:
        sizes = f"{format_count(reproducer.nodes_before, 'node')} -> {reproducer.nodes_after:,}"
        return Headline("REDUCED", "good", f"{subject}: {sizes}, with {format_error(reproducer.error, metric)}")
    if fix := report.fix:
        label = "NOTHING TO FIX" if not fix.changes else "FIXED" if failed else "HEADROOM ADDED"
        if fix.changes:
            # `report.outputs` describe the model before the fix.
            before = format_error(fix.error_before, metric, mismatch)
            metric = "" if math.isfinite(fix.error_before) else metric
            result = f"{before} -> {_format_result(report, fix.error_after, fix.floor, metric, '', not fix.passed)}"
        else:
            result = _format_result(report, fix.error_after, fix.floor, metric, mismatch, not fix.passed)
        label, tone = (label, TONES["match"]) if fix.passed else ("NOT FIXED", TONES["diverges"])
    else:
        if report.comparison:
            subject = f"{truncate_middle(report.model)} on {format_count(len(report.comparison.targets), 'target')}"
            metric = f"largest pairwise {metric}"
        result = _format_result(report, report.error, report.floor, metric, mismatch, failed)
        label = {"fix": "NOT FIXED", "reduce": "NOT REDUCED"}.get(report.command, report.verdict.upper())
        tone = "bad" if report.command in ("fix", "reduce") else TONES[report.verdict]
    if report.unchecked_outputs:
        result += f". Not compared: {truncate_middle(', '.join(report.unchecked_outputs), _MAX_LIST_LENGTH)}"
    return Headline(label, tone, f"{subject}: {result}")


def _get_metric_name(report: Report) -> str:
    """An output of integers is recognised by having a nonzero error and no row error."""
    outputs = [output for output in report.outputs if output.error == report.error and 0 < output.error <= 1]
    return "fraction of differing elements" if outputs and not outputs[0].worst_row_error else "relative L2 error"


def format_error(error: float, metric: str = "", mismatch: str = "") -> str:
    if math.isfinite(error):
        return f"{metric} {format_number(error)}".lstrip()
    return f"in {mismatch}" if mismatch else "NaN, Inf or a wrong shape"


def _format_result(report: Report, error: float, floor: float, metric: str, mismatch: str, failed: bool) -> str:
    """The error, then the limit that it exceeded if `failed`, then the floor where that explains the verdict."""
    text = format_error(error, metric, mismatch)
    if not math.isfinite(error):
        return text
    # A finding also makes a report diverge, even where every output meets the tolerance.
    is_outside = report.fix or not report.outputs or any(output.verdict == "diverges" for output in report.outputs)
    if failed and report.pass_mark and is_outside:
        text += f", outside the tolerance ({truncate_middle(report.pass_mark)})"
    elif failed and not mismatch and min(error, floor) > MAX_USABLE_ERROR and error <= NOISE_MARGIN * floor:
        text += f", above the limit of {MAX_USABLE_ERROR} for usable outputs"
    if not math.isfinite(floor):
        text += ", where rounding alone gives NaN or Inf"
    elif not failed or error > NOISE_MARGIN * floor:
        text += f", where {f'{truncate_middle(report.formats)} rounding'.lstrip()} alone gives {format_number(floor)}"
    return f"{text}. In {mismatch}" if failed and mismatch else text


def format_cell(value: float) -> str:
    return format_number(value) if math.isfinite(value) else "inf"


def format_basis(report: Report) -> str:
    """Whether the error was observed or predicted, against what, and on which inputs."""
    if (report.fix or report).evidence == "observed":
        evidence = "Error observed, floor predicted."
    else:
        evidence = "Error and floor predicted, not observed."
    facts = (("Reference", report.reference), ("Inputs", report.inputs), ("Tolerance", report.pass_mark))
    sentences = (f"{name}: {truncate_middle(text, _MAX_FACT_LENGTH).rstrip('.')}." for name, text in facts if text)
    return " ".join([evidence, *sentences])


def format_proof(finding: Finding) -> str:
    return finding.evidence.capitalize() + (f": {finding.proof}" if finding.proof else ".")


def format_output_row(output: OutputResult) -> tuple[str, ...]:
    """The cells under OUTPUT_COLUMNS."""
    errors = (output.error, output.floor, output.worst_row_error, output.max_abs_error)
    cosine = f"{output.cosine:.6g}" if math.isfinite(output.cosine) else format_cell(output.cosine)
    return (output.name, output.verdict, *map(format_cell, errors), cosine, str(output.sample))


def sort_by_severity(outputs: tuple[OutputResult, ...]) -> list[OutputResult]:
    return sorted(outputs, key=lambda output: _rank_severity(output.verdict, output.error), reverse=True)


def _rank_severity(verdict: Verdict, error: float) -> tuple[int, float]:
    return list(TONES).index(verdict), error if math.isfinite(error) else math.inf


def format_fix_facts(fix: Fix) -> list[str]:
    held_out = f"{fix.unseen_samples:,} of them" if fix.unseen_samples else "none"
    check = f"Checked on {format_count(fix.samples, 'sample')}, {held_out} held out."
    facts = [f"{check} {format_count(fix.widened_nodes, 'node')} moved to fp32." if fix.widened_nodes else check]
    facts += [_format_derived_check(fix.derived_check)] if fix.derived_check else []
    times = ((fix.latency_before_ms, "before"), (fix.latency_after_ms, "after"))
    if measured := [f"{format_milliseconds(time)} {when}" for time, when in times if time is not None]:
        facts.append(f"Latency: {', '.join(measured)}.")
    if fix.path:
        facts.append(f"{'Wrote' if fix.passed else 'Best attempt:'} {fix.path}")
    return facts


def _format_derived_check(check: DerivedCheck) -> str:
    counts = (("passed", check.passed), ("failed", check.failed), ("inconclusive", check.inconclusive))
    text = f"Derived inputs, emulated: {', '.join(f'{count:,} {outcome}' for outcome, count in counts if count)}."
    ranges = [f"{check.min_amplitude:g} to {check.max_amplitude:g} times the sample's amplitude"]
    ranges *= check.min_amplitude < check.max_amplitude
    ranges += [
        f"{truncate_middle(each.axis)} {each.min:,} to {each.max:,}" for each in check.lengths if each.min < each.max
    ]
    return f"{text} Checked range: {truncate_middle('; '.join(ranges), _MAX_LIST_LENGTH)}." if ranges else text


def format_constant_change(change: ConstantChange) -> str:
    return f"{truncate_middle(change.name)} was {change.before:.5g}, and is now {change.after:.5g}."


def format_milliseconds(time: float) -> str:
    return f"{time:.3g} ms" if time < 100 else f"{time:.0f} ms" if math.isfinite(time) else format_number(time)


def format_reproducer(reproducer: Reproducer) -> str:
    privacy = "Anonymised." if reproducer.anonymised else "Not anonymised: review it before you share it."
    return f"Wrote {format_count(len(reproducer.files), 'file')} to {reproducer.path}. {privacy}"


def create_pair_matrix(comparison: Comparison, size: int) -> list[list[Pair | None]]:
    """The pair for each row and column, among the first `size` targets."""
    pairs = {key: pair for pair in comparison.pairs for key in ((pair.first, pair.second), (pair.second, pair.first))}
    targets = list(enumerate(comparison.targets[:size]))
    return [[pairs.get((first, second)) if i != j else None for j, second in targets] for i, first in targets]


def format_max_error_pair(comparison: Comparison) -> str:
    if not comparison.pairs:
        return "No pair was compared."
    pair = max(comparison.pairs, key=lambda pair: _rank_severity(pair.verdict, pair.error))
    names = f"{truncate_middle(pair.first)} and {truncate_middle(pair.second)}"
    shapes = f" on {pair.shapes}" if pair.shapes else ""
    return f"Furthest apart: {names}, by up to {format_cell(pair.max_abs_error)}{shapes} ({pair.evidence})."


def format_cost(report: Report) -> str:
    cost = report.cost
    cached = f", {cost.cached_builds:,} from the cache" if cost.cached_builds else ""
    return f"Cost: {format_count(cost.target_builds, 'target build')}{cached}, {format_number(cost.seconds)} s."

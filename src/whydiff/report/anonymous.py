"""Builds a report that can be shared, from an allowlist of fields. Any other field keeps its default."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from whydiff.formatting import format_count
from whydiff.report.model import Report
from whydiff.report.results import Finding, OutputResult, Reproducer

# The allowlist: fields that hold only numbers, or words that whydiff defines.
_REPORT_FIELDS = ("command", "verdict", "evidence", "error", "floor", "formats", "cost", "predicted_error", "pass_mark")
_FINDING_FIELDS = ("cause", "evidence", "repeats")
_OUTPUT_FIELDS = ("verdict", "sample", "error", "floor", "worst_row_error", "max_abs_error", "cosine")
_REPRODUCER_FIELDS = ("nodes_before", "nodes_after", "error", "anonymised", "files")
_VERSION_KEYS = ("whydiff", "onnx", "onnxruntime")


def anonymise_report(report: Report, *, model: str, target: str, public_notes: tuple[str, ...]) -> Report:
    """`model`, `target` and `public_notes` are used as given, so they must contain no private names."""
    omitted_count = sum(note not in public_notes for note in report.notes)
    omission = f"the details and {format_count(omitted_count, 'note')}" if omitted_count else "the details"
    anonymous = Report(
        **_select_fields(report, _REPORT_FIELDS),
        model=model,
        target=target,
        reference="",
        inputs="",
        findings=tuple(map(_anonymise_finding, report.findings)),
        notes=(*public_notes, f"--anonymise omits {omission} from this report. `whydiff diagnose` shows them."),
        outputs=tuple(
            OutputResult(name=f"output_{index}", **_select_fields(output, _OUTPUT_FIELDS))
            for index, output in enumerate(report.outputs)
        ),
        versions={key: report.versions[key] for key in _VERSION_KEYS} | {"target": target},
    )
    if report.reproducer is None:
        return anonymous
    # The directory's own name is shared with the reproducer. The names of its parents are not.
    name = Path(report.reproducer.path).name or "."
    return replace(anonymous, reproducer=Reproducer(name, **_select_fields(report.reproducer, _REPRODUCER_FIELDS)))


def _anonymise_finding(finding: Finding) -> Finding:
    headline = finding.cause + (f" in {format_count(len(finding.nodes), 'node')}" if finding.nodes else "")
    return Finding(nodes=(), headline=headline, detail="", **_select_fields(finding, _FINDING_FIELDS))


def _select_fields(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}

"""The commands, as functions. Each returns a report, or raises a WhydiffError where it could not run."""

import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import onnx

from whydiff.analysis.case import Case, Progress
from whydiff.diagnosis import driver
from whydiff.diagnosis.comparison import compare_targets
from whydiff.diagnosis.state import Diagnosis
from whydiff.errors import UsageError
from whydiff.file_types import HTML_REPORT, JSON_REPORT, ONNX_MODEL, FileType, create_external_data_type
from whydiff.files import check_destination, check_directory, check_file_type, find_unused_path, write_text
from whydiff.graph.saving import get_data_path
from whydiff.repair.fixing import can_fix, fix_model
from whydiff.report import Report, to_html, to_json, to_text
from whydiff.report.anonymous import anonymise_report
from whydiff.report.assembly import assemble_report, measure_cost
from whydiff.report.comparison_summary import summarize_comparison
from whydiff.report.fix_summary import summarize_fix
from whydiff.report.reproducer import get_public_name, write_reproducer
from whydiff.request import File, Request, TargetSpec, open_cases
from whydiff.tensors import Shape, Sources

Model = File | onnx.ModelProto
_REPORT_FORMATS = {"json": (to_json, JSON_REPORT), "html": (to_html, HTML_REPORT)}
_NO_GPU = "TensorRT cannot run here, so its arithmetic was emulated. `whydiff targets` says what to install."


class Options(TypedDict, total=False):
    """What every command takes, under the names of the command line's options."""

    inputs: Sources | None
    shapes: str | Mapping[str, Shape] | None
    reference: File | onnx.ModelProto | Sources | Callable[..., Any] | None
    precision: Literal["fp16", "bf16"] | None
    trtexec: str | None
    atol: float | None
    rtol: float | None
    cosine: float | None
    timeout: float
    plugins: Sequence[File]
    reference_plugins: Sequence[File]
    json: File | None
    html: File | None
    progress: Progress


class ParityError(AssertionError):
    """The target diverges. The message is the diagnosis."""

    def __init__(self, report: Report) -> None:
        super().__init__(to_text(report))
        self.report = report

    def __reduce__(self) -> tuple[type, tuple[Report]]:
        return type(self), (self.report,)


def diagnose(model: Model, *, target: TargetSpec | None = None, **options: Unpack[Options]) -> Report:
    """Says whether the target's difference is real, which nodes cause it and why."""
    job = _Job("diagnose", model, [target], options)
    diagnosis = driver.diagnose(job.cases[0])
    return job.finish_report(diagnosis, next_step=job.suggest_command(diagnosis))


def assert_parity(model: Model, *, target: TargetSpec | None = None, **options: Unpack[Options]) -> Report:
    """Raises ParityError unless the verdict is "match" or "expected"."""
    __tracebackhide__ = True
    if not (report := diagnose(model, target=target, **options)).ok:
        raise ParityError(report)
    return report


def fix(model: Model, output: File, *, target: TargetSpec | None = None, **options: Unpack[Options]) -> Report:
    """Writes the smallest repair to `output`, and checks it on the target."""
    path = Path(output)
    writes = [(path, ONNX_MODEL), (get_data_path(path), create_external_data_type(path))]
    job = _Job("fix", model, [target], options, writes=writes)
    diagnosis = driver.diagnose(job.cases[0], timed=True)
    result = fix_model(diagnosis, path)
    refusals = tuple(f"The target refused one repaired model: {error}" for error in result.refusals)
    return job.finish_report(diagnosis, public_notes=refusals, fix=summarize_fix(diagnosis, result))


def reduce(
    model: Model, output: File, *, target: TargetSpec | None = None, anonymise: bool = False, **options: Unpack[Options]
) -> Report:
    """Writes the smallest model that still fails into the directory `output`, with a script and a bug report."""
    check_directory(Path(output))
    job = _Job("reduce", model, [target], options, reserved=[Path(output)])
    if not job.cases[0].target.runs_new_models:
        raise UsageError(
            f"reduce tries parts of the model, which {job.cases[0].target.name} cannot run. Use another --target."
        )
    diagnosis = driver.diagnose(job.cases[0])
    reproducer, notes = write_reproducer(diagnosis, Path(output), anonymise)
    return job.finish_report(diagnosis, anonymise=anonymise, public_notes=notes, reproducer=reproducer)


def compare(model: Model, targets: Sequence[TargetSpec], **options: Unpack[Options]) -> Report:
    """Runs several targets on identical inputs, and judges every pair."""
    if isinstance(targets, str) or len(targets) < 2:
        raise UsageError("A comparison needs at least two targets. Give --target for each, or use diagnose.")
    job = _Job("compare", model, targets, options)
    diagnoses, pairs = compare_targets(job.cases)
    return job.finish_report(next(iter(diagnoses.values())), **summarize_comparison(diagnoses, pairs))


class _Job:
    """What the commands share: opening the files before the work, and writing the report after it."""

    def __init__(
        self,
        command: str,
        model: Model,
        targets: Sequence[TargetSpec | None],
        options: Options,
        writes: Sequence[tuple[Path, FileType]] = (),
        reserved: Sequence[Path] = (),
    ) -> None:
        self.start, self.command, self.model, self.targets = time.perf_counter(), command, model, targets
        request_options: dict[str, Any] = dict(options)
        self.report_files = [
            (Path(path), *kind) for key, kind in _REPORT_FORMATS.items() if (path := request_options.pop(key, None))
        ]
        if unknown := request_options.keys() - Options.__annotations__:
            raise UsageError(f"There is no option {min(unknown)!r}. Choose from: {', '.join(Options.__annotations__)}.")
        self.request = Request(**request_options)
        destinations = [*writes, *((path, file_type) for path, _, file_type in self.report_files)]
        for path, file_type in destinations:
            check_destination(path, reserved)
            check_file_type(path, file_type)
        self.cases: list[Case] = open_cases(model, targets, self.request)
        # The files that the run reads are known only after the cases are opened.
        protected = [path for case in self.cases for path in case.files]
        for path, _ in destinations:
            check_destination(path, protected)
            protected.append(path)

    def finish_report(
        self, diagnosis: Diagnosis, *, anonymise: bool = False, public_notes: tuple[str, ...] = (), **fields: Any
    ) -> Report:
        """Assembles the report and writes its files. `public_notes` come first, and remain if `anonymise` is set."""
        name = "the model" if anonymise or isinstance(self.model, onnx.ModelProto) else Path(self.model).name
        report = assemble_report(
            diagnosis,
            command=self.command,
            model=name + (f" in {self.request.precision}" if self.request.precision else ""),
            cost=measure_cost([case.target for case in self.cases], time.perf_counter() - self.start),
            **fields,
        )
        report = replace(report, notes=(*public_notes, *report.notes))
        if anonymise:
            target = get_public_name(diagnosis.case.target)
            report = anonymise_report(report, model=report.model, target=target, public_notes=public_notes)
        if self.targets[0] is None and not diagnosis.case.target.is_real_runtime:
            report = replace(report, notes=(*report.notes, _NO_GPU))
        for path, render, _ in self.report_files:
            write_text(path, render(report))
        return report

    def suggest_command(self, diagnosis: Diagnosis) -> str | None:
        """The same command line, with `fix` or `reduce` in place of `diagnose`."""
        if can_fix(diagnosis):
            command, output = "fix", "fixed.onnx"
        elif diagnosis.initial.failure or any(fault.cause == "unexplained" for fault in diagnosis.confirmed_faults):
            command, output = "reduce", "reproducer"
        else:
            return None
        if isinstance(self.model, onnx.ModelProto) or (
            command == "reduce" and not diagnosis.case.target.runs_new_models
        ):
            return None
        path = os.fspath(self.model)
        arguments = ["whydiff", command, f"./{path}" if path.startswith("-") else path]
        for name, value in {"target": self.targets[0], **vars(self.request)}.items():
            if name != "progress" and value is not None and not (name == "timeout" and value == Request.timeout):
                for item in value if isinstance(value, list | tuple) else [value]:
                    if not isinstance(item, str | float | int | os.PathLike):
                        return None
                    option = f"--{name.replace('_', '-').replace('plugins', 'plugin')}"
                    arguments += [f"{option}={item}"] if str(item).startswith("-") else [option, str(item)]
        return shlex.join([*arguments, "--output", str(find_unused_path(Path(output)))])

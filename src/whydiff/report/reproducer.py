"""Writes a reproducer directory: the model, its inputs, a standalone script and a bug report."""

from __future__ import annotations

import collections
import platform
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from string import Template

import onnxruntime

from whydiff.diagnosis.state import Diagnosis
from whydiff.files import fill_directory
from whydiff.formatting import format_count, format_number
from whydiff.graph import save_model
from whydiff.graph.ops import iterate_nodes
from whydiff.reduction.anonymising import anonymise
from whydiff.reduction.reducer import Failure, Reducer
from whydiff.report.findings import create_findings
from whydiff.report.results import Reproducer
from whydiff.report.wording import format_error
from whydiff.targets.protocol import Target
from whydiff.tensors import save_npz
from whydiff.version import __version__

# Nodes and operator types listed in report.md. Chosen to fit one screen and one line.
_MAX_LISTED_NODES, _MAX_LISTED_OPERATORS = 60, 8
# The allowlists of an anonymous reproducer: runner options and target settings whose values contain no private names.
_BUILD_OPTIONS = {"precisionConstraints", "builderOptimizationLevel", "sparsity", "inputIOFormats", "outputIOFormats"}
_PUBLIC_OPTIONS = {*_BUILD_OPTIONS, "device", "provider", "disable", "NVIDIA_TF32_OVERRIDE"}
_PUBLIC_SETTINGS = {*_BUILD_OPTIONS, "TF32", "typing", "precisions", "int8 ranges", "optimisers", "inference precision"}
# Runner options that name a file which the recipient must supply.
_FILE_PLACEHOLDERS = {"calib": "calibration.cache", "plugin": "plugin_{index}.so"}


def write_reproducer(
    diagnosis: Diagnosis, directory: Path, anonymous: bool
) -> tuple[Reproducer | None, tuple[str, ...]]:
    """Returns the reproducer, or None if none was written, and notes that contain no private names."""
    if diagnosis.verdict != "diverges":
        return None, ("The target does not fail on these inputs, so there is nothing to reduce.",)
    reducer = Reducer(diagnosis)
    if (failure := reducer.find_smallest()) is None:
        return None, ("No part of the model fails on its own against the model in fp32.",)
    failure, retained = anonymise(failure, reducer.check) if anonymous else (failure, [])
    notes = (
        (f"The fault needs your own values, so these were not replaced: {', '.join(retained)}.",) if retained else ()
    )
    files, command = diagnosis.case.target.get_reproducer_files() or ({}, "")
    tokens = shlex.split(command)
    if anonymous:
        # A target without runner files is the user's own command, which names their files and hosts.
        tokens = list(_anonymise_arguments(tokens)) if files else []
    files = {**files, "reproduce.py": _render_script(tokens, failure, diagnosis)}
    files["report.md"] = _render_bug_report(diagnosis, failure, anonymous)
    with fill_directory(directory) as temporary_directory:
        save_model(failure.model, temporary_directory / "model.onnx")
        save_npz(temporary_directory / "inputs.npz", failure.feeds)
        save_npz(temporary_directory / "expected.npz", failure.expected)
        for name, text in files.items():
            (temporary_directory / name).write_text(text, encoding="utf-8")
        names = tuple(sorted(file.name for file in temporary_directory.iterdir()))
    sizes = (len(list(iterate_nodes(model.graph))) for model in (diagnosis.case.model, failure.model))
    return Reproducer(str(directory), next(sizes), next(sizes), failure.error, anonymous and not retained, names), notes


def get_public_name(target: Target) -> str:
    return "the runtime" if target.has_harness else target.name


def _anonymise_arguments(tokens: list[str]) -> Iterator[str]:
    file_counts: collections.Counter[str] = collections.Counter()
    for word in tokens:
        option, has_value, _ = word.partition("=")
        name = option.removeprefix("--")
        if not has_value or name in _PUBLIC_OPTIONS:
            yield word
        elif name in _FILE_PLACEHOLDERS:
            yield f"{option}={_FILE_PLACEHOLDERS[name].format(index=file_counts[name])}"
            file_counts[name] += 1


def _render_script(tokens: list[str], failure: Failure, diagnosis: Diagnosis) -> str:
    environment = {}
    while tokens and re.fullmatch(r"[A-Z0-9_]+=.*", tokens[0]):
        name, _, value = tokens.pop(0).partition("=")
        environment[name] = value
    template = Template((Path(__file__).parent / "templates" / "reproduce.py.txt").read_text(encoding="utf-8"))
    return template.substitute(
        command=repr(tokens),
        environment=repr(environment),
        timeout=repr(getattr(diagnosis.case.target, "timeout", None)),
        crashes=diagnosis.initial.failure is not None,
        tolerance=f"{failure.tolerance:.3g}",
    )


def _render_bug_report(diagnosis: Diagnosis, failure: Failure, anonymous: bool) -> str:
    target, graph = diagnosis.case.target, failure.model.graph
    ops = collections.Counter(node.op_type for node in iterate_nodes(graph) if node.op_type != "Constant")
    runtime = get_public_name(target) if anonymous else target.name
    operators = ", ".join(op for op, _ in ops.most_common(_MAX_LISTED_OPERATORS))
    symptom = (
        "crashes or hangs" if diagnosis.initial.failure else f"gives {format_error(failure.error, 'relative L2 error')}"
    )
    facts: Mapping[str, object] = {
        "runtime": runtime,
        **{name: value for name, value in target.settings.items() if not anonymous or name in _PUBLIC_SETTINGS},
        "reference": f"ONNX Runtime {onnxruntime.__version__} on the CPU, in fp32, with no optimisation",
        "opset": failure.model.opset_imports.get(""),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "reduced by": f"whydiff {__version__}",
    }
    findings = [
        f.cause if anonymous else f"{f.headline}. {f.detail}"
        for f in create_findings(diagnosis.case.plan, diagnosis.confirmed_faults)
    ]
    listing = [f"{v.name}: {v.dtype} {v.shape}" for v in graph.inputs] + [
        f"{', '.join(str(v.name) for v in n.outputs)} = {n.op_type}({', '.join(str(v.name) for v in n.inputs if v)})"
        for n in list(graph)[:_MAX_LISTED_NODES]
    ]
    return "\n\n".join(
        [
            f"# {'Crash' if diagnosis.initial.failure else 'Wrong result'} in {format_count(ops.total(), 'node')}",
            _format_code_block([f"Operators: {operators}", f"On {runtime}, the model {symptom}."]),
            f"This was {'observed on the runtime' if target.is_real_runtime else 'emulated, not observed'}. "
            f"The expected rounding error is below {format_number(failure.tolerance)}.",
            "## To reproduce\n\n    python reproduce.py",
            "It runs `model.onnx` on `inputs.npz` and compares the outputs with `expected.npz`.",
            f"## The model\n\n{_format_code_block(listing)}",
            f"## Findings in the whole model\n\n{_format_code_block(findings)}",
            "## Versions and settings",
            _format_code_block([f"{name}: {value}" for name, value in facts.items()]) + "\n",
        ]
    )


def _format_code_block(lines: list[str]) -> str:
    """Returns an indented code block, in which Markdown does not interpret names."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())

"""Validating the options of a command, and opening its cases."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from whydiff.analysis.case import Case, Progress, Reference
from whydiff.emulator.interpreter import Interpreter, run_together
from whydiff.emulator.plan import ExecutionPlan
from whydiff.errors import ModelError, TensorError, UsageError
from whydiff.graph import get_input_specs, get_output_specs, load_model
from whydiff.graph.alignment import align_constants
from whydiff.graph.casting import lower_precision
from whydiff.graph.external import get_loaded_files
from whydiff.graph.interface import get_listed_weights
from whydiff.graph.ops import get_name
from whydiff.graph.typing import create_session_options
from whydiff.metrics.tolerance import Tolerance
from whydiff.targets import accepts_trtexec, is_target_spec, open_target
from whydiff.targets.build_settings import BuildSettings
from whydiff.targets.pytorch import Program, is_module
from whydiff.targets.registry import DEFAULT_TIMEOUT_SECONDS
from whydiff.targets.trtexec import parse_trtexec
from whydiff.tensors import (
    Feeds,
    Samples,
    Shape,
    Sources,
    Spool,
    generate_sample,
    parse_shapes,
    read_inputs,
    read_outputs,
)

File = str | os.PathLike[str]
TargetSpec = str | Callable[[Feeds], Any]

_PRECISIONS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_IMPORTABLE = re.compile(r"(.+\.py|[\w.]+):\w+|.+\.pt2")
GENERATED = (
    "The inputs are seeded noise. A fault found on them can be real, but many only show on real data: give --inputs."
)


@dataclass
class Request:
    """The options that all commands share."""

    inputs: Sources | None = None
    shapes: str | Mapping[str, Shape] | None = None
    reference: Any = None
    precision: str | None = None
    trtexec: str | None = None
    atol: float | None = None
    rtol: float | None = None
    cosine: float | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    plugins: Sequence[File] = ()
    reference_plugins: Sequence[File] = ()
    progress: Progress = field(default=lambda stage, fraction: None)


def open_cases(source: File | onnx.ModelProto, targets: Sequence[TargetSpec | None], request: Request) -> list[Case]:
    """One case for each target. They share the model, the samples and the reference."""
    tolerance = Tolerance(request.atol, request.rtol, request.cosine)
    if request.precision is not None and request.precision not in _PRECISIONS:
        raise UsageError(f"--precision is {request.precision!r}. Give fp16 or bf16.")
    if not request.timeout > 0:
        raise UsageError(f"--timeout is {request.timeout}. Give a number of seconds above 0.")
    build = None if request.trtexec is None else parse_trtexec(request.trtexec)
    libraries = [Path(plugin) for plugin in request.reference_plugins]
    _check_libraries(libraries)
    request.progress("Loading", None)
    given = load_model(source, libraries)
    samples = _load_samples(given, request, build or BuildSettings())
    files = [*([] if isinstance(source, onnx.ModelProto) else [Path(source)]), *get_loaded_files(given), *samples.paths]
    reference = _open_reference(given, samples, request, libraries)
    model = lower_precision(given, _PRECISIONS[request.precision]) if request.precision else given
    cases = []
    for spec in targets:
        # In a comparison, the flags are for the targets that can use them.
        settings = None if len(targets) > 1 and not accepts_trtexec(spec) else build
        plugins = libraries if spec == "emulate" else [Path(plugin) for plugin in request.plugins]
        target = open_target(spec, model, build=settings, timeout=request.timeout, plugins=plugins)
        if spec is None and not target.is_real_runtime:
            target.paths = tuple(libraries)
        notes = [*samples.notes, *(settings.notes if settings else ()), *target.notes, *reference.notes]
        case = Case(
            model=model,
            samples=samples,
            target=target,
            reference=reference,
            tolerance=tolerance,
            plugins=libraries,
            progress=request.progress,
            settings=settings or BuildSettings(),
            files=(*files, *reference.paths, *target.paths, *libraries, *map(Path, request.plugins)),
            notes=tuple(notes),
        )
        cases.append(case)
    return cases


def _check_libraries(libraries: Sequence[Path]) -> None:
    for library in libraries:
        try:
            create_session_options([library])
        except Exception as error:
            raise UsageError(
                f"ONNX Runtime cannot load {library}: {str(error).rpartition(' : ')[2].strip()}. "
                "Give --reference-plugin a custom operator library that was built for it."
            ) from error


def _load_samples(model: ir.Model, request: Request, build: BuildSettings) -> Samples:
    specs = get_input_specs(model)
    if request.inputs is not None and request.shapes is not None:
        raise UsageError("--shapes is for generated inputs, and --inputs have their own. Drop one of them.")
    sources = request.inputs if request.inputs is not None or request.shapes else list(build.load_inputs) or None
    if sources is not None:
        return read_inputs(sources, specs, [get_name(weight) for weight in get_listed_weights(model)])
    sets = parse_shapes(request.shapes) if isinstance(request.shapes, str) else [request.shapes or build.shapes]
    feeds = Spool(generate_sample(specs, shapes, seed) for seed, shapes in enumerate(sets))
    return Samples(
        feeds,
        f"{len(feeds)} generated sample{'s' * (len(feeds) > 1)}",
        notes=(GENERATED,) * bool(specs),
        is_generated=bool(specs),
    )


def _open_reference(model: ir.Model, samples: Samples, request: Request, libraries: Sequence[Path]) -> Reference:
    given, specs = request.reference, get_output_specs(model)
    if given is None:
        return Reference()
    request.progress("Running the reference", None)
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if text.lower().endswith(".onnx") or isinstance(given, onnx.ModelProto):
        return _run_source(model, given, samples, libraries)
    is_target = is_target_spec(text) and not os.path.exists(text)
    if is_module(given) or (not is_target and _IMPORTABLE.fullmatch(text)):
        program = Program(text or given, [spec.name for spec in get_input_specs(model)], [spec.name for spec in specs])
        outputs = read_outputs(Spool(map(program, samples)), specs)
        return Reference(
            kind="framework",
            description=f"PyTorch, {text or type(given).__name__}",
            outputs=outputs,
            program=program,
            paths=program.paths,
        )
    if (is_target and not text.startswith("recorded:")) or callable(given):
        target = open_target(text or given, model, timeout=request.timeout, plugins=libraries)
        return Reference(
            kind="target", description=target.name, outputs=target.run(model, samples).outputs, paths=target.paths
        )
    recorded = read_outputs(text.removeprefix("recorded:") if text else given, specs)
    if len(recorded) != len(samples):
        raise TensorError(
            f"The number of samples is {len(recorded)} in the reference, but {len(samples)} in the inputs. "
            "Give --inputs the very samples that produced these outputs."
        )
    return Reference(
        kind="saved",
        description=f"saved outputs, {recorded.description}",
        outputs=recorded,
        paths=recorded.paths,
        notes=recorded.notes,
    )


def _run_source(
    model: ir.Model, given: File | onnx.ModelProto, samples: Samples, libraries: Sequence[Path]
) -> Reference:
    source = load_model(given, libraries)
    paths = [] if isinstance(given, onnx.ModelProto) else [Path(given)]
    label = paths[0].name if paths else "the source model"
    inputs = _pair_values(source.graph.inputs, model.graph.inputs, f"inputs of {label}")
    outputs = _pair_values(model.graph.outputs, source.graph.outputs, f"outputs of {label}")
    align_constants(model, source)
    plan = ExecutionPlan(source, libraries)

    def run(feeds: Feeds) -> Feeds:
        results = run_together(
            [Interpreter(plan, {source_name: feeds[name] for source_name, name in inputs.items()}, is_reference=True)]
        )[0]
        return {name: results[source_name] for name, source_name in outputs.items()}

    return Reference(
        kind="source",
        description=f"{label} in fp32",
        outputs=Spool(map(run, samples)),
        paths=(*paths, *get_loaded_files(source)),
    )


def _pair_values(needed: Sequence[ir.Value], available: Sequence[ir.Value], value_description: str) -> dict[str, str]:
    """By name where the names are there, and otherwise by position."""
    names, others = [get_name(value) for value in needed], [get_name(value) for value in available]
    if set(names) <= set(others):
        return {name: name for name in names}
    if len(names) != len(others):
        raise ModelError(
            f"The {value_description} do not match the model's: {', '.join(names)} against {', '.join(others)}. "
            "Give --reference the file that this model was converted from."
        )
    return dict(zip(names, others, strict=True))

"""The table of targets. The command line reads it for --help, so no runtime is imported until a target is opened."""

from __future__ import annotations

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whydiff.errors import TargetError, UsageError

if TYPE_CHECKING:
    import onnx_ir as ir

    from whydiff.targets.build_settings import BuildSettings
    from whydiff.targets.protocol import Target
    from whydiff.tensors.spec import Feeds

# Seconds for one build and run. Chosen above the build time of a large TensorRT engine.
DEFAULT_TIMEOUT_SECONDS = 3600
# Seconds to start a runtime on one node. Chosen above a cold start of the CUDA libraries.
_PROBE_TIMEOUT_SECONDS = 120
_PROBE_MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
INSTALL_TENSORRT, INSTALL_OPENVINO = "pip install tensorrt cuda-bindings", "pip install openvino"
INSTALL_ORT_GPU = "pip uninstall onnxruntime, then pip install onnxruntime-gpu"


@dataclass(frozen=True)
class TargetEntry:
    # MODULE:NAME of a callable from a TargetRequest to a Target. A leading dot stands for this package.
    factory: str
    # What follows the name in --target. Upper case is a placeholder, and brackets mean optional.
    syntax: str = ""
    # The specs that `survey` opens, each with its install command. With none, it shows `description`.
    probes: Mapping[str, str] = field(default_factory=dict)
    description: str = ""
    accepts_trtexec: bool = True

    def matches(self, spec: str) -> bool:
        _, separator, argument = spec.partition(":")
        if self.syntax.isupper():
            return bool(argument) or self.syntax.startswith("[")
        return not separator or self.syntax == f"[:{argument}]"


_ORT_PROBES = {"onnxruntime": "", "onnxruntime:cuda": INSTALL_ORT_GPU, "onnxruntime:tensorrt": INSTALL_ORT_GPU}
TARGETS = {
    "tensorrt": TargetEntry(".tensorrt:TensorRT", "[:rtx]", {"tensorrt": INSTALL_TENSORRT}),
    "engine": TargetEntry(".tensorrt:Engine", ":FILE", {"tensorrt": INSTALL_TENSORRT}),
    "emulate": TargetEntry(".emulate:create_emulator", description="TensorRT's arithmetic, predicted on the CPU"),
    "onnxruntime": TargetEntry(".onnxruntime:OnnxRuntime", "[:PROVIDER]", _ORT_PROBES, accepts_trtexec=False),
    "openvino": TargetEntry(".openvino:OpenVino", "[:DEVICE]", {"openvino": INSTALL_OPENVINO}, accepts_trtexec=False),
    "recorded": TargetEntry(".recorded:Recorded", ":FILE", description="outputs saved elsewhere"),
    "command": TargetEntry(".command:Command", ":TEMPLATE", description="any program, here or through ssh"),
}


@dataclass(frozen=True)
class Availability:
    # As given to --target.
    name: str
    available: bool
    # The version and the device, or why it cannot run.
    detail: str
    install: str = ""


def list_targets() -> dict[str, TargetEntry]:
    """TARGETS, then the factories in the `whydiff.targets` entry-point group, which cannot replace a row."""
    return TARGETS | {
        point.name: TargetEntry(point.value, "[:ARGUMENT]", {point.name: ""}, accepts_trtexec=False)
        for point in importlib.metadata.entry_points(group="whydiff.targets")
        if point.name not in TARGETS
    }


def format_target_specs() -> str:
    return ", ".join(name + entry.syntax for name, entry in list_targets().items())


def is_target_spec(text: str) -> bool:
    return text.partition(":")[0] in list_targets()


def accepts_trtexec(spec: object) -> bool:
    """False only where `spec` names a target to which trtexec's flags do not apply."""
    entry = list_targets().get(str(spec).partition(":")[0])
    return entry is None or entry.accepts_trtexec


def open_target(
    spec: str | Callable[[Feeds], Any] | None,
    model: ir.Model,
    *,
    build: BuildSettings | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    plugins: Sequence[Path] = (),
) -> Target:
    """With no `spec`: TensorRT where it can run, and otherwise the emulator."""
    from whydiff.targets import function
    from whydiff.targets.build_settings import BuildSettings, TargetRequest

    if spec is None:
        try:
            return open_target("tensorrt", model, build=build, timeout=timeout, plugins=plugins)
        except TargetError:
            spec = "emulate"
    if not isinstance(spec, str):
        return function.Function(spec, model, build or BuildSettings())
    name, _, argument = spec.partition(":")
    if (entry := list_targets().get(name)) is None or not entry.matches(spec):
        raise TargetError(f"There is no target {spec!r}. Choose one of: {format_target_specs()}.")
    if build is not None and not entry.accepts_trtexec:
        raise UsageError(f"--trtexec says how TensorRT builds, and means nothing to {name}. Drop one of them.")
    try:
        factory = pkgutil.resolve_name(f"{__package__}{entry.factory}" if entry.factory[0] == "." else entry.factory)
    except Exception as error:  # Importing third-party code can raise any exception.
        raise TargetError(f"Cannot import {entry.factory} for the target {name}: {error}. Reinstall it.") from error
    return factory(TargetRequest(spec, argument, model, build or BuildSettings(), timeout, plugins))


def survey() -> list[Availability]:
    """Tries each runtime on a model of one node."""
    probe, results = functools.cache(_probe_target), []
    for name, entry in list_targets().items():
        results += [
            replace(probe(spec, install), name=spec if spec.partition(":")[0] == name else name + entry.syntax)
            for spec, install in entry.probes.items()
        ] or [Availability(name + entry.syntax, True, entry.description)]
    return results


def _probe_target(spec: str, install: str) -> Availability:
    import numpy as np
    import onnx_ir as ir

    model = ir.from_onnx_text(_PROBE_MODEL)
    try:
        target = open_target(spec, model, timeout=_PROBE_TIMEOUT_SECONDS)
        # A provider can be listed and still lack its libraries.
        if ":" in spec:
            target.run(model, [{"x": np.ones(1, np.float32)}], bypass_cache=True)
    except TargetError as error:
        return Availability(spec, False, str(error), install)
    return Availability(spec, True, target.name)

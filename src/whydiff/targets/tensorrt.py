"""TensorRT and TensorRT-RTX on this machine's GPU: building a model, or running the user's engine."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.errors import TargetError, UsageError
from whydiff.graph import stage_model
from whydiff.graph.external import iterate_tensors
from whydiff.targets import cache
from whydiff.targets.build_settings import TargetRequest, is_quantized
from whydiff.targets.protocol import Adjustment, Target
from whydiff.targets.registry import INSTALL_TENSORRT
from whydiff.targets.runners.tensorrt_runner import AMPERE_CAPABILITY
from whydiff.targets.worker import NO_TF32, NO_TF32_ADVICE, RUNNERS, Job, RunnerTarget, is_tf32_overridden
from whydiff.tensors.spec import Feeds

RUNNER = "tensorrt_runner.py"
# The most elements that TensorRT allows a shape tensor.
_SHAPE_TENSOR_SIZE = 64


def read_runner_source() -> str:
    """The one-file runner, for a machine that has TensorRT but not whydiff."""
    return (RUNNERS / RUNNER).read_text(encoding="utf-8")


class _GpuTarget(RunnerTarget):
    files = (RUNNER,)
    is_independent = True

    def __init__(self, request: TargetRequest) -> None:
        super().__init__(request)
        if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
            raise TargetError(f"TensorRT is not installed. Run {INSTALL_TENSORRT}, or predict with --target emulate.")
        self.name, self.model, self.build = "TensorRT", request.model, request.build
        self.quantized = is_quantized(self.model)
        output = self.call_runner("--describe", *self.list_options())
        self.properties = properties = json.loads(
            next(line for line in output.splitlines() if line.startswith('{"version"'))
        )
        self.name = f"TensorRT{'-RTX' if properties['rtx'] else ''} {properties['version']} on {properties['device']}"
        major = int(properties["version"].split(".")[0])
        self.build = replace(self.build, major=major, rtx=properties["rtx"], plugins=self.plugins)

    @property
    def arithmetic(self) -> Arithmetic:  # type: ignore[override]
        requested = self.build.arithmetic(self.quantized)
        # TensorRT-RTX goes on using TF32 when the builder's flag is cleared.
        allowed = (requested.tf32 or self.build.rtx) and not is_tf32_overridden(self.environment)
        ampere = self.properties["capability"] >= AMPERE_CAPABILITY
        narrow = tuple(dtype for dtype in requested.may_narrow_to if ampere or dtype != ir.DataType.BFLOAT16)
        return replace(requested, tf32=allowed and ampere, may_narrow_to=narrow)

    @property
    def settings(self) -> Mapping[str, str]:  # type: ignore[override]
        described = self.build.describe_settings(self.arithmetic)
        if self.arithmetic.tf32 and "noTF32" in self.build.flags:
            described["TF32"] = "on, since TensorRT-RTX ignores --noTF32"
        return described

    def get_identity(self) -> object:
        return super().get_identity(), self.properties


class TensorRT(_GpuTarget):
    supports_inspection = True

    def __init__(self, request: TargetRequest) -> None:
        build = replace(request.build, rtx=request.build.rtx or bool(request.argument))
        super().__init__(replace(request, build=build))
        if self.properties["unsupported_flags"]:
            raise UsageError(self.properties["unsupported_flags"])
        if calibration := build.options.calib:
            if not calibration.is_file():
                raise UsageError(f"--calib: there is no file {calibration}, so trtexec would calibrate on noise.")
            self.paths += (calibration,)
            self._file_digests.append(cache.digest_file(calibration))

    def list_options(self) -> list[str]:
        typing = [] if self.build.is_strongly_typed else ["--weaklyTyped"]
        return [*(["--rtx"] if self.build.rtx else []), *typing, *self.build.format_arguments()]

    def write_results(self, job: Job) -> None:
        directory = job.work_directory / "engine"
        directory.mkdir()
        key = self.create_cache_key("engine", job.model_digest, _list_extents(job.samples), job.inspect)
        engine, layers, internals = directory / "plan", job.results / "layers.json", job.results / "internals.npz"
        inspect_options = ("--layers", layers, "--internals", internals) * job.inspect
        if not job.bypass_cache and cache.fetch_entry(key, directory):
            self.cost.cached += 1
            self.run_samples(job, engine, "--engine", *inspect_options)
            return
        self.cost.builds += 1
        weight_bytes = sum(tensor.nbytes for tensor, _ in iterate_tensors(job.model))
        should_cache = not job.bypass_cache and weight_bytes < cache.get_max_bytes()
        with stage_model(job.model) as path:
            self.run_samples(job, path, *inspect_options, *("--saveEngine", engine) * should_cache)
        if engine.exists():
            cache.store_entry(key, directory)

    def adjust(self, adjustment: Adjustment) -> Target | None:
        if adjustment == "no-tf32" and not self.arithmetic.tf32:
            return None
        if adjustment == "no-tf32" and self.build.rtx:
            return self.copy_with(environment=NO_TF32, advice=self.extend_advice(NO_TF32_ADVICE))
        change = self.build.adjust(adjustment, self.quantized)
        return self.copy_with(build=change[0], advice=self.extend_advice(change[1])) if change else None

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        return self.format_shell_prefix() + self.build.format_command(self.model, path, samples)


class Engine(_GpuTarget):
    runs_new_models = False

    def __init__(self, request: TargetRequest) -> None:
        if not (path := Path(request.argument).expanduser()).is_file():
            raise TargetError(f"There is no engine file {path}. Give its path as engine:FILE.")
        super().__init__(replace(request, spec=f"engine:{path}"))
        self.name = f"{path.name}, run by {self.name}"
        self.path, self.paths = path, (path, *self.plugins)
        self._file_digests.append(cache.digest_file(path))

    def list_options(self) -> list[str]:
        return [*(["--rtx"] if self.build.rtx else []), f"--device={self.build.options.device}", "--engine"]

    def write_results(self, job: Job) -> None:
        self.run_samples(job, self.path.resolve(), *("--layers", job.results / "layers.json") * job.inspect)

    def get_reproducer_files(self) -> None:
        return None


def _list_extents(samples: Sequence[Feeds]) -> list[dict[str, object]]:
    """All of the samples that a profile can depend on."""

    def get_extent(array: np.ndarray) -> object:
        may_be_shape = array.dtype.kind in "ib" and array.ndim <= 1 and array.size <= _SHAPE_TENSOR_SIZE
        return array.shape, array.tolist() if may_be_shape else None

    return [{name: get_extent(v) for name, v in feeds.items() if not isinstance(v, list)} for feeds in samples]

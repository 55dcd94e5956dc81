"""Targets that are other programs: samples go out as files, and results come back as files or from the cache."""

import copy
import os
import platform
import re
import shlex
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir

from whydiff.errors import TargetFailedError, TensorError, UsageError
from whydiff.graph import digest_model, get_output_specs, stage_model
from whydiff.graph.random_ops import freeze_random_ops
from whydiff.targets import cache
from whydiff.targets.build_settings import TargetRequest
from whydiff.targets.inspector import read_layers
from whydiff.targets.outputs import cast_to_declared_types
from whydiff.targets.process import create_work_directory, execute
from whydiff.targets.protocol import Cost, Run, Target
from whydiff.tensors import Feeds, Spool, TensorSpec, load_npz, save_npz

RUNNERS = Path(__file__).with_name("runners")
NO_TF32, NO_TF32_ADVICE = {"NVIDIA_TF32_OVERRIDE": "0"}, "NVIDIA_TF32_OVERRIDE=0 in the environment"
# The prefixes of the environment variables that can change a runtime's numbers.
_NUMERIC_VARIABLE = re.compile("NVIDIA_TF32|CUDA_|CUBLAS|CUDNN|TRT_|__LUNOWUD|ORT_|MLAS|OV_|ONEDNN|DNNL|OMP_")


def get_sample_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06}.npz"


def digest_cpu_info() -> str:
    """The model and the instruction sets of this CPU, which decide the kernels that run on it."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.node()]
    features = {line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))}
    return cache.compute_key(sorted(features) or lines, platform.machine(), os.cpu_count())


def is_tf32_overridden(environment: Mapping[str, str]) -> bool:
    return {**os.environ, **environment}.items() >= NO_TF32.items()


@dataclass(frozen=True)
class Job:
    model: ir.Model
    model_digest: str
    samples: Sequence[Feeds]
    # An empty directory to work in, and another for all that is to be read and cached.
    work_directory: Path
    results: Path
    bypass_cache: bool
    timed: bool
    inspect: bool


class ProgramTarget(Target):
    # False where `get_identity` omits something that affects the results. The first run then bypasses the cache,
    # and its outputs become a part of every key.
    identity_is_complete = True
    # Whether a timed run measures a latency, which is never cached.
    measures_latency = True

    def __init__(self, spec: str, timeout: float) -> None:
        self.spec, self.timeout, self.cost = spec, timeout, Cost()
        self.environment: Mapping[str, str] = {}
        self._output_fingerprint = ""

    @abstractmethod
    def get_identity(self) -> object:
        """All that decides the results, apart from the model, the inputs and the environment."""

    @abstractmethod
    def write_results(self, job: Job) -> None:
        """Writes each sample's outputs into `job.results`, and counts the builds."""

    def run(
        self,
        model: ir.Model,
        samples: Sequence[Feeds],
        *,
        bypass_cache: bool = False,
        timed: bool = False,
        inspect: bool = False,
    ) -> Run:
        model = freeze_random_ops(model) if self.runs_new_models else model
        with create_work_directory() as work_directory, create_work_directory() as results:
            model_digest = digest_model(model) if self.runs_new_models else ""
            job = Job(model, model_digest, samples, work_directory, results, bypass_cache, timed, inspect)
            specs = get_output_specs(model)
            request = (job.model_digest, cache.digest_samples(samples), inspect)
            needs_fingerprint = not self.identity_is_complete and not self._output_fingerprint
            bypasses_cache = bypass_cache or needs_fingerprint or (timed and self.measures_latency)
            if not bypasses_cache and cache.fetch_entry(self.create_cache_key(*request), results):
                self.cost.cached += 1
                return self._read_run(job, specs)
            self.write_results(job)
            run = self._read_run(job, specs)
            if needs_fingerprint:
                self._output_fingerprint = cache.compute_key(request, cache.digest_samples(run.outputs))
            if not bypass_cache:
                (results / "latency").unlink(missing_ok=True)
                cache.store_entry(self.create_cache_key(*request), results)
            return run

    def create_cache_key(self, *request: object) -> str:
        environment = {name: value for name, value in os.environ.items() if _NUMERIC_VARIABLE.match(name)}
        environment.update(self.environment)
        return cache.compute_key(self.get_identity(), environment, self._output_fingerprint, request)

    def copy_with(self, **attributes: Any) -> Self:
        """A copy that shares this target's cost."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def _read_run(self, job: Job, specs: Sequence[TensorSpec]) -> Run:
        def outputs(index: int) -> Feeds:
            path = get_sample_path(job.results, index)
            if not path.is_file():
                raise TargetFailedError(f"{self.name} wrote no outputs. It must save an .npz at the path it is given.")
            try:
                return cast_to_declared_types(self.name, load_npz(path), specs)
            except TensorError as error:
                raise TargetFailedError(f"{self.name} wrote outputs that cannot be used. {error}") from error

        count = len(job.samples)
        latency, layers, internals = (job.results / name for name in ("latency", "layers.json", "internals.npz"))
        return Run(
            Spool(map(outputs, range(count))),
            float(latency.read_text()) if latency.exists() else None,
            outputs(count) if get_sample_path(job.results, count).exists() else None,
            read_layers(layers.read_text(encoding="utf-8"), job.model) if layers.exists() else (),
            load_npz(internals) if internals.exists() else {},
        )


class RunnerTarget(ProgramTarget):
    """A runtime driven by a runner script."""

    # In the runners' directory, the script first.
    files: tuple[str, ...]

    def __init__(self, request: TargetRequest) -> None:
        super().__init__(request.spec, request.timeout)
        self.plugins = self.paths = plugins = tuple(dict.fromkeys([*request.plugins, *request.build.plugins]))
        if missing := [plugin for plugin in plugins if not plugin.is_file()]:
            raise UsageError(f"There is no plugin library {missing[0]}. Give its full path.")
        self._file_digests = [cache.digest_file(file) for file in (*(RUNNERS / name for name in self.files), *plugins)]

    @abstractmethod
    def list_options(self) -> list[str]:
        """The script's options that give this target's settings."""

    def get_identity(self) -> object:
        return self.name, self._file_digests, self.list_options()

    def write_results(self, job: Job) -> None:
        self.cost.builds += 1
        with stage_model(job.model) as path:
            self.run_samples(job, path)

    def run_samples(self, job: Job, model: Path, *options: str | Path) -> None:
        inputs = job.work_directory / "inputs"
        inputs.mkdir()
        for index in range(len(job.samples) + 1):
            # The first sample is repeated at the end, to detect nondeterminism.
            save_npz(get_sample_path(inputs, index), job.samples[index % len(job.samples)])
        timing = ("--latency", job.results / "latency") if job.timed else ()
        self.call_runner(model, inputs, job.results, *self._list_all_options(), *timing, *options)

    def call_runner(self, *arguments: str | Path) -> str:
        return execute(self.name, [sys.executable, RUNNERS / self.files[0], *arguments], self.timeout, self.environment)

    def get_reproducer_files(self) -> tuple[Mapping[str, str], str] | None:
        command = ["python", self.files[0], "model.onnx", "inputs.npz", "outputs.npz", *self._list_all_options()]
        sources = {name: (RUNNERS / name).read_text(encoding="utf-8") for name in self.files}
        return sources, self.format_shell_prefix() + shlex.join(command)

    def format_shell_prefix(self) -> str:
        return "".join(f"{name}=0 " for name in NO_TF32) if is_tf32_overridden(self.environment) else ""

    def _list_all_options(self) -> list[str]:
        return [*self.list_options(), *(f"--plugin={plugin.resolve()}" for plugin in self.plugins)]

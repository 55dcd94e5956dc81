"""Any program that turns a model and inputs into outputs, here or through ssh."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from whydiff.errors import UsageError
from whydiff.graph import save_model
from whydiff.targets.build_settings import BuildSettings, TargetRequest, is_quantized
from whydiff.targets.process import execute
from whydiff.targets.worker import Job, ProgramTarget, get_sample_path
from whydiff.tensors import Feeds, save_npz

_PLACEHOLDER = re.compile(r"\{(model|inputs|outputs)\}")
# Past this size the weights go into a separate file, which needs no memory to write.
_MAX_INLINE_BYTES = 1 << 29


class Command(ProgramTarget):
    has_harness = True
    identity_is_complete = measures_latency = False

    def __init__(self, request: TargetRequest) -> None:
        super().__init__(request.spec, request.timeout)
        template, model, build = request.argument, request.model, request.build
        try:
            self.argv = shlex.split(template.replace("\\", "\\\\") if os.name == "nt" else template)
        except ValueError as error:
            raise UsageError(f"Cannot read the command {template!r}: {error}. Check its quotes.") from error
        used = set(_PLACEHOLDER.findall(template))
        if not used >= {"inputs", "outputs"}:
            raise UsageError("A command needs {inputs} and {outputs}, e.g. 'command:./run {model} {inputs} {outputs}'.")
        self.runs_new_models = "model" in used
        self.paths = tuple(Path(argument) for argument in self.argv if os.path.isfile(argument))
        scripts = (argument for argument in self.argv[1:2] if argument.endswith((".py", ".sh")))
        self.name = f"the command {Path(next(scripts, self.argv[0])).name}"
        self.model, self.build = model, build
        self.arithmetic = build.arithmetic(is_quantized(model))
        if "NVIDIA_TF32_OVERRIDE=0" in template or "--noTF32" in template:
            self.arithmetic = replace(self.arithmetic, tf32=False)
        self.settings = build.describe_settings(self.arithmetic)
        self.assumes_tf32 = build == BuildSettings()
        if self.assumes_tf32:
            # Nothing says which runtime is behind the command.
            self.settings = {"TF32": "assumed on" if self.arithmetic.tf32 else "off"}

    def get_identity(self) -> object:
        return self.argv, os.getcwd(), [(path.stat().st_size, path.stat().st_mtime_ns) for path in self.paths]

    def write_results(self, job: Job) -> None:
        model, inputs, outputs = (job.work_directory / name for name in ("model.onnx", "inputs.npz", "outputs.npz"))
        if self.runs_new_models:
            save_model(job.model, model, _MAX_INLINE_BYTES)
        for index, feeds in enumerate(job.samples):
            save_npz(inputs, feeds)
            self.cost.builds += self.runs_new_models
            execute(self.name, self._substitute_paths(model=model, inputs=inputs, outputs=outputs), self.timeout, {})
            if not outputs.is_file():
                return
            outputs.replace(get_sample_path(job.results, index))

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        """Only a user who gave trtexec flags is known to build with trtexec."""
        return "" if self.build == BuildSettings() else self.build.format_command(self.model, path, samples)

    def get_reproducer_files(self) -> tuple[Mapping[str, str], str] | None:
        argv = self._substitute_paths(model="model.onnx", inputs="inputs.npz", outputs="outputs.npz")
        return {}, shlex.join(
            os.path.abspath(argument) if Path(argument) in self.paths else argument for argument in argv
        )

    def _substitute_paths(self, **paths: Path | str) -> list[str]:
        return [_PLACEHOLDER.sub(lambda match: str(paths[match[1]]), argument) for argument in self.argv]

"""TensorRT's arithmetic on the CPU. Its results are predictions."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.emulator.emulation import create_mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.casting import lower_precision
from whydiff.targets.build_settings import BuildSettings, TargetRequest, is_quantized
from whydiff.targets.protocol import Adjustment, Cost, Run, Target
from whydiff.targets.tensorrt import RUNNER, read_runner_source
from whydiff.tensors import Feeds, Spool


def apply_weak_typing(model: ir.Model, arithmetic: Arithmetic) -> ir.Model:
    """The model in the types that the target is likeliest to choose for it."""
    return lower_precision(model, arithmetic.may_narrow_to[0]) if arithmetic.may_narrow_to else model


def emulate_model(
    model: ir.Model,
    samples: Iterable[Feeds],
    arithmetic: Arithmetic,
    plugins: Sequence[Path] = (),
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> Sequence[Feeds]:
    plan = ExecutionPlan(apply_weak_typing(model, arithmetic), plugins)
    plan.on_progress = on_progress
    return Spool(Interpreter(plan, feeds, create_mode(arithmetic)).run() for feeds in samples)


class Emulator(Target):
    spec, name, is_real_runtime = "emulate", "emulated TensorRT", False

    def __init__(self, model: ir.Model, build: BuildSettings, plugins: Sequence[Path] = (), advice: str = "") -> None:
        self.model, self.build, self.advice, self.cost = model, build, advice, Cost()
        self.paths = tuple(plugins)
        self.arithmetic = build.arithmetic(is_quantized(model))
        self.settings = build.describe_settings(self.arithmetic)

    def run(self, model: ir.Model, samples: Sequence[Feeds], **_: bool) -> Run:
        return Run(emulate_model(model, samples, self.arithmetic, self.paths))

    def adjust(self, adjustment: Adjustment) -> Target | None:
        change = self.build.adjust(adjustment, is_quantized(self.model))
        return change and Emulator(self.model, change[0], self.paths, self.extend_advice(change[1]))

    def get_reproducer_files(self) -> tuple[Mapping[str, str], str]:
        """The TensorRT runner, with which the prediction can be verified."""
        typing = [] if self.build.is_strongly_typed else ["--weaklyTyped"]
        command = ["python", RUNNER, "model.onnx", "inputs.npz", "outputs.npz", *typing, *self.build.format_arguments()]
        return {RUNNER: read_runner_source()}, shlex.join(command)

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        return self.build.format_command(self.model, path, samples)


def create_emulator(request: TargetRequest) -> Emulator:
    return Emulator(request.model, request.build, request.plugins)

"""The inputs of one diagnosis."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import field
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from whydiff.emulator.emulation import Mode, create_mode
from whydiff.emulator.plan import ExecutionPlan
from whydiff.metrics.tolerance import Tolerance
from whydiff.records import Record
from whydiff.targets.build_settings import BuildSettings
from whydiff.targets.emulate import apply_weak_typing
from whydiff.targets.protocol import Target
from whydiff.targets.pytorch import Program
from whydiff.tensors.samples import Samples
from whydiff.tensors.spec import Feeds

# Called with the current stage, and the fraction of it that is done where that is known.
Progress = Callable[[str, float | None], None]


class Reference(Record):
    kind: Literal["self", "source", "saved", "framework", "target"] = "self"
    description: str = "the model itself in fp32"
    # One entry per sample, unless the reference is the model itself.
    outputs: Sequence[Feeds] | None = None
    program: Program | None = None
    paths: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


class Case(Record):
    # The model as the target gets it.
    model: ir.Model
    samples: Samples
    target: Target
    reference: Reference = field(default_factory=Reference)
    tolerance: Tolerance = field(default_factory=Tolerance)
    plugins: Sequence[Path] = ()
    progress: Progress = field(default=lambda stage, fraction: None)
    settings: BuildSettings = field(default_factory=BuildSettings)
    # The user's own files, which nothing may overwrite.
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def plan(self) -> ExecutionPlan:
        """Of the model in the types that the target is likeliest to choose."""
        return ExecutionPlan(apply_weak_typing(self.model, self.target.arithmetic), self.plugins)

    @property
    def mode(self) -> Mode:
        """Uncalibrated int8 is a hypothesis of its own, so it is left out."""
        return create_mode(self.target.arithmetic)._replace(uncalibrated_int8=False)

    def start_stage(self, stage: str, plan: ExecutionPlan | None = None) -> None:
        (plan or self.plan).on_progress = lambda fraction: self.progress(stage, fraction)
        self.progress(stage, None)

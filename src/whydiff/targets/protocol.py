"""What the diagnosis needs from a runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.tensors.spec import Array, Feeds

# "no-tf32": full fp32 products. "no-int8": drop uncalibrated int8. "as-typed": obey the file's types.
# "full-precision": compute in fp32 whatever the file says. "no-optimizers": turn graph optimisation off.
Adjustment = Literal["no-tf32", "no-int8", "as-typed", "full-precision", "no-optimizers"]


@dataclass(frozen=True)
class Layer:
    """One kernel of a compiled engine."""

    name: str
    # The ONNX nodes that were fused into it.
    nodes: tuple[str, ...]
    # Its outputs, under the engine's names.
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    # One entry per sample, keyed by output name.
    outputs: Sequence[Feeds]
    latency_ms: float | None = None
    # The first sample's outputs from a second execution of the same build, where that costs no build.
    repeat: Feeds | None = None
    layers: tuple[Layer, ...] = ()
    # The first sample's tensors between layers, under the engine's names and in the engine's layouts.
    internals: Mapping[str, Array] = field(default_factory=dict)


@dataclass
class Cost:
    """Shared by a target and its adjusted copies."""

    builds: int = 0
    cached: int = 0


class Target(ABC):
    # As given to --target.
    spec: str
    # The display name, with the version and the device: "TensorRT 10.5 on A100".
    name: str
    arithmetic: Arithmetic
    # The settings that affect results, as text: {"TF32": "on"}.
    settings: Mapping[str, str]
    cost: Cost
    # False where the target is a finished engine or saved outputs, and ignores the model that it is given.
    runs_new_models: bool = True
    # False for the emulator, whose results are predictions.
    is_real_runtime: bool = True
    # True where the user's code feeds the runtime and reads it.
    has_harness: bool = False
    # True where the target is known to share no kernel with ONNX Runtime, OpenVINO or ONNX's evaluator.
    is_independent: bool = False
    # True where nothing but the default says that the target uses TF32.
    assumes_tf32: bool = False
    # The significant digits of outputs that were saved as text.
    digits: int | None = None
    # For an adjusted target: the flag or option that the user must set to get the same.
    advice: str = ""
    # The user's files that the target reads.
    paths: tuple[Path, ...] = ()
    # For the report: how those files were read.
    notes: tuple[str, ...] = ()
    # Whether a run can list the layers that it fused, and the tensors between them.
    supports_inspection: bool = False

    @abstractmethod
    def run(
        self,
        model: ir.Model,
        samples: Sequence[Feeds],
        *,
        bypass_cache: bool = False,
        timed: bool = False,
        inspect: bool = False,
    ) -> Run:
        """Builds the model once and runs every sample.

        `bypass_cache` bypasses the cache, `timed` measures latency, and `inspect` asks for layers and internals.
        """

    def adjust(self, adjustment: Adjustment) -> Target | None:
        """This target with one setting changed, or None where it has no such setting or has it already."""
        return None

    def extend_advice(self, advice: str) -> str:
        """The advice for a target that is adjusted once more."""
        return f"{self.advice}, and {advice}" if self.advice else advice

    def list_optimizers(self) -> Sequence[str]:
        """The graph optimisers that `disable_optimizers` can turn off one by one."""
        return ()

    def disable_optimizers(self, optimizers: Sequence[str]) -> Target:
        raise NotImplementedError

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        """How the user builds or loads the model at `path` to get what this target computes."""
        return ""

    def get_reproducer_files(self) -> tuple[Mapping[str, str], str] | None:
        """Standalone files by name, and the command that turns model.onnx and inputs.npz into outputs.npz."""
        return None

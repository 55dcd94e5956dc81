"""How a TensorRT engine is built, and what that means for its arithmetic."""

from __future__ import annotations

import argparse
import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from whydiff.emulator.arithmetic import TENSORRT, Arithmetic
from whydiff.errors import UsageError
from whydiff.graph import get_input_specs, load_model
from whydiff.graph.ops import HALF_TYPES, QUANTIZER_OPS, get_name, is_arithmetic, iterate_nodes, iterate_values
from whydiff.targets.protocol import Adjustment
from whydiff.targets.runners.tensorrt_runner import PRECISIONS, WEAK_FLAGS, add_build_options, get_shape_range
from whydiff.tensors.spec import Feeds, Shape

_IO_FORMATS = ("inputIOFormats", "outputIOFormats")
SHAPE_BOUNDS = ("minShapes", "optShapes", "maxShapes")
# Major versions of TensorRT: the last without strong typing, and the first without weak typing.
_WEAK_ONLY_MAJOR, _STRONG_ONLY_MAJOR = 8, 11


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"--trtexec: {message.removeprefix('argument ')}. Correct that flag.")


def parse_build_options(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags as the TensorRT runner will read them."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_build_options(parser)
    return parser.parse_args(arguments)


def is_quantized(model: ir.Model) -> bool:
    return any(node.op_type.removeprefix("TRT_FP8") in QUANTIZER_OPS for node in iterate_nodes(model.graph))


@dataclass(frozen=True)
class BuildSettings:
    """With no arguments: a build in which the file's types bind."""

    # The trtexec flags that are honoured, without their dashes. A switch has the value None.
    flags: Mapping[str, str | None] = field(default_factory=lambda: {"stronglyTyped": None})
    # For the report: what the user's line says that is not followed, or that has no effect.
    notes: tuple[str, ...] = ()
    # --loadInputs, as NAME=FILE.
    load_inputs: tuple[str, ...] = ()
    plugins: tuple[Path, ...] = ()
    # The TensorRT that builds, where it is known.
    major: int | None = None
    rtx: bool = False

    @functools.cached_property
    def options(self) -> argparse.Namespace:
        return parse_build_options(self.format_arguments())

    def format_arguments(self) -> list[str]:
        return [f"--{name}" if value is None else f"--{name}={value}" for name, value in self.flags.items()]

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes at which trtexec would run the engine."""
        names = (name for bound in SHAPE_BOUNDS for name in getattr(self.options, bound))
        ranges = {name: get_shape_range(self.options, name) for name in names}
        return {name: bounds[1] for name, bounds in ranges.items() if bounds} | self.options.shapes

    @property
    def is_always_strongly_typed(self) -> bool:
        return self.rtx or (self.major or 0) >= _STRONG_ONLY_MAJOR

    @property
    def precisions(self) -> list[str]:
        """The types among which the builder may choose, besides fp32."""
        best = ("fp16", "int8") if self.major == _WEAK_ONLY_MAJOR else ("fp16", "bf16", "int8")
        return [name for name in PRECISIONS[:-1] if name in self.flags or ("best" in self.flags and name in best)]

    @property
    def is_strongly_typed(self) -> bool:
        return "stronglyTyped" in self.flags or (self.is_always_strongly_typed and not self.precisions)

    def arithmetic(self, quantized: bool) -> Arithmetic:
        """`quantized` says whether the model has Q/DQ nodes."""
        half_types = zip(("fp16", "bf16"), HALF_TYPES, strict=True)
        return replace(
            TENSORRT,
            tf32="noTF32" not in self.flags,
            obeys_types=self.is_strongly_typed,
            may_narrow_to=tuple(dtype for name, dtype in half_types if name in self.precisions),
            uncalibrated_int8="int8" in self.precisions and not quantized and "calib" not in self.flags,
        )

    def describe_settings(self, arithmetic: Arithmetic) -> dict[str, str]:
        """For Target.settings."""
        typing = "strong" if self.is_strongly_typed else "weak"
        described = {"TF32": "on" if arithmetic.tf32 else "off", "typing": typing}
        if self.precisions:
            described["precisions"] = ", ".join(("fp32", *self.precisions))
        if arithmetic.uncalibrated_int8:
            described["int8 ranges"] = "trtexec defaults, uncalibrated"
        shown = ("calib", "precisionConstraints", "builderOptimizationLevel", "sparsity", *_IO_FORMATS)
        return described | {name: value for name in shown if (value := self.flags.get(name))}

    def adjust(self, adjustment: Adjustment, quantized: bool) -> tuple[BuildSettings, str] | None:
        """The changed settings and the advice that leads to them, or None where nothing would change."""
        if adjustment == "no-tf32" and "noTF32" not in self.flags:
            return self._replace_flags((), ["noTF32"]), "--noTF32"
        if adjustment == "no-int8" and "int8" in self.precisions and not quantized:
            kept = [name for name in self.precisions if name != "int8"]
            advice = f"--{' --'.join(kept)} in place of --best" if "best" in self.flags else "drop --int8"
            return self._replace_flags(("best", "int8", "calib"), kept), advice
        if adjustment == "as-typed" and not self.is_strongly_typed:
            dropped = [f"--{name}" for name in self.flags if name in WEAK_FLAGS + _IO_FORMATS]
            binding = (
                "--precisionConstraints=obey with each layer's type"
                if self.major == _WEAK_ONLY_MAJOR
                else "--stronglyTyped"
            )
            advice = binding + (f" in place of {' '.join(dropped)}" if dropped else "")
            return self._replace_flags(WEAK_FLAGS + _IO_FORMATS, ["stronglyTyped"]), advice
        return None

    def format_command(self, model: ir.Model, path: Path, samples: Sequence[Feeds]) -> str:
        """The line that builds the file at `path`, which has the inputs of `model`, on the user's TensorRT."""
        flags = dict(self.flags)
        is_weak_only = self.major == _WEAK_ONLY_MAJOR
        if (self.is_always_strongly_typed or is_weak_only) and flags.pop("stronglyTyped", "") is None and is_weak_only:
            flags |= _create_precision_flags(load_model(path) if path.exists() else model)
        if not flags.keys() & {"shapes", *SHAPE_BOUNDS}:
            flags |= _create_shape_flags(model, samples)
        arguments = [f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
        arguments += BuildSettings(flags).format_arguments()
        plugins = (f"--{'plugins' if is_weak_only else 'staticPlugins'}={plugin}" for plugin in self.plugins)
        return shlex.join(["tensorrt_rtx" if self.rtx else "trtexec", *arguments, *plugins])

    def _replace_flags(self, dropped: Sequence[str], added: Sequence[str]) -> BuildSettings:
        kept = {name: value for name, value in self.flags.items() if name not in dropped}
        return replace(self, flags=kept | dict.fromkeys(added))


@dataclass(frozen=True)
class TargetRequest:
    """The parameter of a target's factory."""

    spec: str
    # The part of `spec` after the first colon.
    argument: str
    model: ir.Model
    build: BuildSettings
    timeout: float
    plugins: Sequence[Path]


def _quote_name(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _create_shape_flags(model: ir.Model, samples: Sequence[Feeds]) -> dict[str, str]:
    specs = (spec for spec in get_input_specs(model) if not spec.is_sequence)
    names = [s.name for s in specs if not all(isinstance(size, int) for size in s.shape or ())]
    sample_shapes = [[feeds[name].shape for name in names] for feeds in samples] if names else []
    if not sample_shapes:
        return {}

    def format_shapes(shapes: Sequence[Shape]) -> str:
        return ",".join(f"{_quote_name(n)}:{'x'.join(map(str, shape))}" for n, shape in zip(names, shapes, strict=True))

    axes = [list(zip(*shapes, strict=True)) for shapes in zip(*sample_shapes, strict=True)]
    low, high = ([tuple(map(select_bound, sizes)) for sizes in axes] for select_bound in (min, max))
    if low == high:
        return {"shapes": format_shapes(low)}
    return dict(zip(SHAPE_BOUNDS, map(format_shapes, (low, sample_shapes[0], high)), strict=True))


def _create_precision_flags(model: ir.Model) -> dict[str, str | None]:
    """TensorRT 8 has no strong typing, so the nodes that must stay in fp32 are listed."""
    flags: dict[str, str | None] = {"int8": None} if is_quantized(model) else {}
    if any(value.dtype == ir.DataType.FLOAT16 for value in iterate_values(model.graph)):
        flags["fp16"] = None
        nodes = filter(is_arithmetic, iterate_nodes(model.graph))
        fp32_nodes = (node for node in nodes if node.outputs[0].dtype == ir.DataType.FLOAT)
        if layers := ",".join(f"{_quote_name(get_name(node))}:fp32" for node in fp32_nodes):
            flags |= {"precisionConstraints": "obey", "layerPrecisions": layers, "layerOutputTypes": layers}
    return flags

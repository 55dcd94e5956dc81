"""A Python function from inputs to outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from whydiff.errors import TargetFailedError, TensorError
from whydiff.graph import get_output_specs
from whydiff.targets.build_settings import BuildSettings, is_quantized
from whydiff.targets.outputs import cast_to_declared_types
from whydiff.targets.protocol import Cost, Run, Target
from whydiff.tensors import Feeds, Spool, read_outputs


class Function(Target):
    """The function returns a mapping by output name, or the outputs in the model's order, or the only output."""

    runs_new_models = False
    has_harness = True

    def __init__(self, function: Callable[[Feeds], Any], model: ir.Model, build: BuildSettings) -> None:
        self.function, self.specs, self.cost = function, get_output_specs(model), Cost()
        self.spec = getattr(function, "__name__", type(function).__name__)
        self.name = f"the function {self.spec}"
        self.arithmetic = build.arithmetic(is_quantized(model))
        self.assumes_tf32 = build == BuildSettings()
        self.settings = build.describe_settings(self.arithmetic)

    def run(self, model: ir.Model, samples: Sequence[Feeds], **_: bool) -> Run:
        return Run(Spool(map(self._call_function, samples)), repeat=self._call_function(samples[0]))

    def _call_function(self, feeds: Feeds) -> Feeds:
        try:
            result = self.function(copy.deepcopy(feeds))
        except Exception as error:
            raise TargetFailedError(f"{self.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping):
            is_one = not isinstance(result, list | tuple) or (len(self.specs) == 1 and self.specs[0].is_sequence)
            values = [] if result is None else [result] if is_one else result
            if len(values) != len(self.specs):
                raise TargetFailedError(
                    f"{self.name} returned {len(values)} of the model's {len(self.specs)} outputs. Return each once."
                )
            result = {spec.name: value for spec, value in zip(self.specs, values, strict=True)}
        try:
            return cast_to_declared_types(self.name, read_outputs(result, self.specs)[0], self.specs)
        except TensorError as error:
            raise TargetFailedError(f"{self.name} returned outputs that cannot be used. {error}") from error

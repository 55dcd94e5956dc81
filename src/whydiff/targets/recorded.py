"""Outputs that were saved elsewhere."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from whydiff.errors import TensorError
from whydiff.graph import get_output_specs
from whydiff.targets.build_settings import BuildSettings, TargetRequest, is_quantized
from whydiff.targets.protocol import Cost, Run, Target
from whydiff.tensors import Feeds, read_outputs


class Recorded(Target):
    runs_new_models = False
    has_harness = True

    def __init__(self, request: TargetRequest) -> None:
        source, model, build = request.argument, request.model, request.build
        self.spec, self.name, self.cost = request.spec, f"the outputs saved in {Path(source).name}", Cost()
        # They may lack some of the model's outputs, and their notes and digits say how they were read.
        self.outputs = read_outputs(source, get_output_specs(model))
        self.paths, self.notes = self.outputs.paths, self.outputs.notes
        self.model, self.build = model, build
        self.assumes_tf32, self.digits = build == BuildSettings(), self.outputs.digits
        self.arithmetic = build.arithmetic(is_quantized(model))
        self.settings = build.describe_settings(self.arithmetic)

    def run(self, model: ir.Model, samples: Sequence[Feeds], **_: bool) -> Run:
        if len(samples) != len(self.outputs):
            raise TensorError(
                f"The number of samples is {len(self.outputs)} in {self.name}, but {len(samples)} in the inputs. "
                "Give --inputs the very samples that produced these outputs."
            )
        return Run(self.outputs)

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        return self.build.format_command(self.model, path, samples)

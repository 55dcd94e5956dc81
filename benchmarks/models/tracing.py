"""PyTorch modules to ONNX files, through the TorchScript exporter."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.models.files import write_atomically


@dataclass(frozen=True)
class ExportSpec:
    """A module and its sample. `outputs` are keys of the module's result; with none, it is a plain positional call."""

    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    outputs: tuple[str, ...] = ()
    opset: int = 17
    constant_inputs: dict[str, object] = field(default_factory=dict)
    dynamic_axes: dict[str, dict[int, str]] | None = None


class Traceable(torch.nn.Module):
    def __init__(self, spec: ExportSpec):
        super().__init__()
        self.spec, self.model = spec, spec.module

    def forward(self, *tensors):
        if not self.spec.outputs:
            return (self.model(*tensors),)
        result = self.model(**dict(zip(self.spec.inputs, tensors, strict=True)), **self.spec.constant_inputs)
        return tuple(result[key] for key in self.spec.outputs)


def trace_module(spec: ExportSpec, model: Path) -> None:
    feeds = {name: tensor.detach().numpy() for name, tensor in spec.inputs.items()}
    with write_atomically(model, feeds) as temporary_path, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Traceable(spec).eval(),
            tuple(spec.inputs.values()),
            str(temporary_path),
            dynamo=False,
            opset_version=spec.opset,
            input_names=list(spec.inputs),
            output_names=list(spec.outputs or ["output"]),
            dynamic_axes=spec.dynamic_axes,
        )

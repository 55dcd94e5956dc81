"""A tensor of PyTorch and a value of the ONNX file, with the operators that may make them differ."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from whydiff.diagnosis.detectors.export.alignment import Alignment
from whydiff.diagnosis.detectors.export.scopes import is_inside
from whydiff.emulator.plan import Step
from whydiff.records import Record

# Ratio of output error to input error below which operators only propagate a difference. Chosen above a layer's gain.
MIN_ERROR_GROWTH = 10
# Elements. A smaller tensor that depends on no input is shape arithmetic. TensorRT's maximum rank.
MAX_SHAPE_TENSOR_SIZE = 8


class Pair(Record):
    """A PyTorch tensor and an ONNX value that may correspond, with the unmatched operators that produce each."""

    alignment: Alignment
    index: int
    value: ir.Value
    # The one PyTorch operator that receives `value`, where the tensor itself has another match.
    consumer: int | None = None

    @functools.cached_property
    def tensor_slice(self) -> tuple[list[int], set[int]]:
        return self.alignment.slice_tensors([self.index])

    @functools.cached_property
    def value_slice(self) -> tuple[set[ir.Value], set[ir.Value]]:
        return self.alignment.slice_values([self.value])

    @functools.cached_property
    def steps(self) -> list[Step]:
        file = self.alignment.comparison.file
        values = {
            value
            for value in self.value_slice[0] & file.producers.keys()
            if value in file.input_dependent
            or (
                math.prod(file.shapes.get(value, ())) > MAX_SHAPE_TENSOR_SIZE and file.producers[value].op != "Identity"
            )
        }
        # Exporters share a subexpression, such as a mask, under the name of the first module that uses it.
        steps = {file.producers[value] for value in values - self.alignment.recovered_values or values}
        return sorted(steps, key=lambda step: step.position)

    @functools.cached_property
    def modules(self) -> tuple[str, ...]:
        """The modules that own the operators of either slice."""
        scopes, tensors = self.alignment.comparison.scopes, self.alignment.trace.tensors
        modules = [tensors[index].module for index in self.tensor_slice[0]]
        return tuple(dict.fromkeys(modules + [scopes[step] for step in self.steps if step in scopes]))

    @property
    def has_equal_inputs(self) -> bool:
        """Whether both slices start from the same input-dependent tensors."""
        alignment, values = self.alignment, self.value_slice[1]
        matches = [alignment.matches[i].keys() for i in self.tensor_slice[1]]
        expected = [alignment.matches[i] for i in self.tensor_slice[1] if alignment.trace.tensors[i].depends_on_input]
        actual = values & alignment.comparison.file.input_dependent
        return actual <= set().union(*matches) and all(not values.isdisjoint(match) for match in expected)

    @property
    def error(self) -> float:
        """Relative L2 error. It is infinite if the sizes differ, or the shapes of an output."""
        shapes = self.alignment.comparison.file.shapes[self.value], self.alignment.trace.tensors[self.index].shape
        is_reshaped = self.value.is_graph_output() and shapes[0] != shapes[1]
        return math.inf if is_reshaped else self.alignment.measure_error(self.index, self.value)

    @property
    def is_propagated(self) -> bool:
        input_errors = (min(self.alignment.matches[index].values()) for index in self.tensor_slice[1])
        return self.error < MIN_ERROR_GROWTH * max(input_errors, default=0)

    def is_confined_to(self, module: str) -> bool:
        return all(is_inside(name, module) for name in self.modules)

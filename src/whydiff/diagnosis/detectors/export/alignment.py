"""Matches the tensors of a PyTorch run with those of the ONNX file by value, whatever their names."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from whydiff.diagnosis.detectors.export.file_run import FileRun, collect_reachable
from whydiff.diagnosis.detectors.export.sketches import compute_sketch, estimate_error
from whydiff.diagnosis.state import logger
from whydiff.emulator.plan import Step
from whydiff.errors import TargetError
from whydiff.records import Record
from whydiff.targets.pytorch import Program
from whydiff.targets.pytorch_trace import Patches, Trace


class Comparison(Record):
    program: Program
    file: FileRun
    scopes: Mapping[Step, str]
    # The relative L2 error up to which two tensors are equal.
    tolerance: float
    output_names: Collection[str]

    def align(self, patches: Patches) -> Alignment | None:
        """Runs PyTorch with `patches`. Returns None if that fails."""
        try:
            trace = self.program.trace(self.file.feeds, compute_sketch, patches)
        except TargetError as error:
            logger.debug("  %s", error)
            return None
        matches = [self.file.find_matches(tensor.summary, self.tolerance) for tensor in trace.tensors]
        return Alignment(comparison=self, patches=patches, trace=trace, matches=matches)


class Alignment(Record):
    """Exporters fuse and decompose operators, so an unmatched tensor matters only if no match follows it."""

    comparison: Comparison
    patches: Patches
    trace: Trace
    # For each PyTorch tensor, the equal ONNX values with their errors.
    matches: list[dict[ir.Value, float]]

    @functools.cached_property
    def matched_values(self) -> set[ir.Value]:
        return {value for matches in self.matches for value in matches}

    @functools.cached_property
    def recovered_values(self) -> set[ir.Value]:
        """Unmatched values from which the file computes a matched one."""
        return self.slice_values(o for v in self.matched_values for o in self.comparison.file.list_operands(v))[0]

    @functools.cached_property
    def differing_outputs(self) -> dict[str, tuple[int, ir.Value]]:
        file, outputs = self.comparison.file, self.trace.outputs
        pairs = {name: (outputs[name], file.outputs[name]) for name in self.comparison.output_names if name in outputs}
        return {name: pair for name, pair in pairs.items() if pair[1] in file.shapes and not self.reproduces(pair[1])}

    def reproduces(self, value: ir.Value) -> bool:
        """Whether PyTorch computes `value`. A graph output must be PyTorch's output, with its shape."""
        if not value.is_graph_output() or (index := self.trace.outputs.get(value.name or "")) is None:
            return value in self.matched_values
        return value in self.matches[index] and self.comparison.file.shapes[value] == self.trace.tensors[index].shape

    def slice_tensors(self, roots: Iterable[int]) -> tuple[list[int], set[int]]:
        """The unmatched PyTorch tensors that `roots` derive from, in order, and the matched ones where that ends."""
        tensors = self.trace.tensors
        reached = collect_reachable(roots, lambda index: () if self.matches[index] else tensors[index].operands)
        leaves = {index for index in reached if self.matches[index]}
        return sorted(reached - leaves), leaves

    def slice_values(self, roots: Iterable[ir.Value]) -> tuple[set[ir.Value], set[ir.Value]]:
        """The same for ONNX values."""
        file, matched = self.comparison.file, self.matched_values
        reached = collect_reachable(roots, lambda value: () if value in matched else file.list_operands(value))
        return reached - matched, reached & matched

    def measure_error(self, index: int, value: ir.Value) -> float:
        return estimate_error(self.comparison.file.get_sketch(value), self.trace.tensors[index].summary)

    def exclude_output(self, name: str) -> Alignment:
        names = [other for other in self.comparison.output_names if other != name]
        return replace(self, comparison=replace(self.comparison, output_names=names))

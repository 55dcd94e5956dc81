"""Experiments that explain a difference: a frozen size, value or branch, or training mode."""

import functools
import itertools
import math
import time
from dataclasses import replace

import onnx_ir as ir

from whydiff.diagnosis.detectors.export.alignment import Comparison
from whydiff.diagnosis.detectors.export.derived_inputs import (
    MAX_ENUMERATED_SIZE,
    get_sizes,
    list_dynamic_axes,
    perturb_inputs,
    resize_inputs,
)
from whydiff.diagnosis.detectors.export.file_run import FileRun
from whydiff.diagnosis.detectors.export.measurements import (
    ConstantTensor,
    Explanation,
    FrozenConversion,
    FrozenSize,
    TrainingExport,
)
from whydiff.diagnosis.detectors.export.pairs import Pair
from whydiff.diagnosis.detectors.export.scopes import find_common_ancestor, is_inside
from whydiff.diagnosis.detectors.export.search import Difference
from whydiff.diagnosis.detectors.export.sketches import compute_sketch, estimate_error
from whydiff.errors import TargetError
from whydiff.graph.ops import SHAPE_OPS
from whydiff.targets.pytorch_trace import Conversion, Patches

# Conversions nearest before a difference, and constants for each, that are tried. Each costs one PyTorch run.
MAX_CONVERSION_TRIALS = 8
# Ratio of tried to given element count, which bounds memory. An axis counts as at least MAX_ENUMERATED_SIZE long.
MAX_SIZE_GROWTH = 8


class Experiments:
    """No experiment starts after `deadline`, a time.monotonic() value."""

    def __init__(self, comparison: Comparison, deadline: float) -> None:
        self._comparison, self._deadline = comparison, deadline
        self._dynamic_axes = list_dynamic_axes(comparison.file.plan.model)
        self._match_resized = functools.cache(self._run_resized)

    def explain(self, difference: Difference) -> Explanation | None:
        tests = self._test_conversions, self._test_constant, self._test_training_mode, self._test_sizes
        return next(filter(None, (test(difference) for test in tests if self._has_time())), None)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _is_reproduced(self, difference: Difference, patches: Patches) -> bool:
        alignment = self._comparison.align(patches) if self._has_time() else None
        return alignment is not None and alignment.reproduces(difference.witness)

    def _test_conversions(self, difference: Difference) -> Explanation | None:
        """Gives PyTorch the opposite condition, or one of the file's constants, in place of a converted tensor."""
        patches = difference.pair.alignment.patches
        for index, conversion in list_conversions(difference):
            if conversion.operator == "len" or conversion.result_type not in (bool, int, float):
                continue
            scalars = _list_scalars(difference) if conversion.condition is None else [not conversion.condition]
            for scalar in scalars[:MAX_CONVERSION_TRIALS]:
                if self._is_reproduced(difference, replace(patches, conversions={index: scalar})):
                    return FrozenConversion(module=conversion.module, conversion=conversion, value=scalar)
        return None

    def _test_constant(self, difference: Difference) -> Explanation | None:
        """Tests whether PyTorch's tensor changes with the inputs, where the file's cannot."""
        pair, comparison = difference.pair, self._comparison
        reads_shape = any(
            comparison.file.producers[v].op in SHAPE_OPS for v in pair.value_slice[0] if v in comparison.file.producers
        )
        if pair.value in comparison.file.input_dependent or reads_shape:
            return None
        try:
            runs = [
                comparison.program.trace(feeds, compute_sketch, Patches()).tensors[pair.index : pair.index + 1]
                for feeds in (comparison.file.feeds, comparison.file.feeds, perturb_inputs(comparison.file.feeds))
            ]
        except TargetError:
            return None
        if not all(runs):
            return None
        repeat_error, perturbed_error = (estimate_error(run[0].summary, runs[0][0].summary) for run in runs[1:])
        if not repeat_error <= comparison.tolerance < perturbed_error:
            return None
        tensors = [
            pair.alignment.trace.tensors[index] for index in sorted({*pair.tensor_slice[0], *pair.tensor_slice[1]})
        ]
        detached = next((tensor for tensor in reversed(tensors) if tensor.operator == "data"), None)
        return ConstantTensor(
            module=detached.module if detached else find_common_ancestor(pair.modules),
            output_name=pair.value.name if pair.value.is_graph_output() else None,
            data_line=detached.source_line if detached else "",
        )

    def _test_training_mode(self, difference: Difference) -> Explanation | None:
        modules = difference.pair.modules
        patches = replace(difference.pair.alignment.patches, training_modules=frozenset(modules))
        return (
            TrainingExport(module=find_common_ancestor(modules)) if self._is_reproduced(difference, patches) else None
        )

    def _test_sizes(self, difference: Difference) -> Explanation | None:
        """Searches for a size of a dynamic axis at which the difference vanishes, and at neither adjacent size."""
        pair, feeds, inconclusive = difference.pair, self._comparison.file.feeds, None
        length = next((c for _, c in list_conversions(difference) if c.operator == "len" and _encloses(c, pair)), None)
        for size, (axis, axes) in itertools.product(_list_sizes(difference), self._dynamic_axes.items()):
            sizes = get_sizes(feeds, axes)
            growth = math.prod(size / max(other, MAX_ENUMERATED_SIZE) for other in sizes)
            if not self._has_time() or not all(sizes) or set(sizes) == {size} or growth > MAX_SIZE_GROWTH:
                continue
            if difference.witness in self._match_resized(axis, size):
                adjacent = (self._match_resized(axis, other) for other in (size - 1, size + 1) if other)
                frozen = FrozenSize(
                    module=find_common_ancestor(pair.modules),
                    axis=axis,
                    size=size,
                    sample_sizes=sizes,
                    is_unique=not any(difference.witness in values for values in adjacent),
                    length=length,
                )
                if frozen.is_conclusive:
                    return frozen
                inconclusive = inconclusive or frozen
        return inconclusive

    def _run_resized(self, axis: str, size: int) -> set[ir.Value]:
        file = self._comparison.file
        resized = FileRun(file.plan, resize_inputs(file.feeds, self._dynamic_axes[axis], size))
        alignment = replace(self._comparison, file=resized).align(Patches())
        # A tensor of zeros, as from a fully masked input, matches by coincidence.
        values = filter(alignment.reproduces, alignment.matched_values) if alignment else ()
        return {value for value in values if resized.get_sketch(value).buckets.any()}


def list_conversions(difference: Difference) -> list[tuple[int, Conversion]]:
    """The conversions that precede a difference, with their indices: those of enclosing modules, nearest first."""
    pair, trace = difference.pair, difference.pair.alignment.trace
    # Where the file has operators that PyTorch skipped, the branch follows the last common tensor.
    position = pair.index if pair.tensor_slice[0] else pair.consumer or len(trace.tensors)
    preceding = [(index, c) for index, c in enumerate(trace.conversions) if c.position <= position][::-1]
    return sorted(preceding, key=lambda item: not _encloses(item[1], pair))[:MAX_CONVERSION_TRIALS]


def _encloses(conversion: Conversion, pair: Pair) -> bool:
    return any(is_inside(module, conversion.module) for module in pair.modules or ("",))


def _list_constants(difference: Difference) -> list[ir.Value]:
    file, values = difference.pair.alignment.comparison.file, set().union(*difference.pair.value_slice)
    return [value for value in file.shapes if value in values and value not in file.input_dependent]


def _list_scalars(difference: Difference) -> list[float]:
    file = difference.pair.alignment.comparison.file
    scalars = (file.read_tensor(v).item() for v in _list_constants(difference) if math.prod(file.shapes[v]) == 1)
    return [scalar for scalar in dict.fromkeys(scalars) if math.isfinite(scalar)]


def _list_sizes(difference: Difference) -> list[int]:
    """Sizes that the nearby constants or an unrolled loop suggest, then all small ones."""
    file, tolerance = difference.pair.alignment.comparison.file, difference.pair.alignment.comparison.tolerance
    powers = [
        abs(scalar) ** power for scalar in _list_scalars(difference) if scalar for power in (1, -1, 2, -2, 0.5, -0.5)
    ]
    sizes = [round(power) for power in powers if math.isclose(power, round(power), rel_tol=tolerance)]
    sizes += [size for value in _list_constants(difference) for size in file.shapes[value]]
    # An unrolled loop reads one tensor with one node for each iteration.
    sizes += [
        max((sum(step.op == op for step in steps) for steps in file.consumers.values()), default=0)
        for op in ("Gather", "Slice")
    ]
    return list(dict.fromkeys([*(size for size in sizes if size > 1), *range(1, MAX_ENUMERATED_SIZE + 1)]))

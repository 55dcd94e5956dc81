"""Values beyond their type's range, followed until a node absorbs them or until they corrupt a row."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.analysis.fault import Fault, measure_value_range
from whydiff.emulator.emulation import EXACT, Mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.kernels import round_to_dtype
from whydiff.emulator.plan import Step
from whydiff.graph import constants
from whydiff.graph.editing import find_original_nodes
from whydiff.graph.ops import LAYOUT_OPS, PRODUCT_OPS, get_name, is_arithmetic
from whydiff.metrics.deviation import count_corrupted_rows, measure_error
from whydiff.metrics.formats import HALF_FORMATS, MIN_EXTREME_MAGNITUDE, MIN_SATURATING_MASK_MAGNITUDE, Format
from whydiff.metrics.statistics import compute_max_abs, flatten_sequence, is_float_array
from whydiff.metrics.summaries import ValueRange
from whydiff.records import Measurements

# Relative L2 error of a row. An overflow is absorbed once no row is further off, which is about 10 fp16 roundings.
MAX_ABSORBED_ERROR = 5e-3
# It must be absorbed within this many nodes whose true values are in range.
MAX_ABSORPTION_DISTANCE = 10


class RangeOverflow(Measurements):
    op: str
    format: Format
    # The largest operand and result. For a constant: its true value and its stored one.
    before: float
    after: float
    constant: str | None
    corrupted_node: str = ""
    corrupted_row_count: int = 0
    row_count: int = 0
    is_finite: bool = True

    def format_detail(self) -> str:
        name = self.format.name
        cause = (
            f"Inputs reach {self.before:.4g}, so {self.op} gives {self.after:.3g}, past {name}'s {self.format.max:.5g}"
        )
        if self.constant:
            cause = f"The constant {self.constant} is {self.before:.3g}, which {name} stores as {self.after:.5g}"
        damage = "wrong" if self.is_finite else "NaN or Inf"
        return (
            f"{cause}. {self.corrupted_row_count} of {self.row_count} rows of {self.corrupted_node} are then {damage}."
        )


@dataclass(eq=False)
class _Source:
    """Where a value first leaves the range."""

    step: Step
    measurements: RangeOverflow
    values: ValueRange | None
    region: set[str] = field(default_factory=set)
    # The clamped constants that its values meet. Beside such values, a saturated mask masks nothing.
    masks: set[_Source] = field(default_factory=set)
    absorbed_by: str | None = None


@dataclass
class _Taint:
    """A tensor computed with range limits alone. Digits are not rounded, so that only overflow shows."""

    array: Any
    sources: set[_Source]
    distance: int


class OverflowTracker:
    def __init__(self, reference: Interpreter) -> None:
        self._reference = reference
        self._interpreter = Interpreter(reference.plan, {})
        self._sources: list[_Source] = []
        self._taints: dict[ir.Value, _Taint] = {}
        # The sources of each live tensor whose true values are out of range.
        self._out_of_range: dict[ir.Value, set[_Source]] = {}
        self._is_clamped: dict[ir.Value, bool] = {}
        self._has_nan: dict[ir.Value, bool] = {}
        self.max_abs: dict[str, float] = {}
        # Tensors that hold infinities or masks, whose norms say nothing.
        self.extreme_values: set[ir.Value] = set()
        self.nonfinite_origins: dict[Step, bool] = {}

    def observe(self, step: Step) -> bool:
        """Returns whether the step touches a value that is out of range."""
        too_large = [value for value in step.outputs if self._measure_range(step, value)]
        inputs = [value for value in step.inputs if value is not None]
        clamped = [value for value in inputs if value.const_value is not None and self._check_clamped(value)]
        sources = {source for value in inputs for source in self._out_of_range.get(value, ())}
        if clamped or (too_large and not sources):
            sources.add(self._add_source(step, (clamped or too_large)[0]))
        for source in sources:
            source.region.add(step.name)
            source.masks.update(o for o in sources if o.measurements.constant and not source.measurements.constant)
        self._out_of_range.update(dict.fromkeys(too_large, sources))
        if sources or any(value in self._taints for value in inputs):
            self._propagate_taints(step, sources, too_large)
        for value in step.last_used:
            self._taints.pop(value, None)
            self._out_of_range.pop(value, None)
        return bool(sources)

    def create_faults(self) -> list[Fault]:
        return [_create_fault(source) for source in self._sources if source.measurements.corrupted_node]

    def list_harmless(self) -> dict[str, str]:
        harmless = (s for s in self._sources if not s.measurements.corrupted_node and not s.measurements.constant)
        return {source.step.name: source.absorbed_by for source in harmless if source.absorbed_by}

    def _measure_range(self, step: Step, value: ir.Value) -> bool:
        array = self._reference[value]
        if not isinstance(array, np.ndarray) or array.dtype != np.float32 or not array.size:
            return False
        copied = step.inputs[0] if step.op in LAYOUT_OPS and step.op != "Concat" and len(step.outputs) == 1 else None
        if copied is not None and copied.name in self.max_abs:
            max_abs, is_extreme = self.max_abs[get_name(copied)], copied in self.extreme_values
            if copied in self._has_nan:
                self._has_nan[value] = self._has_nan[copied]
        else:
            max_abs = max(float(array.max()), -float(array.min()))
            is_extreme = not max_abs < MIN_EXTREME_MAGNITUDE
            if not math.isfinite(max_abs):
                self._has_nan[value] = has_nan = math.isnan(max_abs)
                if not any(self._has_nan.get(v, -1) >= has_nan for v in step.inputs if v is not None):
                    self.nonfinite_origins[step] = has_nan
                max_abs = compute_max_abs(array)
        self.max_abs[get_name(value)] = max_abs
        if is_extreme:
            self.extreme_values.add(value)
        return max_abs > _get_limit(value)

    def _check_clamped(self, value: ir.Value) -> bool:
        if value not in self._is_clamped:
            has_source = value.dtype in HALF_FORMATS and constants.get_source_tensor(value) is not None
            self._is_clamped[value] = has_source and compute_max_abs(self._reference[value]) > _get_limit(value)
        return self._is_clamped[value]

    def _add_source(self, step: Step, value: ir.Value) -> _Source:
        assert value.dtype is not None
        array, format, constant = self._reference[value], HALF_FORMATS[value.dtype], None
        if value.const_value is not None:
            index, constant = np.argmax(np.where(np.isfinite(array), np.abs(array), 0)), get_name(value)
            before, after = array.flat[index], self._reference.plan.get_constant(value, source=False).flat[index]
        else:
            operands = [self._reference[v] for v in step.inputs if v is not None and v.const_value is None]
            numbers = (array for array in operands if isinstance(array, np.ndarray) and array.dtype.kind in "fi")
            before, after = max(map(compute_max_abs, numbers), default=0), self.max_abs[get_name(value)]
        measurements = RangeOverflow(op=step.op, format=format, before=before, after=after, constant=constant)
        values = measure_value_range(get_name(value), array, format.name, format.tiny, format.max)
        self._sources.append(_Source(step, measurements, values))
        return self._sources[-1]

    def _propagate_taints(self, step: Step, sources: set[_Source], too_large: list[ir.Value]) -> None:
        tainted = {value: self._taints[value] for value in step.inputs if value in self._taints}
        if step.op in PRODUCT_OPS and tainted:
            for value, taint in tainted.items():
                self._record_corruption(taint, value)
            return
        sources = sources.union(*(taint.sources for taint in tainted.values()))
        if all(source.measurements.corrupted_node for source in sources):
            return
        operands = [tainted[value].array if value in tainted else self._get_operand(value) for value in step.inputs]
        distance = max((taint.distance for taint in tainted.values()), default=0)
        mode = Mode(narrow=True) if step.quantizes else EXACT
        for value, result in zip(step.outputs, self._interpreter.try_compute(step, operands, mode), strict=True):
            if not value.name:
                continue
            if (
                value in too_large
                and value.dtype
                and np.shape(result) == self._reference[value].shape
                and is_float_array(result)
            ):
                # What should be out of range is stored as the type holds it, so a mask absorbs a small score.
                is_beyond = np.maximum(np.abs(result), np.abs(self._reference[value])) > _get_limit(value)
                taint = _Taint(np.where(is_beyond, round_to_dtype(result, value.dtype), result), sources, distance)
            elif count_corrupted_rows(result, self._get_expected(step, value, mode), MAX_ABSORBED_ERROR)[0]:
                taint = _Taint(result, sources, distance + is_arithmetic(step.node))
            else:
                for source in sources:
                    source.absorbed_by = step.name
                continue
            is_output = value.is_graph_output() and value.graph is self._reference.plan.model.graph
            if taint.distance > MAX_ABSORPTION_DISTANCE or is_output:
                self._record_corruption(taint, value)
            else:
                self._taints[value] = taint

    def _get_expected(self, step: Step, value: ir.Value, mode: Mode) -> Any:
        if mode is EXACT:
            return flatten_sequence(self._reference[value])
        return self._interpreter.try_compute(step, [v and self._reference[v] for v in step.inputs], mode)[0]

    def _get_operand(self, value: ir.Value | None) -> Any:
        if value is not None and self._is_clamped.get(value):
            return self._reference.plan.get_constant(value, source=False)
        return self._reference.get_operand(value)

    def _record_corruption(self, taint: _Taint, value: ir.Value) -> None:
        expected = flatten_sequence(self._reference[value])
        if is_float_array(expected) and compute_max_abs(expected) > MIN_SATURATING_MASK_MAGNITUDE:
            if measure_error(taint.array, expected) < MAX_ABSORBED_ERROR:
                return
        corrupted_row_count, row_count = count_corrupted_rows(taint.array, expected, MAX_ABSORBED_ERROR)
        # A mask is absorbed everywhere else. Where it meets a computed overflow, that one is at fault.
        for source in [source for source in taint.sources if not source.measurements.constant] or taint.sources:
            if not source.measurements.corrupted_node:
                source.measurements = replace(
                    source.measurements,
                    corrupted_node=get_name(find_original_nodes(self._reference.plan.producers[value].node)[0]),
                    corrupted_row_count=corrupted_row_count,
                    row_count=row_count,
                    is_finite=not is_float_array(taint.array) or bool(np.isfinite(taint.array).all()),
                )


def _get_limit(value: ir.Value) -> float:
    """The largest magnitude that still rounds to a finite value."""
    format = HALF_FORMATS.get(value.dtype or ir.DataType.FLOAT)
    return format.max * (1 + format.noise) if format else math.inf


def _create_fault(source: _Source) -> Fault:
    consumers = sorted({node.op_type for node in source.step.node.successors() if is_arithmetic(node)})
    return Fault(
        cause="overflow",
        measurements=source.measurements,
        nodes=(source.step.name,),
        region=frozenset(source.region).union(*(mask.region for mask in source.masks)),
        pattern=(source.step.op, *consumers[:1]),
        local_error=math.inf,
        corrupts_rows=True,
        constants=(source.measurements.constant,) if source.measurements.constant else (),
        values=source.values,
    )

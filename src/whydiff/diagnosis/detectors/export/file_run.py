"""The tensors of one fp32 run of the ONNX file, searchable by value."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from whydiff.diagnosis.detectors.export.sketches import BUCKET_COUNT, Sketch, compute_sketch, estimate_errors
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.ops import SHAPE_OPS, get_name, get_operands
from whydiff.tensors import Array, Feeds, Spool

# These read only their operand's shape.


def collect_reachable[Item](roots: Iterable[Item], list_next: Callable[[Item], Iterable[Item]]) -> set[Item]:
    reached = set(pending := list(roots))
    while pending:
        pending += (items := set(list_next(pending.pop())) - reached)
        reached |= items
    return reached


def find_input_dependent_values(model: ir.Model) -> set[ir.Value]:
    """The main graph's values that depend on an input's elements, and not only on its shape."""
    dependent = set(model.graph.inputs)
    for node in model.graph:
        if node.op_type not in SHAPE_OPS and not dependent.isdisjoint(get_operands(node)):
            dependent.update(node.outputs)
    return dependent


class FileRun:
    def __init__(self, plan: ExecutionPlan, feeds: Feeds) -> None:
        self.plan, self.feeds = plan, feeds
        self.outputs = {get_name(value): value for value in plan.model.graph.outputs}
        self.input_dependent = set(plan.model.graph.inputs)
        self.producers: dict[ir.Value, Step] = {}
        self.consumers: dict[ir.Value, list[Step]] = {}
        # Of numeric tensors, in execution order.
        self.shapes: dict[ir.Value, tuple[int, ...]] = {}
        self._spool, self._spool_indices = Spool(), dict[ir.Value, int]()
        self._sketches: dict[ir.Value, Sketch] = {}
        self._by_size: dict[int, tuple[list[ir.Value], Array]] = {}
        interpreter = Interpreter(plan, feeds)
        for value in plan.model.graph.inputs:
            self._store_tensor(value, interpreter[value])
        for step in run_lockstep(interpreter):
            for value in filter(None, step.inputs):
                self.consumers.setdefault(value, []).append(step)
                self._store_constant(value)
            for value in step.outputs:
                self.producers[value] = step
                self._store_tensor(value, interpreter[value])
            condition = step.branch_of.inputs if step.branch_of else ()
            if step.op not in SHAPE_OPS and not self.input_dependent.isdisjoint((*step.inputs, *condition)):
                self.input_dependent.update(step.outputs)
        for value in self.outputs.values():
            self._store_constant(value)

    def read_tensor(self, value: ir.Value) -> Array:
        is_constant = value.const_value is not None
        array = self.plan.get_constant(value, True) if is_constant else self._spool[self._spool_indices[value]][""]
        self.plan.step_cache.clear()
        return np.asarray(array)

    def get_sketch(self, value: ir.Value) -> Sketch:
        if value not in self._sketches:
            self._sketches[value] = compute_sketch(self.read_tensor(value))
        return self._sketches[value]

    def find_matches(self, sketch: Sketch, tolerance: float) -> dict[ir.Value, float]:
        """The values within a relative L2 error of `tolerance`, with their errors."""
        if sketch.size not in self._by_size:
            values = [value for value, shape in self.shapes.items() if np.prod(shape) == sketch.size]
            buckets = np.reshape([self.get_sketch(value).buckets for value in values], (-1, BUCKET_COUNT))
            self._by_size[sketch.size] = values, buckets
        values, buckets = self._by_size[sketch.size]
        errors = estimate_errors(buckets, sketch)
        return {values[index]: float(errors[index]) for index in np.flatnonzero(errors <= tolerance)}

    def list_operands(self, value: ir.Value) -> list[ir.Value]:
        step = self.producers.get(value)
        return [] if step is None or step.op in SHAPE_OPS else list(filter(None, step.inputs))

    def list_results(self, value: ir.Value) -> list[ir.Value]:
        return [result for step in self.consumers.get(value, ()) if step.op not in SHAPE_OPS for result in step.outputs]

    def _store_constant(self, value: ir.Value) -> None:
        if value.const_value is not None and value.dtype != ir.DataType.STRING:
            self.shapes.setdefault(value, tuple(value.const_value.shape.numpy()))

    def _store_tensor(self, value: ir.Value, array: object) -> None:
        if isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf":
            self.shapes[value], self._sketches[value] = array.shape, compute_sketch(np.asarray(array))
            self._spool_indices[value] = len(self._spool)
            self._spool.append({"": np.asarray(array)})

"""The smallest part of a model that still fails on the target."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff import search
from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.interpreter import Interpreter, compute_tensors
from whydiff.emulator.plan import ExecutionPlan
from whydiff.errors import ModelError, TargetCrashedError, TargetFailedError
from whydiff.graph import constants
from whydiff.graph.cutting import extract_subgraph
from whydiff.graph.ops import RANDOM_OPS, get_name, get_operands, iterate_nodes
from whydiff.graph.random_ops import freeze_random_ops
from whydiff.graph.sizes import find_shape_values
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.formats import get_min_noise_floor
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.targets.emulate import emulate_model
from whydiff.tensors import Feeds

MAX_REDUCTION_TRIALS = 40
# Integer tensors of up to this many elements can be sizes and axes, which a runtime requires as constants.
SHAPE_SIZE = 8


@dataclass(frozen=True)
class Failure:
    model: ir.Model
    feeds: Feeds
    expected: Feeds
    error: float
    # The relative L2 error that expected rounding stays below.
    tolerance: float


class Reducer:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._case = diagnosis, diagnosis.case
        self._plan = ExecutionPlan(self._case.model, self._case.plugins)
        self._feeds = self._case.samples[diagnosis.reported_score.sample]
        self._is_rounding = not any(f.cause in ("runtime-bug", "unexplained") for f in diagnosis.confirmed_faults)
        self._has_crashed = isinstance(diagnosis.initial.failure, TargetCrashedError)
        self._sizes = find_shape_values(self._case.model.graph)
        self._nodes: dict[ir.Node, None] = {}
        for node in self._case.model.graph:
            if node.op_type in RANDOM_OPS or any(
                v.is_graph_input() or v.producer() in self._nodes for v in get_operands(node)
            ):
                self._nodes[node] = None

    def find_smallest(self) -> Failure | None:
        found: list[Failure] = []

        def fails_with_nodes(nodes: Collection[ir.Node]) -> bool:
            self._case.progress(f"Trying {len(nodes)} nodes on {self._case.target.name}", None)
            if failure := self.check(*self._extract_nodes(set(nodes))):
                found[:] = [failure]
            return failure is not None

        if (start := next(filter(fails_with_nodes, filter(None, self._generate_neighbourhoods())), None)) is None:
            return self.check(self._case.model.clone(), self._feeds)
        search.minimize_subset([node for node in self._nodes if node in start], fails_with_nodes, MAX_REDUCTION_TRIALS)
        return found[0]

    def check(self, model: ir.Model, feeds: Feeds) -> Failure | None:
        """Runs the model on the target, and returns how it fails, if it does."""
        case, diagnosis, model = self._case, self._diagnosis, freeze_random_ops(model)
        try:
            expected = Interpreter(ExecutionPlan(model, case.plugins), feeds, is_reference=True).run()
        except ModelError:
            return None
        for value in model.graph.outputs:
            if value.shape is None and isinstance(array := expected[get_name(value)], np.ndarray):
                value.shape = ir.Shape(array.shape)
        noise_floor = NoiseFloor(min_noise_floor=get_min_noise_floor(diagnosis.baseline.formats))
        if not self._is_rounding:
            emulated = emulate_model(model, [feeds], case.target.arithmetic, case.plugins)[0]
            noise_floor = noise_floor.add_sample(emulated, expected)
        tolerance = NOISE_MARGIN * max(noise_floor.min_noise_floor, get_max_error(noise_floor.floors))
        try:
            actual = case.target.run(model, [feeds]).outputs[0]
        except TargetFailedError as error:
            crashes_too = self._has_crashed and isinstance(error, TargetCrashedError)
            return Failure(model, feeds, expected, np.inf, tolerance) if crashes_too else None
        remaining_error = get_max_error(noise_floor.measure(actual, expected))
        if diagnosis.reported_score.meets_tolerance is False:
            failed = not all(case.tolerance.is_met(actual[name], expected[name]) for name in expected)
            tolerance = remaining_error / 2
        else:
            failed = remaining_error > tolerance
        return Failure(model, feeds, expected, remaining_error, tolerance) if failed and not self._has_crashed else None

    def _generate_neighbourhoods(self) -> Iterator[set[ir.Node]]:
        """The faulty nodes, and ever more of the model around them."""
        faults = self._diagnosis.confirmed_faults
        candidates = [fault for fault in faults if self._is_rounding or fault.cause == "runtime-bug"]
        named = next((set(fault.region) for fault in candidates if fault.region), set())
        named = named or {name for fault in faults[: self._is_rounding] for name in fault.nodes[:1]}
        near = {top for top in self._nodes if any(node.name in named for node in iterate_nodes([top]))}
        steps = 1
        while near and len(near) < len(self._nodes):
            yield set(near)
            size = len(near)
            for _ in range(steps):
                near |= {n for node in near for n in node.predecessors() if n in self._nodes}
            for _ in range(steps // 2 + (len(near) == size)):
                near |= {n for node in near for n in node.successors() if n in self._nodes}
            near, steps = (near if len(near) > size else set()), 2 * steps
        yield set(self._nodes)

    def _extract_nodes(self, nodes: set[ir.Node]) -> tuple[ir.Model, Feeds]:
        ordered = [node for node in self._nodes if node in nodes]
        consumed = dict.fromkeys(value for node in ordered for value in get_operands(node))
        outside = [
            v for v in consumed if v.is_graph_input() or (v.producer() in self._nodes and v.producer() not in nodes)
        ]
        produced = [value for node in ordered for value in node.outputs if value.uses() or value.is_graph_output()]
        tensors = compute_tensors(self._plan, self._feeds, [get_name(value) for value in outside])
        with np.errstate(all="ignore"):
            feeds = {get_name(v): _cast_to_declared(tensors[get_name(v)], v) for v in outside}
        model = extract_subgraph(
            self._case.model, feeds, [get_name(value) for value in produced if value not in consumed]
        )
        sizes = {value.name for value in self._sizes}
        for value in list(model.graph.inputs):
            array = feeds[get_name(value)]
            if value.name in sizes and value.dtype == ir.DataType.INT64 and np.size(array) <= SHAPE_SIZE:
                model.graph.inputs.remove(value)
                constants.assign_tensor(value, ir.tensor(array))
                model.graph.initializers.add(value)
        return model, {get_name(value): feeds[get_name(value)] for value in model.graph.inputs}


def _cast_to_declared(array: Any, value: ir.Value) -> Any:
    return array.astype(value.dtype.numpy()) if isinstance(array, np.ndarray) and value.dtype else array

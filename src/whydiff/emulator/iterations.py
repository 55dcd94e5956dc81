"""The body of a Loop or a Scan as a plan of its own, run one iteration at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.ops import get_name, get_subgraphs
from whydiff.tensors.spec import Feeds


def create_body_plan(plan: ExecutionPlan, step: Step) -> ExecutionPlan:
    """The outer tensors that the body reads are further inputs of the plan."""
    model = ir.Model(get_subgraphs(step.node)[0], ir_version=plan.model.ir_version)
    body_plan = ExecutionPlan(model, plan.plugins)
    body_plan.opsets = plan.opsets
    body_plan.inputs += tuple(value for value in step.inputs[len(step.node.inputs) :] if value is not None)
    return body_plan


def iterate_body(body_plan: ExecutionPlan, step: Step, operands: Sequence[Any]) -> Iterator[tuple[Feeds, Feeds]]:
    """Yields the exact inputs and outputs of each iteration."""
    explicit, captured = operands[: len(step.node.inputs)], operands[len(step.node.inputs) :]
    output_names = list(map(get_name, body_plan.model.graph.outputs))

    def run_iteration(arguments: Sequence[Any]) -> tuple[Feeds, Feeds]:
        feeds = dict(zip(map(get_name, body_plan.inputs), (*arguments, *captured), strict=True))
        return feeds, Interpreter(body_plan, feeds, is_reference=True).run()

    if step.op == "Loop":
        trip_count, condition, *state = (*explicit, None)[: max(len(explicit), 2)]
        state.insert(0, np.array(True) if condition is None else condition)
        for index in itertools.count() if trip_count is None else range(trip_count.item()):
            if not np.all(state[0]):
                return
            yield (iteration := run_iteration([np.array(index, np.int64), *state]))
            state = [iteration[1][name] for name in output_names[: len(state)]]
        return
    attributes = step.node.attributes
    scan_count = attributes["num_scan_inputs"].as_int()
    axes, directions = (
        attributes.get_ints(n) or [0] * scan_count for n in ("scan_input_axes", "scan_input_directions")
    )
    scanned = [
        np.moveaxis(array, axis, 0)[:: -1 if is_reversed else 1]
        for array, axis, is_reversed in zip(explicit[-scan_count:], axes, directions, strict=True)
    ]
    state = list(explicit[:-scan_count])
    for slices in zip(*scanned, strict=True):
        yield (iteration := run_iteration([*state, *map(np.array, slices)]))
        state = [iteration[1][name] for name in output_names[: len(state)]]

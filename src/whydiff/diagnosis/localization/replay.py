"""Recomputing each exposed tensor from the target's own earlier ones, so that only its own error shows."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.emulation import get_format
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.ops import get_name, is_float
from whydiff.metrics.deviation import Deviation, measure_deviation, measure_error
from whydiff.metrics.formats import FP32, HALF_FORMATS
from whydiff.records import Record
from whydiff.tensors.spec import Array, Feeds

# A subgraph is wrong where the target is this many times further off than its arithmetic explains.
UNEXPLAINED_MARGIN = 4.0
# Whole numbers up to this are counts and masks, which even bf16 holds exactly.
MAX_EXACT_INTEGER = 256


class Replay(Record):
    # The exposed tensors that the earlier ones do not explain, with their errors.
    mismatched: dict[ir.Value, float]
    # The error of each boundary tensor, computed from the boundary before it and from nothing between them.
    boundary_errors: dict[ir.Value, float]
    # The first decision that the target's own values flip.
    flipped_node: str | None


def replay_tensors(
    diagnosis: Diagnosis,
    plan: ExecutionPlan,
    feeds: Feeds,
    observed: Feeds,
    boundary: Collection[ir.Value],
    output_error: float,
) -> Replay:
    diagnosis.case.start_stage("Replaying from the target's tensors", plan)
    mode, near_ties, flipped_node = diagnosis.case.mode, diagnosis.prediction.statistics.near_ties, None
    exact, from_boundary = (Interpreter(plan, feeds, mode._replace(narrow=False, tf32=False)) for _ in range(2))
    emulated, reference = Interpreter(plan, feeds, mode._replace(dither=1)), Interpreter(plan, feeds)
    mismatched, boundary_errors = {}, {}
    # For each tensor: the minimum noise floor of the formats since the last exposed one. Infinite after a NaN.
    min_floors: dict[ir.Value | None, float] = {}
    for step in run_lockstep(exact, from_boundary, emulated, *[reference] * bool(near_ties)):
        if step.name in near_ties and not np.array_equal(exact[step.outputs[-1]], reference[step.outputs[-1]]):
            flipped_node = flipped_node or step.name
        format = get_format(step, mode)
        # A fault of a few roundings must stay visible in its own subgraph.
        step_floor = max(min(format.min_noise_floor, output_error / (2 * UNEXPLAINED_MARGIN)), format.noise)
        floor = max(step_floor, FP32.min_noise_floor, *(min_floors.get(value, 0.0) for value in step.inputs))
        for value in step.outputs:
            min_floors[value] = floor
            if value.name not in observed or value.graph is not plan.model.graph:
                continue
            actual = upcast_to_fp32(observed[get_name(value)])
            deviation = measure_deviation(actual, exact[value])
            if deviation.error > floor / 10 and _is_unexplained(deviation, emulated[value], exact[value], floor):
                mismatched[value] = deviation.error
            if value in boundary:
                boundary_errors[value] = measure_error(actual, from_boundary[value])
            if (
                isinstance(actual, np.ndarray)
                and actual.shape == np.shape(exact[value])
                and actual.dtype.kind in "fiub"
            ):
                actual = actual.astype(np.float32 if is_float(value) else exact[value].dtype, copy=False)
                is_nonfinite = np.isnan(actual).any() or (np.isinf(deviation.error) and np.isinf(actual).any())
                min_floors[value] = np.inf if is_nonfinite else FP32.min_noise_floor
                emulated.set_value(value, _perturb_last_bit(actual, value, step.position))
                for interpreter in (exact, from_boundary) if value in boundary else (exact,):
                    interpreter.set_value(value, actual)
            elif deviation.error:
                min_floors[value] = np.inf
    return Replay(mismatched=mismatched, boundary_errors=boundary_errors, flipped_node=flipped_node)


def _perturb_last_bit(actual: Array, value: ir.Value, seed: int) -> Array:
    """A 16-bit output can be a rounded copy, while the next kernel reads more digits. So its last bit is uncertain."""
    if value.dtype not in HALF_FORMATS:
        return actual
    noise = np.random.default_rng(seed).uniform(-2, 2, actual.shape) * HALF_FORMATS[value.dtype].noise
    return np.where(
        (actual == np.rint(actual)) & (np.abs(actual) <= MAX_EXACT_INTEGER), actual, actual * (1 + noise)
    ).astype(np.float32)


def _is_unexplained(deviation: Deviation, emulated: object, exact: object, min_floor: float) -> bool:
    """One bad row counts, though it may vanish in the whole tensor's error."""
    floor = measure_deviation(emulated, exact)
    in_a_row = deviation.max_row_error > 2 * UNEXPLAINED_MARGIN * max(floor.max_row_error, 2 * min_floor)
    return in_a_row or deviation.error > UNEXPLAINED_MARGIN * max(floor.error, min_floor)

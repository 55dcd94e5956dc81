"""Which output elements a near-tie can change: runs in which every close decision goes the other way."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.emulator.emulation import Mode, get_format
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.cutting import find_ancestors
from whydiff.graph.ops import get_name
from whydiff.metrics.formats import FP32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.ordering import IndexCandidates
from whydiff.metrics.residual_tests import estimate_variance
from whydiff.metrics.statistics import estimate_rms, is_float_array
from whydiff.tensors.spec import Array, Feeds

# Standard deviations of its rounding noise within which a value is tied with a threshold or with another value.
NEAR_TIE_MARGIN = 4.0
ORDER_PRESERVING_OPS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"})
RANKING_OPS = frozenset({"TopK", "ArgMax", "ArgMin", "Hardmax"})


def run_with_flipped_ties(
    plan: ExecutionPlan, feeds: Feeds, mode: Mode, exact_nodes: Collection[str] = ()
) -> list[Feeds]:
    """Two exact runs, in which the operands of each decision move by their noise in opposite directions."""
    if not any(step.is_discontinuous for step in plan.steps.values()):
        return []
    reference, emulated = Interpreter(plan, feeds), Interpreter(plan, feeds, mode._replace(dither=1), exact_nodes)

    def shift_operands(direction: int, step: Step, operands: list[Any]) -> list[Any]:
        min_noise = max(get_format(step, mode).noise, FP32.min_noise_floor / NEAR_TIE_MARGIN)
        for index, value in enumerate(step.inputs if step.is_discontinuous else ()):
            shift = _compute_shift(step, index, reference[value], emulated[value], min_noise) if value else None
            if shift is not None and np.shape(operands[index]) == shift.shape:
                operands[index] = np.asarray(operands[index] + direction * shift, np.float32)
        return operands

    flipped = [Interpreter(plan, feeds, edit_operands=functools.partial(shift_operands, sign)) for sign in (1, -1)]
    for step in run_lockstep(reference, emulated, *flipped):
        for value in step.outputs[step.op == "TopK" :] if step.is_discontinuous else ():
            emulated.set_value(value, reference[value])
    return [interpreter.get_outputs() for interpreter in flipped]


def find_index_candidates(step: Step, reference: Interpreter, emulated: Interpreter) -> dict[str, IndexCandidates]:
    """For the outputs that hold this step's indices, unless an earlier decision can change its scores."""
    if step.op not in ("ArgMax", "ArgMin") or (source := step.inputs[0]) is None:
        return {}
    names, scores = list(_list_index_outputs(step.outputs[0])), reference[source]
    if not names or not is_float_array(scores) or not scores.size or np.shape(emulated[source]) != scores.shape:
        return {}
    steps = reference.plan.steps
    if any(n.name not in steps or steps[n.name].is_discontinuous for n in find_ancestors([source])):
        return {}
    axis, min_noise = get_ranking_axis(step), max(get_format(step, emulated.mode).noise, FP32.min_noise_floor)
    rows, errors = (
        np.moveaxis(array, axis, -1).reshape(-1, scores.shape[axis])
        for array in (scores if step.op == "ArgMax" else -scores, np.abs(emulated[source] - scores))
    )
    best = rows.max(axis=1, keepdims=True)
    noise = np.maximum(errors.max(axis=1, keepdims=True), min_noise * np.abs(best))
    noise = np.maximum(noise, max(estimate_rms(errors), min_noise * estimate_rms(best)))
    gaps = np.nan_to_num((best - rows) / noise).clip(0, np.iinfo(np.uint8).max).astype(np.uint8)
    return dict.fromkeys(names, IndexCandidates(gaps, NEAR_TIE_MARGIN * NOISE_MARGIN))


def _list_index_outputs(value: ir.Value) -> Iterator[str]:
    if value.is_graph_output() and value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth > 8:
        yield get_name(value)
    for node in value.consumers():
        if node.op_type in ORDER_PRESERVING_OPS and node.inputs[0] is value:
            yield from _list_index_outputs(node.outputs[0])


def get_ranking_axis(step: Step) -> int:
    return step.node.attributes.get_int("axis", 0 if step.op.startswith("Arg") else -1)


def _compute_shift(step: Step, index: int, expected: Any, emulated: Any, min_noise: float) -> Array | None:
    """The signed distance by which operand `index` moves. Neighbours in a ranking move towards each other."""
    if getattr(expected, "dtype", None) != np.float32 or np.shape(emulated) != expected.shape or not expected.size:
        return None
    error, signal = (np.nan_to_num(np.atleast_1d(a), posinf=0, neginf=0) for a in (emulated - expected, expected))
    error, signal = error.astype(np.float64) ** 2, signal.astype(np.float64) ** 2
    variance = np.maximum(np.maximum(estimate_variance(error, signal), error), min_noise**2 * signal)
    shift = NEAR_TIE_MARGIN * np.sqrt(variance).reshape(expected.shape)
    if not error.any():
        # Whole numbers that no rounding has touched are counts and masks.
        shift = np.where(expected == np.rint(expected), 0, shift)
    if step.op in RANKING_OPS or (step.op == "NonMaxSuppression" and index == 1):
        axis = get_ranking_axis(step)
        return np.where(np.argsort(np.argsort(expected, axis), axis) % 2, shift, -shift)
    return np.asarray(-shift if index % 2 else shift)

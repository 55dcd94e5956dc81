"""Quantizers whose scale clips their tensor, or is too coarse for it."""

from __future__ import annotations

import math

import numpy as np

from whydiff.analysis.backward_slice import ActivationCache
from whydiff.analysis.fault import TOTAL_LOSS_ERROR, Fault, measure_value_range
from whydiff.emulator.emulation import Mode, compute_step
from whydiff.emulator.plan import Step
from whydiff.emulator.quantizers import get_parameters
from whydiff.graph.ops import DATA_MOVEMENT_OPS, get_name
from whydiff.graph.quantizers import get_consumer_limits
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import INT8, MIN_EXTREME_MAGNITUDE
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.residual_tests import MIN_SLICE_SIZE
from whydiff.metrics.statistics import compute_max_abs, reshape_to_rows, sum_row_squares
from whydiff.records import Measurements
from whydiff.tensors import Array

# A slice with a smaller fraction of nonzero values changes by a large factor under any rounding.
MIN_DENSE_FRACTION = 0.75
# Of the largest squared norm. A slice below it, which is 10,000 times smaller, is not examined.
MIN_SLICE_ENERGY = 1e-8


class BadScale(Measurements):
    scale: float
    limit: float
    max_abs: float
    clipped_fraction: float
    # The median of the values within two steps of 0. None where clipping makes most of the error.
    small_value: float | None
    node: str
    error: float

    def format_detail(self) -> str:
        problem = f"ends at {self.limit:.3g}, but values reach {self.max_abs:.3g}: {self.clipped_fraction:.1%} clip"
        if self.small_value is not None:
            problem = f"spans values up to {self.limit:.3g}, and is too large for those near {self.small_value:.2g}"
        return f"The scale {self.scale:.3g} {problem}. From this alone, {self.node} is off by {self.error:.2g}."


def examine_quantizer(step: Step, cache: ActivationCache, mode: Mode) -> Fault | None:
    """Replays one quantizer on the reference's tensor."""
    assert step.format is not None
    result = compute_step(cache.reference.plan, step, [cache[value] for value in step.inputs], mode)[0]
    actual, expected = (_clip_as_consumed(step, array) for array in (result, cache[step.outputs[0]]))
    if compute_max_abs(expected) > MIN_EXTREME_MAGNITUDE:
        # A mask only has to stay far below the other values, so those are what counts.
        is_unmasked = np.abs(expected) < MIN_EXTREME_MAGNITUDE
        actual, expected = actual[is_unmasked], expected[is_unmasked]
    error, slice_error = (
        measure_error(actual, expected),
        _measure_slice_error(actual, expected) if _is_last(step) else 0.0,
    )
    # A bias in int32 has the step of the int8 products that it joins, so it need be no finer than they are.
    if error > NOISE_MARGIN * max(step.format.min_noise_floor, INT8.min_noise_floor) or slice_error > TOTAL_LOSS_ERROR:
        return create_quantizer_fault(step, cache, max(error, slice_error))
    return None


def _measure_slice_error(actual: Array, expected: Array) -> float:
    """The largest relative L2 error of one row, column or plane, among those that are mostly nonzero."""
    row_pairs = [(reshape_to_rows(actual - expected), reshape_to_rows(expected))]
    row_pairs.append((row_pairs[0][0].T, row_pairs[0][1].T))
    if expected.ndim > 2:
        shape = (expected.shape[0] * expected.shape[1], -1)
        row_pairs.append((row_pairs[0][0].reshape(shape), expected.reshape(shape)))
    errors = [0.0]
    for difference, rows in row_pairs:
        if rows.shape[1] >= MIN_SLICE_SIZE:
            norms = sum_row_squares(rows)
            is_dense = (np.count_nonzero(rows, 1) > MIN_DENSE_FRACTION * rows.shape[1]) & (
                norms > MIN_SLICE_ENERGY * norms.max()
            )
            errors.append(math.sqrt((sum_row_squares(difference)[is_dense] / norms[is_dense]).max(initial=0.0)))
    return max(errors)


def _clip_as_consumed(step: Step, array: Array) -> Array:
    """Tools give a tensor the range of the Relu or Clip that reads it, since what that cuts off does not matter."""
    low, high = get_consumer_limits(step.dequantizers)
    return array if (low, high) == (-np.inf, np.inf) else np.asarray(np.clip(array, low, high))


def _is_last(step: Step) -> bool:
    """In an output, every channel counts, however small."""
    pending = list(step.dequantizers)
    for node in pending:
        if node.outputs[0].is_graph_output():
            return True
        pending += [
            consumer
            for consumer in node.successors()
            if consumer.op_type in DATA_MOVEMENT_OPS and consumer not in pending
        ]
    return False


def create_quantizer_fault(step: Step, cache: ActivationCache, error: float, root: Step | None = None) -> Fault:
    """`root` is the later node at which `error` was measured, if any."""
    assert step.format is not None
    expected = _clip_as_consumed(step, cache[step.outputs[0]])
    parameters = get_parameters(step.node, [cache[value] for value in step.inputs])
    low, high = parameters.bounds
    scale, limit = float(np.median(parameters.scale)), float(np.max(np.maximum(high, -low)))
    clips = root is None and measure_error(np.clip(expected, low, high), expected) > error / 2
    small = np.abs(expected[(expected != 0) & (np.abs(expected) < 2 * scale)])
    names = (step.name, *map(get_name, step.dequantizers))
    measurements = BadScale(
        scale=scale,
        limit=limit,
        max_abs=compute_max_abs(expected),
        clipped_fraction=float(np.mean((expected < low) | (expected > high))),
        small_value=None if clips else float(np.median(small)) if small.size else scale,
        node=(root or step).name,
        error=error,
    )
    return Fault(
        cause="quantization",
        measurements=measurements,
        nodes=names,
        region=frozenset(names),
        pattern=("clips" if clips else "coarse", step.op),
        local_error=error,
        values=measure_value_range(get_name(step.outputs[0]), expected, step.format.name, scale, limit),
    )

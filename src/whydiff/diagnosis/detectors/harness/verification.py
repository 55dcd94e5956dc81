"""Whether a mistake reproduces the outputs to their noise, and whether chance or a runtime bug would do so too."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from whydiff.analysis.baseline import Baseline
from whydiff.analysis.case import Case
from whydiff.analysis.noise_sampling import resample_rounding
from whydiff.analysis.prediction import Prediction, predict
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.errors import ModelError
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.statistics import is_float_array
from whydiff.tensors.spec import Array, Feeds

# Bits. One of a hundred wrong hypotheses matches this well by chance in under 1% of diagnoses.
MIN_EVIDENCE_BITS = 14
# Output values per fitted parameter. A pooled output depends on little more than each channel's mean and variance.
MIN_VALUES_PER_PARAMETER = 3
# The relative precision of fp32, beyond which agreement is no further evidence.
MAX_PRECISION = 2.0**-24
# Of the change that a mistake causes. A node's gain or offset is equivalent to it if it leaves less.
MAX_EQUIVALENT_FRACTION = 0.05
# Each costs a pass over the model.
MAX_EQUIVALENT_NODES = 4


def has_enough_evidence(mistake: Mistake, actual: Feeds, expected: Feeds, residuals: Feeds) -> bool:
    """A class label, a saturated output or a few values that were fitted match some wrong hypothesis by chance."""
    if any(actual[name].shape != expected[name].shape for name in residuals):
        return True
    may_saturate = mistake.role == "input"
    bits = np.concatenate([_count_bits(actual[n], expected[n], residuals[n], may_saturate) for n in residuals])
    bits = np.sort(bits[bits > 0])
    if bits.size < MIN_VALUES_PER_PARAMETER * mistake.parameter_count:
        return False
    return float(bits[: bits.size - mistake.parameter_count].sum()) >= MIN_EVIDENCE_BITS


def _count_bits(actual: Array, expected: Array, residual: Array, may_saturate: bool) -> Array:
    """Each float counts by the factor by which `residual` is below its error, and each discrete value as one bit.

    Any input that is far out of range drives probabilities to 0 or 1, and labels to a single class.
    """
    values, reference, residual = (np.ravel(array).astype(np.float64) for array in (actual, expected, residual))
    error = np.nan_to_num(np.abs(values - reference), nan=float(np.finfo(np.float32).max))
    if not is_float_array(expected):
        return (error > 0) * (residual == 0) * np.where(may_saturate, values != np.median(values), 1.0)
    resolution = MAX_PRECISION * np.maximum(error, np.abs(reference))
    if may_saturate:
        error = np.minimum.reduce([error, np.abs(values), np.abs(1 - np.abs(values))])
        resolution = np.maximum(MAX_PRECISION * np.abs(values), np.finfo(np.float32).tiny)
    return np.log2(error / np.maximum(np.abs(residual), resolution))


def is_within_noise(case: Case, prediction: Prediction, baseline: Baseline, sample: int, outputs: Feeds) -> bool:
    if baseline.noise_floors[sample].is_within_noise(outputs, baseline.fp32_outputs[sample]):
        return True
    baseline, _ = resample_rounding(case, prediction, baseline, sample, outputs)
    return baseline.noise_floors[sample].is_within_noise(outputs, baseline.fp32_outputs[sample])


def is_reproduced(case: Case, samples: Sequence[Feeds], outputs: Sequence[Feeds]) -> bool:
    """Whether `outputs` are the model's on `samples`. Rounding noise depends on the inputs, so it is sampled anew."""
    case = replace(case, samples=replace(case.samples, feeds=samples))
    try:
        prediction, baseline = predict(case)
    except ModelError:
        return False
    return all(is_within_noise(case, prediction, baseline, index, actual) for index, actual in enumerate(outputs))


def find_equivalent_node(case: Case, feeds: Feeds, mistaken_feeds: Feeds) -> str | None:
    """A node where a uniform gain or offset changes the outputs as `mistaken_feeds` does."""
    original, mistaken = Interpreter(case.plan, feeds), Interpreter(case.plan, mistaken_feeds)
    candidates: list[tuple[str, Feeds]] = []
    for step in run_lockstep(original, mistaken):
        for value in step.outputs:
            if (changed := _fit_gain_or_offset(original[value], mistaken[value])) is not None:
                # The last candidate is kept, since the first few may each be on one branch of several.
                candidates[MAX_EQUIVALENT_NODES - 1 :] = [(step.name, {get_name(value): changed})]
    expected, simulated = original.get_outputs(), mistaken.get_outputs()
    limit = MAX_EQUIVALENT_FRACTION * max(measure_error(expected[name], simulated[name]) for name in simulated)
    for node, overrides in candidates:
        outputs = Interpreter(case.plan, feeds, overrides=overrides).run()
        if all(measure_error(outputs[name], simulated[name]) <= limit for name in simulated):
            return node
    return None


def _fit_gain_or_offset(original: Array, changed: Array) -> Array | None:
    if not all(isinstance(a, np.ndarray) and is_float_array(a) for a in (original, changed)):
        return None
    if original.shape != changed.shape or not original.size:
        return None
    gain, difference = np.vdot(original, changed) / np.vdot(original, original), changed - original
    limit = MAX_EQUIVALENT_FRACTION * min(np.linalg.norm(difference), np.linalg.norm(changed))
    fits = (original * gain, original + difference.mean())
    return next((fitted for fitted in fits if np.linalg.norm(changed - fitted) < limit), None)

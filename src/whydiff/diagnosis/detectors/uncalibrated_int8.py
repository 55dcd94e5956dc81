"""int8 with neither Q/DQ nodes nor calibration, for which trtexec gives every tensor a fixed range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from whydiff.analysis.fault import Fault, create_repaired_interpreter, get_overrides, get_region
from whydiff.diagnosis.confirmation import confirm_by_observation, set_outcome
from whydiff.diagnosis.state import Detection, Diagnosis, reject, run_trial
from whydiff.emulator.emulation import Mode, has_weights
from whydiff.emulator.interpreter import Interpreter, run_together
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.quantizers import UNCALIBRATED_RANGE
from whydiff.formatting import format_number
from whydiff.graph.ops import get_name, get_operands
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.statistics import compute_max_abs, is_float_array
from whydiff.records import Measurements
from whydiff.tensors.spec import Feeds
from whydiff.transforms.repair import Repair, disable_int8

# The partial correlation, beyond chance, at which outputs follow a simulation.
MIN_CORRELATION = 0.2
# The builder picks the int8 layers, so this many consecutive groups of them are simulated separately.
LAYER_GROUP_COUNT = 4
# The 16-bit faults are claimed too if adding them leaves less than this fraction of the distance.
MAX_COMBINED_FRACTION = 0.8
MAX_CORRELATED_SIZE = 1 << 18


class UncalibratedInt8(Measurements):
    repeat_noun = "layers"
    clipped_count: int
    layer_count: int
    max_abs: float
    # The emulated error with int8 in no layer and in all of them, or else the target's error without int8.
    error_range: tuple[float, float] | None = None
    error_without: float = 0.0

    def format_title(self) -> str:
        return "uncalibrated int8"

    def format_detail(self) -> str:
        layers = f"{self.clipped_count} of {self.layer_count} layers"
        clipping = f" The inputs of {layers} exceed that, and reach {self.max_abs:.4g}." if self.clipped_count else ""
        return (
            f"With no calibration, trtexec gives every tensor a range of {UNCALIBRATED_RANGE:g}.{clipping}"
            " Use --fp16 in place of --best or --int8, or quantize the model with Q/DQ nodes."
        )

    def format_proof(self) -> str:
        if self.error_range is None:
            return f"without int8, the target's error is {format_number(self.error_without)}."
        return "int8 alone gives from {} in no layer to {} in all.".format(*map(format_number, self.error_range))


def detect_uncalibrated_int8(diagnosis: Diagnosis) -> Detection | None:
    case, trial, notes = diagnosis.case, diagnosis.initial, []
    if not case.target.arithmetic.uncalibrated_int8:
        return reject("the build has no uncalibrated int8")
    if diagnosis.score(trial).is_within_noise:
        return Detection(
            notes=["int8 is allowed with no calibration. It does no harm here, but another build may use it."]
        )
    if case.target.is_real_runtime and case.target.runs_new_models and (target := disable_int8(case.target)):
        if not (without := run_trial(case, "Building without int8", trial.model, target)).failure:
            fault = confirm_by_observation(_create_fault(diagnosis, error_without=diagnosis.score(without).error))
            is_changed = not diagnosis.baseline.compare(without.outputs, trial.outputs).is_within_noise
            return Detection(faults=[fault] * is_changed, residual=without)
        notes.append(f"The model could not be tried without int8: {without.failure}")
    return Detection(notes=notes).combine(_compare_with_emulation(diagnosis))


def _compare_with_emulation(diagnosis: Diagnosis) -> Detection | None:
    case, prediction, faults = diagnosis.case, diagnosis.prediction, diagnosis.prediction.faults
    sample, mode = diagnosis.score(diagnosis.initial).sample, case.mode._replace(uncalibrated_int8=True)
    noise_floor, feeds = diagnosis.baseline.noise_floors[sample], case.samples[sample]
    actual, expected = diagnosis.initial.outputs[sample], diagnosis.baseline.expected_outputs[sample]
    case.start_stage("Emulating uncalibrated int8")
    int8_only, combined = run_together([create_repaired_interpreter(case.plan, feeds, mode, f) for f in (faults, [])])
    if noise_floor.is_within_noise(int8_only, expected):
        return reject("int8 in every layer stays within noise")
    low, high = (
        get_max_error(noise_floor.measure(o, expected)) for o in (prediction.repaired_outputs[sample], int8_only)
    )
    fault = _create_fault(diagnosis, error_range=(low, high))
    if not case.target.is_real_runtime:
        return Detection(faults=[fault])
    half_precision, effect = (
        prediction.emulated_outputs[sample],
        f"int8 in every layer would give {format_number(high)}.",
    )
    if noise_floor.is_within_noise(actual, half_precision):
        return Detection(notes=[f"16-bit arithmetic alone reproduces the outputs. Even so, {effect}"])

    def measure_distance(other: Feeds) -> float:
        return get_max_error(noise_floor.measure(actual, other))

    limit, competing_outputs = (
        min(measure_distance(expected), measure_distance(half_precision), 1.0) / 2,
        [expected, half_precision],
    )
    simulations = itertools.chain((int8_only, combined), _emulate_layer_groups(diagnosis, feeds, mode))
    if not any(
        measure_distance(s) < limit or _measure_correlation(actual, s, competing_outputs) > MIN_CORRELATION
        for s in simulations
    ):
        return Detection(notes=[f"The outputs show no sign of uncalibrated int8, but rule it out first: {effect}"])
    # A build without int8 may have these faults even where the outputs do not show them, so a fix repairs them.
    do_show = faults and measure_distance(combined) < MAX_COMBINED_FRACTION * measure_distance(int8_only)
    return Detection(faults=[fault, *set_outcome(faults, status="confirmed" if do_show else "latent")], residual=None)


def _emulate_layer_groups(diagnosis: Diagnosis, feeds: Feeds, mode: Mode) -> Iterator[Feeds]:
    """The outputs with int8 in only one group of the layers that it clips, for each group."""
    faults, max_inputs = diagnosis.prediction.faults, _measure_max_inputs(diagnosis)
    clipped = [name for name, max_abs in max_inputs.items() if max_abs > UNCALIBRATED_RANGE]
    for group in itertools.batched(clipped, math.ceil(len(clipped) / LAYER_GROUP_COUNT) or 1):
        exact_nodes = get_region(faults) | max_inputs.keys() - group
        yield Interpreter(diagnosis.case.plan, feeds, mode, exact_nodes, get_overrides(faults)).run()


def _measure_max_inputs(diagnosis: Diagnosis) -> dict[str, float]:
    """The largest input of each layer that has weights."""
    max_abs = dict(diagnosis.prediction.statistics.max_abs)
    for feeds in diagnosis.case.samples:
        for name in (name for name, array in feeds.items() if is_float_array(array)):
            max_abs[name] = max(compute_max_abs(upcast_to_fp32(feeds[name])), max_abs.get(name, 0.0))
    steps = (step for step in diagnosis.case.plan.steps.values() if has_weights(step))
    return {step.name: max_abs.get(get_name(get_operands(step.node)[0]), 0.0) for step in steps}


def _create_fault(diagnosis: Diagnosis, **errors: Any) -> Fault:
    max_inputs = _measure_max_inputs(diagnosis)
    clipped = [name for name, max_abs in max_inputs.items() if max_abs > UNCALIBRATED_RANGE]
    max_abs, nodes = max(max_inputs.values(), default=0.0), tuple(clipped or max_inputs)
    return Fault(
        cause="quantization",
        measurements=UncalibratedInt8(
            clipped_count=len(clipped), layer_count=len(max_inputs), max_abs=max_abs, **errors
        ),
        nodes=nodes,
        repeat_count=len(nodes),
        repairs=(Repair(kind="setting", target_settings=(disable_int8,)),),
    )


def _measure_correlation(actual: Feeds, simulated: Feeds, competing_outputs: Sequence[Feeds]) -> float:
    """The correlation of the outputs with a simulation, beyond what the rivals account for, less what chance gives.

    The builder picks which layers are int8, so no simulation matches element by element. But the same values clip.
    """
    best = 0.0
    for name in actual.keys() & simulated.keys():
        arrays = [upcast_to_fp32(outputs[name]) for outputs in (actual, simulated, *competing_outputs)]
        if not all(is_float_array(array) and array.shape == arrays[0].shape for array in arrays):
            continue
        table = np.stack(
            [array.reshape(-1)[:: array.size // MAX_CORRELATED_SIZE | 1] for array in arrays], axis=1
        ).astype(np.float64)
        known = np.nan_to_num(table[:, 2:], posinf=0, neginf=0)
        if not len(table) or not np.isfinite(table[:, :2]).all():
            continue
        known = np.column_stack([known, np.ones(len(table))])
        first, second = (table[:, :2] - known @ np.linalg.lstsq(known, table[:, :2], rcond=None)[0]).T
        if min(size := np.linalg.norm([first, second], axis=1)) > 1e-6 * np.linalg.norm(table[:, 0]):
            best = max(best, first @ second / size.prod() - min(3 / len(table) ** 0.5, 0.7))
    return float(best)

"""Holding faults against the target. Only these functions mark a fault as observed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from whydiff.analysis.fault import Fault, get_overrides, get_region, group_by_pattern
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, run_trial
from whydiff.emulator.interpreter import compute_tensors
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.formatting import format_count, format_number
from whydiff.graph.cutting import extract_subgraph
from whydiff.graph.editing import Editor, is_added
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.statistics import estimate_rms, is_float_array
from whydiff.records import Measurements
from whydiff.targets.protocol import Target
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool
from whydiff.transforms.fp32_regions import make_exact
from whydiff.transforms.repair import disable_tf32, enforce_types

# Whether these show depends on the kernel that the target picks, or on chance.
KERNEL_DEPENDENT_CAUSES = ("accumulation", "tf32", "discontinuity")
# A prediction accounts for an error of up to this many times its size. That of an accumulator may be off by its square.
MAX_SIZE_RATIO = 4.0
# A repair within noise must also leave less than this fraction of the error to count as a change.
MAX_REPAIRED_FRACTION = 0.75
# A simulated fault reproduces the outputs if it leaves less than this fraction of their error.
MAX_REPRODUCED_FRACTION = 0.2


class RepairedError(Measurements):
    # 0 where only quantizers were removed.
    fp32_node_count: int
    quantizer_count: int
    overrides_decisions: bool
    error: float
    is_observed: bool

    def format_detail(self) -> str:
        repair = f"with {format_count(self.fp32_node_count, 'node')} in fp32"
        repair = f"without {format_count(self.quantizer_count, 'quantizer')}" if self.quantizer_count else repair
        repair += " and the reference's decisions fed in as inputs" * self.overrides_decisions
        return f"{repair}, {"the target's" if self.is_observed else 'the'} error is {format_number(self.error)}."


class PredictedError(Measurements):
    predicted: float
    observed: float
    # With the runtime set to compute in fp32, where it has such a setting.
    in_fp32: float | None = None

    def format_detail(self) -> str:
        predicted, observed = format_number(self.predicted), format_number(self.observed)
        detail = f"the emulator gives an error of {predicted}, and the target {observed}."
        if self.in_fp32 is None:
            return detail
        return f"{detail} Observed: computing in fp32, the target's error is {format_number(self.in_fp32)}."


class Inconclusive(Measurements):
    reason: Literal["masked", "combined"]

    def format_detail(self) -> str:
        return (
            "on the target, these inputs mask it." if self.reason == "masked" else "repaired together with the others."
        )


class ReproducedError(Measurements):
    side: str
    error: float

    def format_detail(self) -> str:
        return f"simulating it on the CPU reproduces the {self.side}'s outputs to {format_number(self.error)}."


def confirm_by_observation(fault: Fault) -> Fault:
    """For a fault whose own measurements were taken on a real runtime."""
    return replace(fault, evidence="observed")


def confirm_by_reproduction(fault: Fault, error: float, side: str = "target") -> Fault:
    """For a fault whose simulation comes within `error` of the outputs, which is within their noise."""
    return replace(fault, evidence="observed", experiment=ReproducedError(side=side, error=error))


def confirm_by_repair(diagnosis: Diagnosis, faults: Sequence[Fault], trial: Trial) -> Detection:
    """Runs the model with `faults` repaired, or else matches their prediction with the outputs of `trial`."""
    score, target, rejected = diagnosis.score(trial), trial.target, []
    if not target.is_real_runtime:
        experiment = _measure_repair(diagnosis, faults, diagnosis.baseline.get_floor(score.sample), is_observed=False)
        return Detection(faults=set_outcome(faults, experiment=experiment), residual=None)
    if score.is_within_noise:
        # An overflow that corrupts a row still counts, unless the target avoids it.
        matches_fault = matches_faulty_prediction(diagnosis, trial)
        kept = [
            f
            for f in faults
            if f.corrupts_rows and (target.arithmetic.obeys_types if matches_fault is None else matches_fault)
        ]
        faults, rejected = kept, set_outcome([fault for fault in faults if fault not in kept], status="rejected")
    detection = Detection(faults=rejected)
    if not faults:
        return detection
    repaired = _run_repaired(diagnosis, faults, target)
    if repaired is None or repaired.failure:
        notes = [f"The repaired model could not be tried on the target: {repaired.failure}"] if repaired else []
        return replace(detection, notes=notes).combine(_confirm_by_outputs(diagnosis, faults, trial))
    repaired_score = diagnosis.score(repaired)
    is_improved = repaired_score.is_within_noise and repaired_score.error < MAX_REPAIRED_FRACTION * score.error
    uncertain = [fault for fault in faults if fault.cause in KERNEL_DEPENDENT_CAUSES]
    outcomes: list[Fault] = []
    if is_improved or not diagnosis.baseline.compare(repaired.outputs, trial.outputs).is_within_noise:
        uncertain *= len(group_by_pattern(faults)) > 1
        experiment = _measure_repair(diagnosis, faults, repaired_score.error, is_observed=True)
        outcomes = set_outcome([f for f in faults if f not in uncertain], evidence="observed", experiment=experiment)
        outcomes += set_outcome(uncertain, experiment=Inconclusive(reason="combined"))
    elif target.arithmetic.obeys_types:
        outcomes = set_outcome([f for f in faults if f not in uncertain], experiment=Inconclusive(reason="masked"))
    elif not repaired_score.is_within_noise:
        return detection.combine(_confirm_by_outputs(diagnosis, faults, trial))
    return detection.combine(Detection(faults=outcomes, residual=None if repaired_score.is_within_noise else repaired))


def set_outcome(faults: Iterable[Fault], **fields: Any) -> list[Fault]:
    return [replace(fault, **fields) for fault in faults]


def matches_faulty_prediction(diagnosis: Diagnosis, trial: Trial) -> bool | None:
    """Whether the outputs are nearer to the faulty prediction than to the repaired one. None if those are alike."""
    prediction, votes = diagnosis.prediction, []
    samples = diagnosis.baseline.noise_floors, trial.outputs, prediction.emulated_outputs, prediction.repaired_outputs
    for noise_floor, actual, faulty, repaired in zip(*samples, strict=True):
        repaired = {name: value for name, value in repaired.items() if name in actual}
        if get_max_error(noise_floor.measure(faulty, repaired)) > 2 * get_max_error(noise_floor.floors):
            to_faulty, to_repaired = (get_max_error(noise_floor.measure(actual, other)) for other in (faulty, repaired))
            votes.append(to_faulty <= to_repaired and math.isfinite(to_faulty))
    return any(votes) if votes else None


def _measure_repair(diagnosis: Diagnosis, faults: Sequence[Fault], error: float, is_observed: bool) -> RepairedError:
    return RepairedError(
        fp32_node_count=sum(not is_added(diagnosis.case.plan.steps[name].node) for name in get_region(faults)),
        quantizer_count=len(faults) * all(fault.cause == "quantization" for fault in faults),
        overrides_decisions=bool(get_overrides(faults)),
        error=error,
        is_observed=is_observed,
    )


def _run_repaired(diagnosis: Diagnosis, faults: Sequence[Fault], target: Target) -> Trial | None:
    """None where the target cannot build the repaired model, or would choose other types for it."""
    case, samples = diagnosis.case, None
    if any(fault.cause == "tf32" for fault in faults):
        target = disable_tf32(target) or target
    if not target.runs_new_models or (target.arithmetic.may_narrow_to and not target.adjust("as-typed")):
        return None
    make_exact(editor := Editor(case.plan.model), get_region(faults))
    model = editor.finish()
    if overrides := get_overrides(faults):
        decisions = Spool(compute_tensors(case.plan, feeds, overrides) for feeds in case.samples)
        if not all(editor.values[name].graph is model.graph for name in decisions[0] if name in editor.values):
            return None
        model = extract_subgraph(model, {name: array for name, array in decisions[0].items() if name in editor.values})
        samples = Spool(_add_inputs(model, *pair) for pair in zip(case.samples, decisions, strict=True))
    return run_trial(case, "Building the repaired model", model, enforce_types(target) or target, samples)


def _add_inputs(model: ir.Model, feeds: Feeds, decisions: Feeds) -> Feeds:
    inputs = model.graph.inputs
    arrays = [*(feeds[get_name(value)] for value in inputs[: len(feeds)]), *decisions.values()]
    return {
        get_name(value): np.asarray(array).astype(value.dtype.numpy()) if value.dtype else array
        for array, value in zip(arrays, inputs, strict=False)
    }


def _is_uncorrupted(diagnosis: Diagnosis, trial: Trial) -> bool:
    """Whether the outputs are within noise in all the elements that the faults should have corrupted."""
    prediction, results = diagnosis.prediction, []
    samples = diagnosis.baseline.noise_floors, trial.outputs, prediction.emulated_outputs, prediction.repaired_outputs
    for noise_floor, outputs, faulty_outputs, repaired_outputs in zip(*samples, strict=True):
        relative_limit = NOISE_MARGIN * max(get_max_error(noise_floor.floors), noise_floor.min_noise_floor)
        for name, expected in repaired_outputs.items():
            actual, faulty = upcast_to_fp32(outputs.get(name)), faulty_outputs[name]
            if (
                is_float_array(expected)
                and is_float_array(faulty)
                and np.shape(actual) == faulty.shape == expected.shape
            ):
                limit = relative_limit * estimate_rms(expected)
                with np.errstate(all="ignore"):
                    if (
                        is_corrupted := ~(np.abs(faulty - expected) <= NOISE_MARGIN * limit) & np.isfinite(expected)
                    ).any():
                        results.append(np.sqrt(np.mean((actual - expected)[is_corrupted] ** 2)) <= limit)
    return bool(results) and all(results)


def _confirm_by_outputs(diagnosis: Diagnosis, faults: Sequence[Fault], trial: Trial) -> Detection:
    """With no repaired build, a fault is claimed where its prediction matches the outputs in size and location."""
    score, arithmetic, notes = diagnosis.score(trial), trial.target.arithmetic, []
    if not score.is_within_noise and _is_uncorrupted(diagnosis, trial):
        return Detection(faults=set_outcome(faults, status="rejected"))
    predicted = diagnosis.baseline.score(diagnosis.prediction.emulated_outputs)
    experiment = PredictedError(predicted=predicted.error, observed=score.error)
    if (fp32_target := trial.target.adjust("full-precision")) is not None:
        # Computing in fp32 does not by itself restore what the file's constants have lost.
        make_exact(editor := Editor(diagnosis.case.model), get_region(faults) & editor.nodes.keys())
        fp32_trial = run_trial(diagnosis.case, "Building in fp32", editor.finish(), fp32_target)
        fp32_score = diagnosis.score(fp32_trial)
        if fp32_trial.failure:
            notes.append(f"The model could not be tried in fp32 on the target: {fp32_trial.failure}")
        elif fp32_score.error_ratios[score.sample] > 1 and fp32_score.error > score.error / 2:
            return Detection(faults=set_outcome(faults, status="rejected"))
        else:
            experiment = replace(experiment, in_fp32=fp32_score.error)
    ratio = MAX_SIZE_RATIO ** (1 + any(fault.cause == "accumulation" for fault in faults))
    is_explained = all(
        predicted.deviations[index][name].error * ratio >= min(deviation.error, 1.0)
        and (math.isfinite(deviation.error) or any(fault.cause in ("overflow", "underflow") for fault in faults))
        for index, deviations in enumerate(score.deviations)
        for name, deviation in deviations.items()
        if deviation.error_ratio > 1
    )
    if all(fault.corrupts_rows for fault in faults) and math.isfinite(predicted.error) and not score.is_within_noise:
        is_explained &= matches_faulty_prediction(diagnosis, trial) is True
    if not arithmetic.obeys_types:
        is_explained &= (
            score.error * ratio >= min(predicted.error, 1.0) or matches_faulty_prediction(diagnosis, trial) is True
        )
    kept = [f for f in faults if is_explained or (arithmetic.obeys_types and f.cause not in KERNEL_DEPENDENT_CAUSES)]
    outcomes = set_outcome(kept, experiment=experiment) + set_outcome(
        (f for f in faults if f not in kept), status="rejected"
    )
    return Detection(faults=outcomes, notes=notes, residual=None if is_explained else trial)

"""The emulator's results over all samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from whydiff.analysis.baseline import Baseline
from whydiff.analysis.case import Case
from whydiff.analysis.dominant_nodes import attribute_noise_floor
from whydiff.analysis.fault import Fault, create_repaired_interpreter, merge_overlapping
from whydiff.analysis.hidden_underflow import find_hidden_underflows
from whydiff.analysis.loop_faults import refine_loop_faults
from whydiff.analysis.lost_constants import find_imprecise_constants, find_saturated_constants, restore_constants
from whydiff.analysis.sample_analysis import Statistics, analyze_sample
from whydiff.emulator.cross_check import CrossChecker, Disagreement
from whydiff.emulator.interpreter import find_failure
from whydiff.errors import ModelError
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.formats import HALF_FORMATS
from whydiff.metrics.limits import MAX_USABLE_ERROR
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.records import Record
from whydiff.search import minimize_subset
from whydiff.targets.protocol import Target
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool

# Each round can only see the first node at which the reference stops being finite.
MAX_RESTORING_ROUNDS = 3
MAX_QUANTIZER_TRIALS = 8


class Prediction(Record):
    # The emulator's outputs for the model as it is, and with `faults` repaired.
    emulated_outputs: Sequence[Feeds]
    repaired_outputs: Sequence[Feeds]
    faults: list[Fault]
    lost_constants: list[Fault]
    statistics: Statistics
    # The largest emulated error of a sample.
    error: float
    # The faults and the magnitudes before the held-out samples, on which a fix is only checked.
    before_held_out: tuple[list[Fault], Mapping[str, float]] | None
    disagreements: list[Disagreement]
    notes: tuple[str, ...]


def count_held_out(sample_count: int) -> int:
    """A quarter of the samples, and one of two."""
    return (sample_count + 2) // 4


def predict(case: Case) -> tuple[Prediction, Baseline]:
    fp32_outputs, emulated_outputs, repaired_outputs, spool = Spool(), Spool(), Spool(), Spool()
    faults: list[Fault] = []
    rejected: list[Fault] = []
    lost_constants: list[Fault] = []
    noise_floors: list[NoiseFloor] = []
    notes, statistics, max_error, before_held_out = [], Statistics(), -1.0, None
    checker, sample_count = CrossChecker(case.plan), len(case.samples)
    for index, feeds in enumerate(case.samples):
        if index == sample_count - count_held_out(sample_count):
            before_held_out = faults, statistics.max_abs
        case.start_stage("Emulating" + (f" sample {index + 1} of {sample_count}" if sample_count > 1 else ""))
        analysis = analyze_sample(case.plan, feeds, case.mode, checker.observe if case.target.is_real_runtime else None)
        for _ in range(MAX_RESTORING_ROUNDS):
            if not (restored := restore_constants(case.plan, feeds, analysis)):
                break
            lost_constants += restored
            analysis = analyze_sample(case.plan, feeds, case.mode)
        analysis = attribute_noise_floor(case.plan, feeds, case.mode, analysis, faults, noise_floors)
        analysis = find_hidden_underflows(case.plan, feeds, case.mode, analysis)
        analysis = refine_loop_faults(case.plan, feeds, case.mode, analysis)
        if index == 0:
            lost_constants += find_saturated_constants(case.plan, feeds, analysis)
        if (index == 0 or analysis.faults) and all(fault.cause != "precision-loss" for fault in lost_constants):
            lost_constants += find_imprecise_constants(case.plan, feeds, analysis)
        if failure := find_failure(analysis.repaired_outputs):
            if not case.target.is_real_runtime:
                raise ModelError(f"Nothing can be predicted, since {failure}. Use a real runtime as --target.")
            notes.append(f"Rounding is not estimated for some outputs, since {failure}.")
        fp32_outputs.append(analysis.fp32_outputs)
        emulated_outputs.append(analysis.emulated_outputs)
        repaired_outputs.append(analysis.repaired_outputs)
        noise_floors.append(_adapt_to_target(analysis.noise_floor, case.target).move_to_disk(spool))
        faults = merge_overlapping([*faults, *analysis.faults])
        rejected = merge_overlapping([*rejected, *analysis.rejected_faults])
        error = get_max_error(analysis.noise_floor.measure(analysis.emulated_outputs, analysis.fp32_outputs))
        statistics, max_error = statistics.merge(analysis.statistics, error > max_error), max(error, max_error)
    if checker.unchecked_ops and not case.target.is_independent:
        notes.append(f"No second implementation checked the reference's {', '.join(sorted(checker.unchecked_ops))}.")
    prediction = Prediction(
        emulated_outputs=emulated_outputs,
        repaired_outputs=repaired_outputs,
        faults=faults,
        lost_constants=lost_constants,
        statistics=statistics,
        error=max_error,
        before_held_out=before_held_out,
        disagreements=list(checker.disagreements.values()),
        notes=tuple(notes),
    )
    baseline = Baseline(
        fp32_outputs=fp32_outputs,
        expected_outputs=fp32_outputs,
        noise_floors=tuple(noise_floors),
        formats=statistics.formats,
        tolerance=case.tolerance,
        spool=spool,
    )
    return _reconsider_quantizers(case, prediction, baseline, [f for f in rejected if f.cause == "quantization"])


def _adapt_to_target(noise_floor: NoiseFloor, target: Target) -> NoiseFloor:
    """Under weak typing the floor is a range. It is emulated at its likeliest end, and judged at its widest."""
    noise_floor = replace(noise_floor, is_emulated=not target.is_real_runtime)
    if target.digits:
        noise_floor = noise_floor.allow_for(10.0 ** (1 - target.digits) / 2)
    noises = [HALF_FORMATS[dtype].noise for dtype in target.arithmetic.may_narrow_to]
    return noise_floor.scale_noise(max(noises) / noises[0]) if len(noises) > 1 else noise_floor


def _reconsider_quantizers(
    case: Case, prediction: Prediction, baseline: Baseline, candidates: list[Fault]
) -> tuple[Prediction, Baseline]:
    """Confirms bad scales that were too mild to triple the error, where they are what makes the outputs unusable."""
    if not candidates or (floor := baseline.compare(prediction.repaired_outputs).error) <= MAX_USABLE_ERROR:
        return prediction, baseline
    case.start_stage("Emulating without the candidate quantizers")

    def emulate_without(quantizers: list[Fault]) -> Spool:
        faults = [*prediction.faults, *quantizers]
        return Spool(create_repaired_interpreter(case.plan, feeds, case.mode, faults).run() for feeds in case.samples)

    def is_sufficient(quantizers: list[Fault]) -> bool:
        return baseline.compare(emulate_without(quantizers)).error <= min(MAX_USABLE_ERROR, floor / 2)

    if not is_sufficient(candidates):
        return prediction, baseline
    confirmed = minimize_subset(candidates, is_sufficient, MAX_QUANTIZER_TRIALS)
    faults = [*prediction.faults, *(replace(fault, corrupts_rows=True) for fault in confirmed)]
    prediction = replace(prediction, faults=faults, repaired_outputs=emulate_without(confirmed))
    baseline = replace(baseline, noise_floors=tuple(floor.clear_samples() for floor in baseline.noise_floors))
    return prediction, baseline.add_noise_samples(prediction.repaired_outputs)

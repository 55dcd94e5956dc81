"""What the emulator finds in one sample: the candidate faults, which of them matter, and the noise floor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from whydiff.analysis.error_jumps import ErrorJumpTracker, Jump
from whydiff.analysis.fault import Fault, create_repaired_interpreter, group_for_trials, merge_overlapping
from whydiff.analysis.near_ties import find_index_candidates
from whydiff.analysis.output_precision import infer_output_precisions
from whydiff.analysis.overflow import OverflowTracker
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter, run_lockstep, run_together
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.ops import get_name, is_arithmetic
from whydiff.metrics.deviation import get_max_error_ratio, measure_error
from whydiff.metrics.formats import Format, get_min_noise_floor
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.ordering import IndexCandidates, Ties
from whydiff.metrics.summaries import ProfilePoint
from whydiff.records import Record
from whydiff.tensors.spec import Feeds

# Memory grows with the number of interpreters in a pass, and sharing a pass saves only the conversion of the weights.
MAX_INTERPRETERS_PER_PASS = 3
# Groups of candidates that get a run of their own. The weakest ones share the last.
MAX_TRIAL_GROUPS = 12


class Statistics(Record):
    """Measurements of the reference run, by tensor or node name."""

    formats: frozenset[Format] = frozenset()
    max_abs: Mapping[str, float] = field(default_factory=dict)
    # Bytes.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # Overflows that do no damage, each with the node that absorbs it.
    harmless_overflows: Mapping[str, str] = field(default_factory=dict)
    # The steps at which the reference first makes an infinity or a NaN, and whether it is a NaN.
    nonfinite_origins: Mapping[Step, bool] = field(default_factory=dict)
    # Decisions that lie within rounding of going another way, with the items whose order may change.
    near_ties: Mapping[str, Ties | None] = field(default_factory=dict)
    # How much error each node adds to what it inherits, where it jumps, and its course along the model, on one sample.
    added_errors: Mapping[str, float] = field(default_factory=dict)
    jumps: Mapping[str, Jump] = field(default_factory=dict)
    profile: Sequence[ProfilePoint] = ()

    def merge(self, other: Statistics, has_larger_error: bool) -> Statistics:
        return replace(
            other if has_larger_error else self,
            formats=self.formats | other.formats,
            max_abs={**self.max_abs, **{n: max(v, self.max_abs.get(n, 0.0)) for n, v in other.max_abs.items()}},
            sizes={**self.sizes, **other.sizes},
            harmless_overflows={**self.harmless_overflows, **other.harmless_overflows},
            nonfinite_origins={**self.nonfinite_origins, **other.nonfinite_origins},
            near_ties={**self.near_ties, **other.near_ties},
        )


class SampleAnalysis(Record):
    fp32_outputs: Feeds
    emulated_outputs: Feeds
    repaired_outputs: Feeds
    noise_floor: NoiseFloor
    faults: list[Fault]
    rejected_faults: list[Fault]
    statistics: Statistics

    def replace_faults(self, faults: list[Fault], repaired_outputs: Feeds) -> SampleAnalysis:
        noise_floor = self.noise_floor.clear_samples().add_sample(repaired_outputs, self.fp32_outputs)
        return replace(
            self, faults=merge_overlapping(faults), repaired_outputs=repaired_outputs, noise_floor=noise_floor
        )


def analyze_sample(
    plan: ExecutionPlan, feeds: Feeds, mode: Mode, observe: Callable[[Step, Interpreter], None] | None = None
) -> SampleAnalysis:
    """One pass for the reference, the prediction and the candidates, and more only where a candidate needs a trial."""
    reference, emulated = Interpreter(plan, feeds, is_reference=True), Interpreter(plan, feeds, mode)
    overflows, jumps = OverflowTracker(reference), ErrorJumpTracker(reference, mode)
    profile: list[ProfilePoint] = []
    sizes: dict[str, int] = {}
    index_candidates: dict[str, IndexCandidates] = {}
    for step in run_lockstep(reference, emulated):
        first = step.outputs[0]
        floor = jumps.observe(step, overflows.observe(step), overflows.extreme_values)
        sizes.update((get_name(value), getattr(reference[value], "nbytes", 0)) for value in step.outputs)
        if (is_arithmetic(step.node) or step.quantizes) and first not in overflows.extreme_values:
            is_same = emulated[first] is jumps.interpreter[first]
            error = floor if is_same else measure_error(emulated[first], reference[first])
            profile.append(ProfilePoint(step.position, step.name, error, floor))
        index_candidates |= find_index_candidates(step, reference, emulated)
        if observe is not None:
            observe(step, reference)
    with np.errstate(all="ignore"):
        expected, emulated_outputs = reference.get_outputs(), emulated.get_outputs()
        without_overflows = None if jumps.was_reset else jumps.interpreter.get_outputs()
    jumps.release_tensors()
    noise_floor = NoiseFloor(
        min_noise_floor=get_min_noise_floor(jumps.formats),
        precisions=infer_output_precisions(plan, mode, feeds),
        index_candidates=index_candidates,
        ties=tuple(filter(None, jumps.near_ties.values())),
    )

    def run_repaired(repairs: list[list[Fault]]) -> list[Feeds]:
        results = []
        for batch in itertools.batched(filter(None, repairs), MAX_INTERPRETERS_PER_PASS):
            results += run_together([create_repaired_interpreter(plan, feeds, mode, faults) for faults in batch])
        return [results.pop(0) if faults else emulated_outputs for faults in repairs]

    # A candidate that may be harmless has its own trial, even where it touches one that corrupts rows.
    found = [*overflows.create_faults(), *jumps.faults]
    certain, uncertain = (merge_overlapping(f for f in found if f.corrupts_rows == kind) for kind in (True, False))
    if not certain and (not uncertain or noise_floor.is_within_noise(emulated_outputs, expected)):
        faults, repaired = [], emulated_outputs
    elif without_overflows is not None:
        faults, repaired = certain, without_overflows
    else:
        faults, repaired = _confirm_faults(certain, uncertain, run_repaired, noise_floor, expected)
    statistics = Statistics(
        formats=frozenset(jumps.formats),
        max_abs=overflows.max_abs,
        sizes=sizes,
        harmless_overflows=overflows.list_harmless(),
        nonfinite_origins=overflows.nonfinite_origins,
        near_ties=jumps.near_ties,
        added_errors=jumps.added_errors,
        jumps=jumps.jumps,
        profile=profile,
    )
    return SampleAnalysis(
        fp32_outputs=expected,
        emulated_outputs=emulated_outputs,
        repaired_outputs=repaired,
        noise_floor=noise_floor.add_sample(repaired, expected),
        faults=merge_overlapping(faults),
        rejected_faults=[fault for fault in uncertain if fault not in faults],
        statistics=statistics,
    )


def _confirm_faults(
    certain: list[Fault],
    uncertain: list[Fault],
    run_repaired: Callable[[list[list[Fault]]], list[Feeds]],
    noise_floor: NoiseFloor,
    expected: Feeds,
) -> tuple[list[Fault], Feeds]:
    """Leaves each group unrepaired in turn, with the rest repaired. Returns those that matter, and the outputs."""
    candidates = [*certain, *uncertain]
    groups = sorted(group_for_trials(uncertain), key=lambda group: -max(fault.local_error for fault in group))
    groups[MAX_TRIAL_GROUPS - 1 :] = filter(None, [[f for group in groups[MAX_TRIAL_GROUPS - 1 :] for f in group]])
    repaired, *unrepaired = run_repaired([candidates, *([f for f in candidates if f not in g] for g in groups)])
    noise_floor = noise_floor.add_sample(repaired, expected)
    base, *ratios = (get_max_error_ratio(noise_floor.measure(o, expected)) for o in (repaired, *unrepaired))
    # The weakest groups are rejected for as long as their errors, which add in squares, stay within noise.
    rejected, squared_ratio = [], base**2
    for index in sorted(range(len(groups)), key=lambda index: (ratios[index], -index)):
        squared_ratio += max(ratios[index] ** 2 - base**2, 0.0)
        if not math.isinf(base) and squared_ratio > 1:
            break
        rejected.append(index)
    faults = [fault for fault in candidates if not any(fault in groups[index] for index in rejected)]
    if len(rejected) > 1:
        return faults, run_repaired([faults])[0]
    return faults, unrepaired[rejected[0]] if rejected else repaired

"""Ever costlier repairs, each as it ran on the target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from whydiff.analysis.baseline import Score
from whydiff.analysis.fault import Fault, get_region
from whydiff.analysis.prediction import count_held_out
from whydiff.diagnosis.detectors.rounding import add_noise_samples
from whydiff.diagnosis.state import Diagnosis, Trial, run_trial
from whydiff.emulator.plan import ExecutionPlan
from whydiff.records import Record
from whydiff.repair.builder import RepairBuilder, RepairPlan
from whydiff.repair.search import RepairSearch
from whydiff.repair.stress_test import StressResult, stress_repair
from whydiff.repair.upstream_regions import create_upstream_faults
from whydiff.targets.emulate import Emulator
from whydiff.targets.protocol import Target
from whydiff.transforms.repair import CalibrationData, Edit, apply_settings, disable_tf32


class VerifiedRepair(Record):
    trial: Trial
    score: Score
    edits: Sequence[Edit] = ()
    # The samples that the repair was not made from.
    held_out_count: int = 0
    stress_result: StressResult | None = None

    @property
    def is_acceptable(self) -> bool:
        return self.score.is_acceptable and not (self.stress_result and self.stress_result.failed)


def list_repairable_faults(diagnosis: Diagnosis) -> list[Fault]:
    faults = (*diagnosis.faults, *create_upstream_faults(diagnosis))
    return [fault for fault in faults if fault.repairs and fault.status in ("confirmed", "latent")]


def generate_verified_repairs(diagnosis: Diagnosis, faults: list[Fault]) -> Iterator[VerifiedRepair]:
    case = diagnosis.case
    target = case.target if case.target.runs_new_models else Emulator(case.model, case.settings, case.plugins)
    is_weakly_typed = bool(target.arithmetic.may_narrow_to)
    if is_weakly_typed and not diagnosis.confirmed_faults:
        # The runtime picks its own types and does well with them.
        return
    target = apply_settings(target, (repair for fault in faults for repair in fault.repairs))
    # Strong typing binds the runtime to the types that it would have chosen. Otherwise the file keeps its own.
    plan = (
        case.plan if target.arithmetic.obeys_types or not is_weakly_typed else ExecutionPlan(case.model, case.plugins)
    )
    if is_weakly_typed and target.arithmetic.obeys_types:
        yield from _try_settings_alone(diagnosis, faults, target)
    for builder in _generate_builders(diagnosis, plan, faults):
        search, held_out_count = (
            RepairSearch(diagnosis, builder, target.arithmetic),
            len(case.samples) - builder.data.sample_count,
        )
        repair_plan = search.find_cheapest()
        if repair_plan is None and (fp32_target := disable_tf32(target)):
            fp32_search = RepairSearch(diagnosis, builder, fp32_target.arithmetic)
            if (repair_plan := fp32_search.find_cheapest()) is not None:
                search, target = fp32_search, fp32_target
        tried = []
        for candidate in _generate_plans(search, repair_plan or search.safest, may_widen_all=not held_out_count):
            edits = builder.build(candidate)[1]
            # An overflow in a held-out sample is a fault even where the outputs barely show it.
            changed = {name for edit in edits for name in edit.nodes}
            if held_out_count and any(fault.corrupts_rows and changed.isdisjoint(fault.region) for fault in faults):
                break
            if (summary := [(edit.kind, edit.nodes) for edit in edits]) not in tried:
                tried.append(summary)
                yield _stress_and_verify(search, candidate, target, may_pass=repair_plan is not None)


def _try_settings_alone(diagnosis: Diagnosis, faults: list[Fault], target: Target) -> Iterator[VerifiedRepair]:
    """The file in its own mixed precision, where the faults are in nodes that only the runtime narrowed."""
    plan = ExecutionPlan(diagnosis.case.model, diagnosis.case.plugins)
    narrow = {name for name, step in plan.steps.items() if step.half_type}
    if narrow and not any(f.repairs[0].is_workaround or (f.corrupts_rows and narrow & {*f.nodes}) for f in faults):
        search = RepairSearch(diagnosis, next(_generate_builders(diagnosis, plan, [])), target.arithmetic)
        if search.is_near_floor(search.safest):
            yield _stress_and_verify(search, search.safest, target, may_pass=True)


def _stress_and_verify(search: RepairSearch, repair_plan: RepairPlan, target: Target, may_pass: bool) -> VerifiedRepair:
    """`may_pass` says that the emulator accepts the plan on the samples, without which derived inputs show nothing."""
    repair_plan, result = stress_repair(search, repair_plan) if may_pass else (repair_plan, None)
    held_out_count = len(search.diagnosis.case.samples) - search.builder.data.sample_count
    return replace(_verify_plan(search, repair_plan, target), held_out_count=held_out_count, stress_result=result)


def _generate_builders(diagnosis: Diagnosis, plan: ExecutionPlan, faults: list[Fault]) -> Iterator[RepairBuilder]:
    """First without the held-out samples, so that those can check the repair, and then from all."""
    samples, statistics = diagnosis.case.samples, diagnosis.prediction.statistics
    data = CalibrationData(
        samples=samples,
        sample_count=len(samples),
        is_generated=samples.is_generated,
        max_abs=statistics.max_abs,
        sizes=statistics.sizes,
    )
    if diagnosis.prediction.before_held_out is not None:
        early_faults, max_abs = diagnosis.prediction.before_held_out
        known = [fault for fault in early_faults if not fault.region.isdisjoint(get_region(faults))]
        known += [fault for fault in faults if fault.repairs[0].is_workaround or not fault.region]
        sample_count = len(samples) - count_held_out(len(samples))
        yield RepairBuilder(plan, known, replace(data, sample_count=sample_count, max_abs=max_abs, ranges={}))
    yield RepairBuilder(plan, faults, data)


def _generate_plans(search: RepairSearch, repair_plan: RepairPlan, may_widen_all: bool) -> Iterator[RepairPlan]:
    for kind in dict.fromkeys(repair.kind for repair in search.builder.workarounds):
        yield (repair_plan := replace(repair_plan, workaround=kind))
    yield repair_plan
    yield from search.generate_stronger(repair_plan, may_widen_all)


def _verify_plan(search: RepairSearch, repair_plan: RepairPlan, target: Target) -> VerifiedRepair:
    diagnosis, case = search.diagnosis, search.diagnosis.case
    model, edits = search.builder.build(repair_plan)
    if not edits and target is case.target:
        return VerifiedRepair(trial=diagnosis.initial, score=diagnosis.reported_score)
    if not target.is_real_runtime:
        outputs = search.emulate_plan(repair_plan, len(case.samples))
        trial = Trial(model=model, target=target, samples=case.samples, outputs=outputs)
        return VerifiedRepair(trial=trial, score=diagnosis.baseline.compare(outputs, is_emulated=True), edits=edits)
    trial = run_trial(case, "Checking the fix", model, target, timed=True, bypass_cache=True)
    baseline = diagnosis.baseline if trial.failure else add_noise_samples(diagnosis, trial)[0]
    return VerifiedRepair(trial=trial, score=baseline.score(trial.outputs), edits=edits)

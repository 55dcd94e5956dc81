"""Finding on the emulator, before any build is spent, the cheapest repair plan that should work."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from whydiff.analysis.baseline import Score
from whydiff.analysis.fault import Fault, get_region
from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.arithmetic import Arithmetic
from whydiff.graph.cutting import find_ancestors
from whydiff.graph.ops import CAST_OPS, DATA_MOVEMENT_OPS, HALF_TYPES, get_name, is_arithmetic
from whydiff.metrics.deviation import get_max_error
from whydiff.repair.builder import RepairBuilder, RepairPlan
from whydiff.repair.upstream_regions import list_instabilities
from whydiff.search import find_min_prefix
from whydiff.targets.emulate import emulate_model
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool

# A cheap repair may leave this many times the error of the fp32 one.
MAX_ERROR_INCREASE = 1.5
# The number of further fp32 nodes is found to within this fraction, since each step of the search is a pass.
PREFIX_TOLERANCE = 0.125
# After a failure on the target, the further nodes are multiplied by the first, and the second is added.
ESCALATION_FACTOR, ESCALATION_MINIMUM = 4, 8


class RepairSearch:
    def __init__(self, diagnosis: Diagnosis, builder: RepairBuilder, arithmetic: Arithmetic) -> None:
        self.diagnosis, self.builder, self.arithmetic = diagnosis, builder, arithmetic
        self.safest = RepairPlan(tuple(kinds[-1] for kinds in builder.options), adds_headroom=False)
        self._emulated: dict[RepairPlan, Sequence[Feeds]] = {}

    def emulate_plan(self, repair_plan: RepairPlan, sample_count: int) -> Sequence[Feeds]:
        """The emulator's outputs for at least the first `sample_count` samples."""
        case, repair_plan = self.diagnosis.case, replace(repair_plan, workaround=None)
        if len(known := self._emulated.get(repair_plan, ())) < sample_count:
            model, edits = self.builder.build(repair_plan)
            if not edits and self.arithmetic == case.target.arithmetic and not self.arithmetic.uncalibrated_int8:
                self._emulated[repair_plan] = self.diagnosis.prediction.emulated_outputs
            else:
                samples = (case.samples[index] for index in range(len(known), sample_count))
                new = emulate_model(
                    model, samples, self.arithmetic, case.plugins, functools.partial(case.progress, "Trying a repair")
                )
                self._emulated[repair_plan] = Spool(itertools.chain(known, new))
        return self._emulated[repair_plan]

    def find_cheapest(self) -> RepairPlan | None:
        options = self.builder.options
        if self.is_near_floor(cheapest := RepairPlan(tuple(kinds[0] for kinds in options))):
            return cheapest
        if (best := self.safest if self._is_acceptable(self.safest) else self._grow_region()) is None:
            return None
        passes = self._is_acceptable if best.extra_nodes else self.is_near_floor
        for index, kinds in enumerate(options):
            cheaper = [
                replace(best, kinds=(*best.kinds[:index], kind, *best.kinds[index + 1 :])) for kind in kinds[:-1]
            ]
            best = next(filter(passes, cheaper), best)
        return with_headroom if passes(with_headroom := replace(best, adds_headroom=True)) else best

    def generate_stronger(self, repair_plan: RepairPlan, may_widen_all: bool) -> Iterator[RepairPlan]:
        """For a target or a held-out sample that is further off than the search predicted."""
        yield replace(repair_plan, kinds=self.safest.kinds)
        if repair_plan.extra_nodes or self.diagnosis.case.tolerance or self._list_decision_faults():
            ranking = self._rank_nodes()
            escalated_count = ESCALATION_FACTOR * len(repair_plan.extra_nodes) + ESCALATION_MINIMUM
            for count in (escalated_count, len(ranking))[: 1 + may_widen_all]:
                yield replace(self.safest, extra_nodes=ranking[:count], workaround=repair_plan.workaround)

    def add_extra_nodes(self, repair_plan: RepairPlan) -> RepairPlan:
        """Doubles the further fp32 nodes, in the order that the samples rank them."""
        ranking = self._rank_nodes()
        return replace(repair_plan, extra_nodes=ranking[: 2 * len(repair_plan.extra_nodes) + ESCALATION_MINIMUM])

    def _score_plan(self, repair_plan: RepairPlan) -> Score:
        count = self.builder.data.sample_count
        return self.diagnosis.baseline.compare(
            itertools.islice(self.emulate_plan(repair_plan, count), count), is_emulated=True
        )

    def _is_acceptable(self, repair_plan: RepairPlan) -> bool:
        return self._score_plan(repair_plan).is_acceptable

    def is_near_floor(self, repair_plan: RepairPlan) -> bool:
        score = self._score_plan(repair_plan)
        return score.is_acceptable and all(
            get_max_error(deviations) <= max(MAX_ERROR_INCREASE * get_max_error(floor.floors), floor.min_noise_floor)
            for deviations, floor in zip(score.deviations, self.diagnosis.baseline.noise_floors, strict=False)
        )

    def _grow_region(self) -> RepairPlan | None:
        if list_instabilities(self.diagnosis):
            # Only an exact copy of the reference matches unstable outputs, so the region would cover the model.
            return None
        ranking = self._rank_nodes()

        def is_sufficient(count: int) -> bool:
            return self._is_acceptable(replace(self.safest, extra_nodes=ranking[:count]))

        count = (
            find_min_prefix(len(ranking), is_sufficient, PREFIX_TOLERANCE)
            if ranking and is_sufficient(len(ranking))
            else None
        )
        return None if count is None else replace(self.safest, extra_nodes=ranking[:count])

    def _list_decision_faults(self) -> list[Fault]:
        steps = self.builder.plan.steps
        return [f for f in self.builder.faults if any(steps[n].is_discontinuous for n in steps.keys() & f.nodes)]

    def _rank_nodes(self) -> tuple[str, ...]:
        """The nodes that round: those before a flipped decision, nearest first, then by the error that they add."""
        steps, added = self.builder.plan.steps, self.diagnosis.prediction.statistics.added_errors
        upstream = find_ancestors(
            v for n in get_region(self._list_decision_faults()) & steps.keys() for v in steps[n].outputs
        )
        rounding = [step for step in steps.values() if step.quantizes or (step.half_type and is_arithmetic(step.node))]
        rounding.sort(
            key=lambda step: (-1, -step.position) if step.node in upstream else (0, -added.get(step.name, 0.0))
        )
        return tuple(
            dict.fromkeys(name for step in rounding for name in (step.name, *_find_adjacent_copies(step.node)))
        )


def _find_adjacent_copies(node: ir.Node) -> Iterator[str]:
    """The casts and data movement around a node, which would round what it reads or writes."""
    for get_neighbours in (ir.Node.predecessors, ir.Node.successors):
        nodes = [node]
        for current in nodes:
            copies = (n for n in get_neighbours(current) if n.op_type in DATA_MOVEMENT_OPS | CAST_OPS)
            nodes += [n for n in copies if n.outputs[0].dtype in HALF_TYPES and n not in nodes]
        yield from map(get_name, nodes[1:])

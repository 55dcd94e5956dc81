"""The model that results from one repair per group of faults."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from whydiff.analysis.fault import Fault, group_by_pattern
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.editing import Editor
from whydiff.graph.ops import is_arithmetic
from whydiff.records import RepairKind
from whydiff.transforms.cast_pairs import is_redundant_downcast, remove_cast_pairs
from whydiff.transforms.fp32_regions import request_fp32, widen_regions
from whydiff.transforms.norms import find_norms
from whydiff.transforms.repair import CalibrationData, Edit, Repair, RepairContext
from whydiff.transforms.requantization import correct_scales
from whydiff.transforms.rescaling import rescale_tensors
from whydiff.transforms.safe_constants import replace_constants
from whydiff.transforms.sensitive_paths import find_index_arithmetic, find_input_casts, find_repeated_expressions

# The order in which transformations run. They also add headroom, so each runs even if no repair names it.
TRANSFORM_ORDER = (remove_cast_pairs, replace_constants, correct_scales, request_fp32, rescale_tensors, widen_regions)
# Repairs that only act on 16-bit nodes.
HALF_PRECISION_KINDS = ("constant", "rescale", "island", "accumulator")
# The causes that an input without such digits hides, as 1000 does in bf16.
LOST_DIGIT_CAUSES = ("precision-loss", "cancellation", "discontinuity")


@dataclass(frozen=True)
class RepairPlan:
    # One for each group of faults.
    kinds: tuple[RepairKind, ...]
    adds_headroom: bool = True
    headroom_factor: float = 1.0
    # Further nodes to make exact.
    extra_nodes: tuple[str, ...] = ()
    workaround: RepairKind | None = None
    # For the faults that only derived inputs show.
    derived_repairs: tuple[Repair, ...] = ()


class RepairBuilder:
    def __init__(self, plan: ExecutionPlan, faults: Sequence[Fault], data: CalibrationData) -> None:
        self.plan, self.data = plan, data
        self._latest: dict[RepairPlan, tuple[ir.Model, list[Edit]]] = {}
        self.workarounds = [self._restrict_repair(r) for fault in faults for r in fault.repairs if r.is_workaround]
        self.faults = [self._adapt_repairs(f) for f in faults if f.repairs and self._is_applicable(f.repairs[-1])]
        # A group shares one kind of repair, and only Cast pairs can be removed.
        self.groups = [
            members
            for group in group_by_pattern(self.faults)
            for is_pair in (False, True)
            if (members := [fault for fault in group if (fault.repairs[0].transform is remove_cast_pairs) == is_pair])
        ]
        # For each group, the kinds of repair that all its faults offer.
        self.options = [
            [
                repair.kind
                for repair in group[0].repairs
                if all(repair.kind in (r.kind for r in f.repairs) for f in group)
            ]
            for group in self.groups
        ]

    def build(self, repair_plan: RepairPlan) -> tuple[ir.Model, list[Edit]]:
        if repair_plan not in self._latest:
            self._latest = {repair_plan: self._apply_transforms(repair_plan)}
        return self._latest[repair_plan]

    @functools.cached_property
    def index_nodes(self) -> set[str]:
        return find_index_arithmetic(self.plan)

    def list_uncalibrated_repairs(self, fault: Fault) -> list[Repair]:
        """The fault's repairs that choose no constant or factor. A rescaled norm measures each row itself."""
        norms = find_norms(self.plan.model.graph, self.data.sizes)
        norm_nodes = {node.name for norm in norms for node in norm.nodes}
        return [
            replace(repair, reason=f"{repair.reason} on a derived input")
            for repair in map(self._restrict_repair, self._adapt_repairs(fault).repairs)
            if repair.nodes and repair.transform and repair.kind != "constant"
            if repair.kind != "rescale" or repair.nodes <= norm_nodes
        ]

    def _adapt_repairs(self, fault: Fault) -> Fault:
        """Removes Cast pairs where only they round, and extends an fp32 region over its whole sensitive path."""
        last = self._restrict_repair(fault.repairs[-1])
        if last.kind != "island" or last.is_workaround or not last.nodes:
            return fault
        narrow = [self.plan.steps[name].node for name in last.nodes if self.plan.steps[name].half_type]
        if narrow and all(map(is_redundant_downcast, narrow)):
            return replace(fault, repairs=(replace(last, kind="rewrite", transform=remove_cast_pairs),))
        if fault.cause in LOST_DIGIT_CAUSES:
            repeats = self.index_nodes if self.index_nodes & last.nodes else set()
            if fault.cause == "cancellation":
                repeats = repeats | find_repeated_expressions(self.plan, (self.plan.steps[n].node for n in last.nodes))
            casts = find_input_casts(self.plan.steps[name].node for name in last.nodes | repeats)
            last = replace(last, nodes=last.nodes | repeats | casts)
        # Without 16-bit arithmetic, fp32 costs less than a factor does.
        cheaper = [r for r in fault.repairs[:-1] if r.kind != "rescale" or any(map(is_arithmetic, narrow))]
        return replace(fault, repairs=(*cheaper, last))

    def _is_applicable(self, repair: Repair) -> bool:
        """Where the runtime narrowed the model itself, and a setting stops that, the file has only its own faults."""
        if repair.is_workaround or (repair.kind in HALF_PRECISION_KINDS and not repair.nodes):
            return not repair.is_workaround and bool(repair.constants)
        steps = (self.plan.steps[name] for name in self._restrict_repair(repair).nodes)
        return repair.kind not in HALF_PRECISION_KINDS or any(step.half_type for step in steps)

    def _restrict_repair(self, repair: Repair) -> Repair:
        return replace(repair, nodes=frozenset(repair.nodes & self.plan.steps.keys()))

    def _apply_transforms(self, repair_plan: RepairPlan) -> tuple[ir.Model, list[Edit]]:
        choices = zip(repair_plan.kinds, self.groups, strict=True)
        repairs = [
            self._restrict_repair(r) for kind, group in choices for f in group for r in f.repairs if r.kind == kind
        ]
        repairs += [repair for repair in self.workarounds if repair.kind == repair_plan.workaround]
        repairs += repair_plan.derived_repairs
        extra_nodes = frozenset(repair_plan.extra_nodes)
        repairs.append(Repair(kind="island", nodes=extra_nodes, transform=request_fp32, reason="accumulated rounding"))
        context = RepairContext(
            editor=Editor(self.plan.model),
            plan=self.plan,
            data=self.data,
            adds_headroom=repair_plan.adds_headroom,
            headroom_factor=repair_plan.headroom_factor,
        )
        others = dict.fromkeys(r.transform for r in repairs if r.transform and r.transform not in TRANSFORM_ORDER)
        # Workarounds apply to the nodes in their final types.
        last = [transform for transform in others if any(r.transform is transform for r in self.workarounds)]
        for transform in (*(transform for transform in others if transform not in last), *TRANSFORM_ORDER, *last):
            transform(context, [repair for repair in repairs if repair.transform is transform])
        return context.editor.finish(), context.edits

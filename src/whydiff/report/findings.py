"""Faults as findings: grouped by pattern, under the user's own node names, and in sentences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from whydiff.analysis.fault import Fault, group_by_pattern
from whydiff.analysis.lost_constants import LostConstant
from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.formatting import format_count
from whydiff.graph import constants
from whydiff.graph.editing import find_original_nodes
from whydiff.graph.ops import get_name, iterate_nodes
from whydiff.report.results import Finding, Neighbour
from whydiff.transforms.norms import is_square

MAX_NEIGHBOURS = 9
STATUS_NOTES = {
    "rejected": "The emulator predicts {}, but this target does not show it.",
    "latent": "These outputs do not show it, but another build may have {}.",
    "tolerated": "Within the tolerance, the emulator still predicts {}.",
}


def create_findings(plan: ExecutionPlan, faults: Sequence[Fault]) -> list[Finding]:
    def get_position(fault: Fault) -> int:
        return min((plan.steps[name].position for name in fault.nodes if name in plan.steps), default=0)

    findings: list[Finding] = []
    # Faults that one experiment confirmed stay together, in execution order.
    for _, batch in itertools.groupby(faults, lambda fault: (fault.experiment, fault.evidence, bool(fault.pattern))):
        members = list(batch)
        for group in group_by_pattern(sorted(members, key=get_position) if members[0].pattern else members):
            if not (isinstance(group[0].measurements, LostConstant) and _merge_lost_constant(findings, group[0])):
                findings.append(_create_finding(plan, group))
    return findings


def format_status_notes(diagnosis: Diagnosis) -> Iterator[str]:
    for status, template in STATUS_NOTES.items():
        faults = [fault for fault in diagnosis.faults if fault.status == status]
        yield from (template.format(finding.headline) for finding in create_findings(diagnosis.case.plan, faults))


def get_norm_name(node: ir.Node) -> str | None:
    """The kind of decomposed norm that starts with this square, if it does."""
    consumers = [consumer.op_type for consumer in node.successors()]
    if (
        not node.inputs
        or not node.inputs[0]
        or not is_square(node)
        or not any(op.startswith("Reduce") for op in consumers)
    ):
        return None
    producer = constants.skip_casts(node.inputs[0]).producer()
    return "LayerNorm" if producer is not None and producer.op_type == "Sub" else "RMSNorm"


def _merge_lost_constant(findings: list[Finding], fault: Fault) -> bool:
    """A lost constant is the root cause of a finding at its consumers, if there is one."""
    for index, finding in enumerate(findings):
        if not set(fault.constants).isdisjoint(finding.constants) or not set(fault.nodes).isdisjoint(finding.nodes):
            detail = f"{finding.detail} " * (fault.cause == "precision-loss") + fault.measurements.format_detail()
            names = tuple(dict.fromkeys((*finding.constants, *fault.constants)))
            findings[index] = replace(finding, detail=detail, constants=names, values=None)
            return True
    return False


def _create_finding(plan: ExecutionPlan, group: Sequence[Fault]) -> Finding:
    first, named = group[0], dict.fromkeys(name for fault in group for name in fault.nodes)
    originals = {
        get_name(node) for name in named if name in plan.steps for node in find_original_nodes(plan.steps[name].node)
    }
    steps = sorted((plan.steps[name] for name in originals & plan.steps.keys()), key=lambda step: step.position)
    # A node in a loop's body has no step of its own, and comes just before its loop.
    nodes = tuple(
        get_name(node)
        for step in steps
        for node in reversed(list(iterate_nodes([step.node])))
        if node is step.node or (node.name in named and node.name not in plan.steps)
    )
    repeats, title = sum(fault.repeat_count for fault in group), first.measurements.format_title()
    location = (
        f" at {nodes[0]}" + f" and {format_count(len(nodes) - 1, 'more node')}" * (len(nodes) > 1) if nodes else ""
    )
    if nodes and repeats > 1:
        norm = get_norm_name(steps[0].node)
        location = f" in {repeats} {f'{norm}s' if norm else first.measurements.repeat_noun}, first at {nodes[0]}"
    return Finding(
        cause=first.cause,
        nodes=nodes,
        headline=f"{first.cause}{': ' * bool(title)}{title}{location}",
        detail=first.measurements.format_detail(),
        evidence=first.evidence,
        proof=first.experiment.format_detail() if first.experiment else first.measurements.format_proof(),
        repeats=repeats,
        constants=tuple(dict.fromkeys(name for fault in group for name in fault.constants)),
        mistake=first.mistake,
        values=first.values,
        neighbourhood=_list_neighbours(plan, steps),
    )


def _list_neighbours(plan: ExecutionPlan, culprits: Sequence[Step]) -> tuple[Neighbour, ...]:
    nodes, culprit_nodes = [step.node for step in culprits[:1]], {step.node for step in culprits}
    for node in nodes:
        adjacent = (*node.predecessors(), *node.successors())
        nodes += [n for n in adjacent if n not in nodes and n.name in plan.steps][: MAX_NEIGHBOURS - len(nodes)]
    return tuple(
        Neighbour(
            get_name(node),
            node.op_type,
            tuple(get_name(n) for n in node.predecessors() if n in nodes),
            node in culprit_nodes,
        )
        for node in sorted(nodes, key=lambda node: plan.steps[get_name(node)].position)
    )

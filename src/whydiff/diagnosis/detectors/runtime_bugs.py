"""Why the target computes a subgraph differently. The runtime is blamed only after other arithmetic is ruled out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from whydiff.analysis.fault import Fault, attach_repairs
from whydiff.analysis.near_ties import run_with_flipped_ties
from whydiff.analysis.rounding import find_accumulator_region
from whydiff.diagnosis.confirmation import MAX_REPRODUCED_FRACTION, confirm_by_observation, confirm_by_reproduction
from whydiff.diagnosis.detectors.arbitration import create_disagreement_fault, find_majority
from whydiff.diagnosis.detectors.nondeterminism import compare_runs
from whydiff.diagnosis.detectors.zero_points import create_zero_point_fault
from whydiff.diagnosis.localization.bisection import MAX_NAMED_SUBGRAPH, Bisection, FaultySubgraph
from whydiff.diagnosis.localization.engine_layers import Layers, inspect_layers
from whydiff.diagnosis.localization.optimizers import find_faulty_optimizers
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, reject, run_trial
from whydiff.emulator.cross_check import UNCHECKED_OPS, CrossChecker
from whydiff.emulator.emulation import Mode, has_narrow_accumulator
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan
from whydiff.formatting import format_count, format_number
from whydiff.graph.cutting import extract_subgraph
from whydiff.graph.editing import find_original_nodes, is_added
from whydiff.graph.ops import LAYOUT_OPS, QUANTIZER_OPS, get_name
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.records import Cause, Measurements, RepairKind
from whydiff.tensors.spec import Feeds
from whydiff.transforms.decomposition import add_fusion_barriers, decompose_nodes
from whydiff.transforms.fp32_regions import request_fp32
from whydiff.transforms.repair import Repair

# The evaluator reproduces the target where it leaves less than this fraction of the error.
MAX_EVALUATOR_FRACTION = 0.05
# Terms. A chain this long is never split.
UNSPLIT_CHAIN = 1 << 40
# The least intrusive first.
WORKAROUNDS: tuple[tuple[RepairKind, Any], ...] = (
    ("rewrite", decompose_nodes),
    ("island", request_fp32),
    ("barrier", add_fusion_barriers),
)


class SubgraphMismatch(Measurements):
    subgraph: FaultySubgraph | None
    ops: tuple[str, ...] = ()
    fused_layer: str | None = None
    # The graph optimizers without which the target is right. Empty if only all of them together were tried.
    optimizers: tuple[str, ...] | None = None

    def format_detail(self) -> str:
        sentences = []
        if self.subgraph:
            error = (
                f"off by {format_number(self.subgraph.error)}"
                if math.isfinite(self.subgraph.error)
                else "NaN, Inf or misshapen"
            )
            sentences.append(
                f"Given the target's own inputs, {' then '.join(self.ops)} is {error}, which no rounding explains."
            )
        if self.fused_layer:
            sentences.append(f"The engine fuses them into the layer {self.fused_layer}.")
        if self.optimizers is not None:
            sentences.append(
                f"With {', '.join(self.optimizers) or 'graph optimization'} disabled, the target is right."
            )
        return " ".join(sentences)

    def format_proof(self) -> str:
        if self.subgraph is None:
            return "the model was built with and without."
        if names := ", ".join(self.subgraph.fusion_barriers):
            return f"with {names} as an output the result is right, so the fault is in a fusion."
        return "the target's tensors before and after were compared."


class UnsplitSubgraphs(Measurements):
    subgraphs: Sequence[FaultySubgraph]

    def format_detail(self) -> str:
        nodes, count = self.subgraphs[0].nodes, len(self.subgraphs) - 1
        others = f", and in {format_count(count, 'more subgraph')}" * bool(count)
        return f"The target goes wrong between {nodes[0]} and {nodes[-1]}{others}. No node was shown to be at fault."

    def format_proof(self) -> str:
        return "the target's tensors before and after were compared."


class TargetRounding(Measurements):
    cause: Cause
    # Of the subgraph, from the target's own inputs. None where only the decision was seen to differ.
    error: float | None

    def format_detail(self) -> str:
        if self.cause == "accumulation":
            return "The error is that of an fp16 accumulator over all terms of the sum."
        return "The operands are tied to within rounding, and the target decides otherwise."

    def format_proof(self) -> str:
        if self.error is None:
            return "replayed from the target's own tensors, every subgraph is right, and the decision differs."
        return f"from the target's own inputs, this subgraph is off by {format_number(self.error)}."


def detect_runtime_bugs(diagnosis: Diagnosis) -> Detection | None:
    if (trial := diagnosis.residual) is None or not trial.target.runs_new_models:
        return reject("the target cannot build instrumented models")
    bisection = Bisection(diagnosis, trial)
    repeated_runs: list[Detection | None] = []

    def is_nondeterministic() -> bool:
        repeated = run_trial(
            diagnosis.case, "Running again", trial.model, trial.target, [bisection.feeds], bypass_cache=True
        )
        repeated_runs.append(
            None if repeated.failure else compare_runs(diagnosis, trial, repeated.outputs[0], bisection.sample)
        )
        return any(repeated_runs)

    subgraphs = bisection.find_faulty_subgraphs(is_nondeterministic)
    if any(repeated_runs):
        return repeated_runs[0]
    explanations = [_explain_by_arithmetic(diagnosis, bisection, subgraph) for subgraph in subgraphs]
    faults = list(filter(None, explanations))
    if not subgraphs and bisection.flipped_node:
        faults.append(_create_rounding_fault("discontinuity", [bisection.flipped_node], None))
    subgraphs = [subgraph for subgraph, fault in zip(subgraphs, explanations, strict=True) if fault is None]
    if subgraphs or not faults:
        faults += _create_bug_faults(diagnosis, trial, bisection, subgraphs)
    if not faults:
        return reject("no subgraph is wrong on the target")
    return Detection(faults=list(map(confirm_by_observation, faults)), residual=None)


def _create_rounding_fault(
    cause: Cause, nodes: Sequence[str], error: float | None, region: Iterable[str] = ()
) -> Fault:
    measurements = TargetRounding(cause=cause, error=error)
    return attach_repairs(
        Fault(cause=cause, measurements=measurements, nodes=tuple(nodes), region=frozenset({*nodes, *region}))
    )


def _explain_by_arithmetic(diagnosis: Diagnosis, bisection: Bisection, subgraph: FaultySubgraph) -> Fault | None:
    """Tries other arithmetic on the subgraph, and returns the fault of the one that explains the target's values."""
    if len(subgraph.nodes) > MAX_NAMED_SUBGRAPH:
        return None
    inputs = {name: array for name, array in subgraph.boundary.items() if name not in subgraph.outputs}
    plan = ExecutionPlan(extract_subgraph(bisection.plan.model, inputs, subgraph.outputs), diagnosis.case.plugins)
    mode, feeds, actual = (
        diagnosis.case.mode,
        {**bisection.feeds, **inputs},
        {n: subgraph.boundary[n] for n in subgraph.outputs},
    )
    steps, exact = [step for name, step in plan.steps.items() if name in subgraph.nodes], Interpreter(plan, feeds).run()
    noise_floor = NoiseFloor(
        min_noise_floor=diagnosis.baseline.noise_floors[bisection.sample].min_noise_floor, is_emulated=False
    )

    def measure_distance(outputs: Feeds, mode: Mode) -> float:
        return get_max_error(noise_floor.measure(outputs, Interpreter(plan, feeds, mode).run()))

    if decisions := [step.name for step in steps if step.is_discontinuous]:
        if noise_floor.set_near_ties(run_with_flipped_ties(plan, feeds, mode), exact).is_explained_by_near_ties(
            actual, exact
        ):
            return _create_rounding_fault("discontinuity", decisions, subgraph.error)
    if sums := [step.name for step in steps if has_narrow_accumulator(step, mode)]:
        if subgraph.error <= NOISE_MARGIN * measure_distance(exact, mode._replace(chain=UNSPLIT_CHAIN)):
            region = {name for sum_name in sums for name in find_accumulator_region(bisection.plan.steps[sum_name])}
            return _create_rounding_fault(
                "accumulation", sums, subgraph.error, region & diagnosis.case.plan.steps.keys()
            )
    if quantizers := [step.name for step in steps if step.node.op_type in QUANTIZER_OPS]:
        remaining = measure_distance(actual, mode._replace(ignores_zero_point=True))
        if remaining < MAX_REPRODUCED_FRACTION * min(subgraph.error, 1):
            return confirm_by_reproduction(create_zero_point_fault(quantizers), remaining)
    if len(steps) == 1 or subgraph.is_minimal:
        if measure_distance(actual, Mode(use_evaluator=True)) < MAX_EVALUATOR_FRACTION * min(subgraph.error, 1):
            checker, reference = CrossChecker(plan), Interpreter(plan, feeds)
            for step in (step for step in run_lockstep(reference) if step.op not in UNCHECKED_OPS):
                operands, results = (list(map(reference.get_operand, values)) for values in (step.inputs, step.outputs))
                checker.check(step, operands, results, crop=False)
            unresolved = (d for d in checker.disagreements.values() if find_majority(plan, d)[0] != "runtime")
            return next((create_disagreement_fault(plan, disagreement) for disagreement in unresolved), None)
    return None


def _create_bug_faults(
    diagnosis: Diagnosis, trial: Trial, bisection: Bisection, subgraphs: list[FaultySubgraph]
) -> list[Fault]:
    optimizers, setting = find_faulty_optimizers(diagnosis, trial) or (None, None)
    layers: Layers = []
    if not subgraphs or any(len(subgraph.nodes) > 1 for subgraph in subgraphs):
        layers, subgraphs = inspect_layers(diagnosis, trial, bisection, subgraphs)
    faults = []
    for subgraph in (subgraph for subgraph in subgraphs if subgraph.is_minimal):
        nodes = _select_named_nodes(bisection.plan, subgraph)
        ops, region = tuple(node.op_type for node in nodes), frozenset(subgraph.nodes)
        layer = next((name for name, members in layers if len(region.intersection(members)) > 1), None)
        workaround = Repair(
            kind="barrier", nodes=region, tensors=subgraph.fusion_barriers, reason="a runtime bug", is_workaround=True
        )
        fault = Fault(
            cause="runtime-bug",
            measurements=SubgraphMismatch(subgraph=subgraph, ops=ops, fused_layer=layer, optimizers=optimizers),
            nodes=tuple(get_name(original) for node in nodes for original in find_original_nodes(node)),
            region=region,
            pattern=ops,
            repairs=(setting,) if setting else tuple(replace(workaround, kind=k, transform=t) for k, t in WORKAROUNDS),
        )
        faults.append(fault)
    if setting and not faults:
        return [
            Fault(
                cause="runtime-bug",
                measurements=SubgraphMismatch(subgraph=None, optimizers=optimizers),
                repairs=(setting,),
            )
        ]
    if not setting and (unsplit := [subgraph for subgraph in subgraphs if not subgraph.is_minimal]):
        faults.append(Fault(cause="unexplained", measurements=UnsplitSubgraphs(subgraphs=unsplit)))
    return faults


def _select_named_nodes(plan: ExecutionPlan, subgraph: FaultySubgraph) -> list[ir.Node]:
    """Without the casts that whydiff added and, among three or more, the nodes that only change the layout."""
    nodes = [plan.steps[name].node for name in subgraph.nodes]
    nodes = [node for node in nodes if not is_added(node)] or nodes
    return [node for node in nodes if len(nodes) < 3 or node.op_type not in LAYOUT_OPS] or nodes

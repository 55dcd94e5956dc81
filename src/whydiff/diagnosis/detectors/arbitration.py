"""ONNX Runtime and ONNX's evaluator disagree on an operator: a third implementation decides, or neither is cleared."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from whydiff.analysis.case import Case
from whydiff.analysis.fault import Fault
from whydiff.analysis.prediction import predict
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.state import Detection, Diagnosis, merge_detection, reject
from whydiff.emulator import kernels
from whydiff.emulator.cross_check import Disagreement, is_within_budget, measure_disagreement, run_function_body
from whydiff.emulator.definitions import compute_average_pool
from whydiff.emulator.emulation import USE_EVALUATOR
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.errors import TargetError
from whydiff.formatting import format_number
from whydiff.graph import constants
from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_name
from whydiff.records import Measurements
from whydiff.targets.registry import open_target
from whydiff.tensors.spec import Feeds
from whydiff.tensors.spool import Spool

Winner = Literal["runtime", "evaluator"] | None
# Seconds for OpenVINO to compile and run one node.
VOTER_TIMEOUT = 60
# A run that settles a disagreement may take this many times as long as a routine check.
FULL_RUN_FACTOR = 64
# Each round can only see the operators before which the reference is right.
MAX_ARBITRATION_ROUNDS = 3
BOTH_IMPLEMENTATIONS = "ONNX Runtime and ONNX's reference evaluator"


class OpenDisagreement(Measurements):
    op: str
    error: float

    def format_title(self) -> str:
        return f"implementations of {self.op} disagree"

    def format_detail(self) -> str:
        return (
            "No third implementation settles it, so neither the reference nor the target is cleared. Compare this "
            "operator with your framework, or install OpenVINO as a further implementation."
        )

    def format_proof(self) -> str:
        return f"on the same operands, {BOTH_IMPLEMENTATIONS} differ by {format_number(self.error)}."


def check_operator_implementations(diagnosis: Diagnosis) -> Detection | None:
    if not diagnosis.prediction.disagreements:
        return reject("ONNX's evaluator agrees with ONNX Runtime on every operator that it ran")
    total = Detection()
    for _ in range(MAX_ARBITRATION_ROUNDS):
        current = merge_detection(diagnosis, total)
        results = [(d, *_arbitrate_disagreement(current, d)) for d in current.prediction.disagreements]
        total = total.combine(Detection(notes=[note for _, _, note in results if note]))
        if not (outvoted := [disagreement for disagreement, winner, _ in results if winner == "evaluator"]):
            break
        case = _use_evaluator(current.case, outvoted)
        prediction, baseline = predict(case)
        residual = replace(diagnosis.initial, model=case.model)
        total = total.combine(Detection(case=case, prediction=prediction, baseline=baseline, residual=residual))
    faults = [create_disagreement_fault(current.case.plan, d) for d, winner, _ in results if winner is None]
    return total.combine(Detection(faults=faults, residual=None)) if faults else total


def create_disagreement_fault(plan: ExecutionPlan, disagreement: Disagreement) -> Fault:
    measurements = OpenDisagreement(op=disagreement.step.op, error=disagreement.error)
    nodes = _find_similar_nodes(plan, [disagreement])
    return confirm_by_observation(
        Fault(cause="reference-bug", measurements=measurements, nodes=nodes, blocks_repair=True)
    )


def find_majority(plan: ExecutionPlan, disagreement: Disagreement) -> tuple[Winner, str]:
    """The side that a third implementation takes, and its name. The definition is normative, so it is asked first."""
    names = kernels.get_input_names(disagreement.description)
    feeds = {name: operand for name, operand in zip(names, disagreement.operands, strict=True) if name}
    if not all(isinstance(operand, np.ndarray) for operand in feeds.values()):
        return None, ""
    types = [
        None
        if a is None
        else helper.make_tensor_type_proto(ir.DataType.from_numpy(a.dtype), a.shape).SerializeToString()
        for a in disagreement.operands
    ]
    model = kernels.create_model(disagreement.description, types, plan.opsets)

    def run_definition() -> list[Any] | None:
        if disagreement.step.op != "AveragePool":
            return run_function_body(plan, model, feeds)
        return [
            compute_average_pool(
                disagreement.step.node, disagreement.operands[0], disagreement.runtime_results[0].shape
            )
        ]

    sides: dict[Winner, list[Any]] = {
        "runtime": disagreement.runtime_results,
        "evaluator": disagreement.evaluator_results,
    }
    for voter, run in (
        ("the operator's definition", run_definition),
        ("OpenVINO", lambda: _run_openvino(model, feeds)),
    ):
        for winner, side in sides.items() if (results := run()) else ():
            if results and not measure_disagreement(results, [result for result in side if result is not None]):
                return winner, voter
    return None, ""


def _arbitrate_disagreement(diagnosis: Diagnosis, disagreement: Disagreement) -> tuple[Winner, str]:
    """Which implementation computes the reference, and a note. None where the disagreement stays open."""
    case, baseline, step = diagnosis.case, diagnosis.baseline, disagreement.step
    case.start_stage(f"Cross-checking {step.op}")
    alternative = _run_with_evaluator(diagnosis, disagreement)
    gap = None if alternative is None else baseline.compare(baseline.fp32_outputs, alternative)
    if not disagreement.error:
        if gap is None or gap.is_within_noise:
            return "runtime", ""
        cause = f"since {step.op} at {step.name} rounds small values to 0"
        return "runtime", f"{BOTH_IMPLEMENTATIONS} differ by {format_number(gap.error)} in the outputs, {cause}."
    winner, voter = find_majority(case.plan, disagreement)
    if winner is None and gap and not gap.is_within_noise and case.target.is_independent:
        sides: dict[Winner, Any] = {"runtime": baseline.fp32_outputs, "evaluator": alternative}
        agreeing = (side for side in sides if baseline.compare(diagnosis.initial.outputs, sides[side]).is_within_noise)
        winner, voter = next(agreeing, None), "the target"
    summary = f"{BOTH_IMPLEMENTATIONS} differ by {format_number(disagreement.error)} on {step.op}, at {step.name}"
    if winner == "runtime" or (winner and alternative is not None):
        side = "ONNX Runtime" if winner == "runtime" else "The evaluator"
        return winner, f"{summary}. {side} is the reference, as {voter} agrees."
    if gap and gap.is_within_noise:
        return "runtime", f"{summary}. On these inputs that does not change the outputs."
    return None, ""


def _find_similar_nodes(plan: ExecutionPlan, disagreements: Iterable[Disagreement]) -> tuple[str, ...]:
    descriptions = {disagreement.step.description for disagreement in disagreements}
    return tuple(name for name, step in plan.steps.items() if step.description in descriptions)


def _use_evaluator(case: Case, disagreements: Iterable[Disagreement]) -> Case:
    """The case in which the evaluator computes every node like these, in the reference and in the emulator."""
    editor = Editor(case.model)
    for name in editor.nodes.keys() & _find_similar_nodes(case.plan, disagreements):
        editor.nodes[name].meta[USE_EVALUATOR] = True
    # A source ran on the outvoted kernel too. Its constants are in the model's own reference.
    reference = replace(case.reference, outputs=None) if case.reference.kind == "source" else case.reference
    return replace(case, model=editor.model, reference=reference)


def _run_with_evaluator(diagnosis: Diagnosis, disagreement: Disagreement) -> Spool | None:
    """The reference's outputs if the evaluator is right. None where it is too slow for the real operands."""
    case, sizes = diagnosis.case, diagnosis.prediction.statistics.sizes
    outputs = (
        value for name in _find_similar_nodes(case.plan, [disagreement]) for value in case.plan.steps[name].outputs
    )
    if not is_within_budget(
        disagreement.step, sum(sizes.get(get_name(v), 0) for v in outputs) // (4 * FULL_RUN_FACTOR)
    ):
        return None
    plan = _use_evaluator(case, [disagreement]).plan
    return Spool(Interpreter(plan, feeds).run() for feeds in case.samples)


def _run_openvino(proto: onnx.ModelProto, feeds: Feeds) -> list[Any] | None:
    """Integer operands become constants, since OpenVINO needs axes and sizes when it compiles."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    for value in list(model.graph.inputs)[1:]:
        if (array := feeds[get_name(value)]).dtype.kind in "ib" or array.ndim <= 1:
            model.graph.inputs.remove(value)
            constants.assign_tensor(value, ir.tensor(array))
            model.graph.initializers.add(value)
    try:
        target = open_target("openvino", model, timeout=VOTER_TIMEOUT)
        target = target.adjust("full-precision") or target
        sample = {get_name(value): feeds[get_name(value)] for value in model.graph.inputs}
        return list(target.run(model, [sample]).outputs[0].values())
    except TargetError:
        return None

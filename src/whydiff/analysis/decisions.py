"""Discontinuous operators: TopK, ArgMax, comparisons. Rounding that is harmless elsewhere can flip them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.analysis.backward_slice import MIN_NAMED_FRACTION, BackwardSlice, Metric
from whydiff.analysis.fault import Fault
from whydiff.analysis.near_ties import NEAR_TIE_MARGIN, RANKING_OPS, get_ranking_axis
from whydiff.emulator.emulation import get_format
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import Step
from whydiff.graph.ops import is_arithmetic
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.ordering import Ties, find_ties
from whydiff.metrics.statistics import estimate_rms
from whydiff.records import Measurements


class FlippedDecision(Measurements):
    op: str
    fraction: float
    # Where coarse rounding makes the ties: the median and the standard deviation of the scores, and their format.
    scores: tuple[float, float, str] | None = None

    def format_detail(self) -> str:
        detail = f"Rounding changes {self.fraction:.1%} of the results of {self.op}, and that changes the output."
        return detail + (
            " Its scores are {:.4g} ± {:.2g}, too close together for {}.".format(*self.scores) if self.scores else ""
        )


def get_decision(step: Step) -> ir.Value:
    return step.outputs[1 if step.op == "TopK" else 0]


def has_near_ties(step: Step, operands: Sequence[Any], error: float) -> bool:
    """Whether errors of this size could change the decision."""
    if step.op == "NonMaxSuppression":
        return True
    if step.op not in RANKING_OPS or not operands[0].size:
        return False
    smallest = step.op == "ArgMin" or not step.node.attributes.get_int("largest", 1)
    count = int(np.ravel(operands[1])[0]) if len(operands) > 1 else step.node.attributes.get_int("k", 1)
    axis = get_ranking_axis(step)
    top_values = np.sort(np.moveaxis(operands[0] if smallest else -operands[0], axis, -1))[..., : count + 1]
    return bool((np.diff(top_values) <= NEAR_TIE_MARGIN * error * np.abs(top_values[..., 1:])).any())


def find_tied_items(step: Step, first_output: Any, error: float) -> Ties | None:
    """The items whose order may change, where the step makes a list. ONNX leaves the order of an NMS's open."""
    if step.op not in ("TopK", "NonMaxSuppression") or not first_output.size:
        return None
    if step.op == "NonMaxSuppression":
        return find_ties(np.zeros(len(first_output)), 0, 0.0)
    if not step.node.attributes.get_int("sorted", 1):
        return find_ties(np.zeros(first_output.shape), get_ranking_axis(step), 0.0)
    tolerance = NEAR_TIE_MARGIN * error * np.maximum(np.abs(first_output), estimate_rms(first_output))
    return find_ties(first_output, get_ranking_axis(step), tolerance)


def create_decision_metric(step: Step, reference: Interpreter) -> Metric:
    """A ranking flips by chance, so it is measured by its scores: their error against their spread."""
    if step.op not in RANKING_OPS or (scores := step.inputs[0]) is None:
        return lambda get_value: measure_error(get_value(get_decision(step)), reference[get_decision(step)])
    expected = reference[scores]
    spread = estimate_rms(expected - np.median(expected))
    return lambda get: measure_error(get(scores), expected) * estimate_rms(expected) / spread if spread else 0.0


def create_decision_fault(backward_slice: BackwardSlice, overrides: dict[str, Any], error: float) -> Fault:
    root, contributors, contributions = (
        backward_slice.root,
        backward_slice.list_contributors(),
        backward_slice.contributions,
    )
    named = [step for step in contributors if contributions[step] > MIN_NAMED_FRACTION * contributions[contributors[0]]]
    summary = None
    if named and root.op in RANKING_OPS:
        scores = backward_slice.cache[root.inputs[0]]
        summary = float(np.median(scores)), float(np.std(scores)), get_format(named[0], backward_slice.mode).name
    steps = sorted({root, *(step for step in named if is_arithmetic(step.node))}, key=lambda step: step.position)
    return Fault(
        cause="discontinuity",
        measurements=FlippedDecision(op=root.op, fraction=min(error, 1), scores=summary),
        nodes=tuple(step.name for step in steps),
        region=frozenset(step.name for step in (*backward_slice.list_path(contributors), root)),
        pattern=(root.op,),
        local_error=error,
        overrides=overrides,
    )

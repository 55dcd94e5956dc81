"""The immutable state of a diagnosis, and what a detector adds to it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from whydiff.analysis.baseline import Baseline, Score
from whydiff.analysis.case import Case
from whydiff.analysis.fault import Fault
from whydiff.analysis.prediction import Prediction
from whydiff.errors import TargetError
from whydiff.graph.ops import get_name
from whydiff.metrics.tolerance import decide_verdict
from whydiff.records import Measurements, Record, Verdict
from whydiff.targets.protocol import Target
from whydiff.tensors.spec import Feeds

# Noise floors. Two runs with independent roundings are sqrt(2) apart.
MAX_INDEPENDENT_GAP = 1.5

logger = logging.getLogger("whydiff.diagnosis")


class Trial(Record):
    """A model as it ran on a target."""

    model: ir.Model
    target: Target
    # They have more inputs than the user's where decisions are overridden.
    samples: Sequence[Feeds]
    # After a failure, each output is an empty tensor.
    outputs: Sequence[Feeds]
    failure: TargetError | None = None
    # The first sample's outputs from a second execution of the same build.
    repeated_outputs: Feeds | None = None
    latency_ms: float | None = None


class Detection(Record):
    faults: Sequence[Fault] = ()
    notes: Sequence[str] = ()
    # The trial that remains unexplained, or None if none does.
    residual: Trial | Literal["unchanged"] | None = "unchanged"
    # Revisions, and earlier faults that no longer hold.
    baseline: Baseline | None = None
    prediction: Prediction | None = None
    case: Case | None = None
    retracted: Sequence[Fault] = ()
    # Hypotheses that were tested and do not hold, for an "unexplained" finding to list.
    rejections: Sequence[Measurements] = ()

    def combine(self, later: Detection | None) -> Detection:
        if later is None:
            return self
        return Detection(
            faults=(*self.faults, *later.faults),
            notes=(*self.notes, *later.notes),
            residual=self.residual if later.residual == "unchanged" else later.residual,
            baseline=later.baseline or self.baseline,
            prediction=later.prediction or self.prediction,
            case=later.case or self.case,
            retracted=(*self.retracted, *later.retracted),
            rejections=(*self.rejections, *later.rejections),
        )


class Diagnosis(Record):
    case: Case
    prediction: Prediction
    baseline: Baseline
    # The model as it was given.
    initial: Trial
    residual: Trial | None
    # Of every status.
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    rejections: tuple[Measurements, ...] = ()

    @property
    def confirmed_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.status == "confirmed"]

    @functools.cached_property
    def reported_score(self) -> Score:
        """The initial trial against the reference as the user sees it, even where that was rejected."""
        rejected = self.baseline.rejected_outputs
        return self.score(self.initial) if rejected is None else self.baseline.compare(self.initial.outputs, rejected)

    @property
    def verdict(self) -> Verdict:
        score = self.reported_score
        return "diverges" if self.confirmed_faults else decide_verdict(score.error, True, score.meets_tolerance)

    def score(self, trial: Trial) -> Score:
        return self.baseline.score(trial.outputs)


def merge_detection(diagnosis: Diagnosis, detection: Detection) -> Diagnosis:
    return Diagnosis(
        case=detection.case or diagnosis.case,
        prediction=detection.prediction or diagnosis.prediction,
        baseline=detection.baseline or diagnosis.baseline,
        initial=diagnosis.initial,
        residual=diagnosis.residual if isinstance(detection.residual, str) else detection.residual,
        faults=(*(fault for fault in diagnosis.faults if fault not in detection.retracted), *detection.faults),
        notes=(*diagnosis.notes, *detection.notes),
        rejections=(*diagnosis.rejections, *detection.rejections),
    )


def measure_emulation_gap(diagnosis: Diagnosis) -> Score | None:
    """The target against the emulator, if they are further apart than two sound runs can be."""
    baseline = diagnosis.baseline
    if not diagnosis.case.target.is_real_runtime:
        return None
    gap = baseline.compare(diagnosis.initial.outputs, diagnosis.prediction.emulated_outputs)
    floor = max(baseline.get_floor(gap.sample), baseline.noise_floors[gap.sample].min_noise_floor)
    return gap if gap.error > MAX_INDEPENDENT_GAP * floor else None


def reject(reason: str, *arguments: object) -> Detection | None:
    """Logs why a hypothesis does not hold, for a detector to return."""
    logger.debug(f"  rejected: {reason}", *arguments)
    return None


def run_trial(
    case: Case, stage: str, model: ir.Model, target: Target, samples: Sequence[Feeds] | None = None, **options: bool
) -> Trial:
    samples = case.samples if samples is None else samples
    case.progress(f"{stage} on {target.name}", None)
    try:
        run = target.run(model, samples, **options)
    except TargetError as error:
        logger.debug("  %s failed: %s", stage, error)
        empty = dict.fromkeys(map(get_name, model.graph.outputs), np.zeros((0, 0, 0)))
        return Trial(model=model, target=target, samples=samples, outputs=[empty] * len(samples), failure=error)
    return Trial(
        model=model,
        target=target,
        samples=samples,
        outputs=run.outputs,
        repeated_outputs=run.repeat,
        latency_ms=run.latency_ms,
    )

"""Asymmetric and unsigned quantizers. TensorRT's parser refuses a zero point other than 0, and reads uint8 as int8."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from whydiff.analysis.case import Case
from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation, confirm_by_reproduction
from whydiff.diagnosis.state import Detection, Diagnosis, measure_emulation_gap, reject
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import Step
from whydiff.emulator.quantizers import has_zero_point
from whydiff.errors import TargetCrashedError
from whydiff.formatting import format_count
from whydiff.metrics.deviation import get_max_error, get_max_error_ratio
from whydiff.records import Measurements
from whydiff.transforms.fp32_regions import request_fp32
from whydiff.transforms.repair import Repair, enforce_types
from whydiff.transforms.requantization import remove_zero_points

REFUSAL_PATTERN = re.compile(r"zero[ _-]?point|shiftIsAllZeros|symmetric quantization", re.IGNORECASE)
ADVICE = "Quantize symmetrically, to int8."


class UnsupportedZeroPoint(Measurements):
    repeat_noun = "quantizers"
    # The target's error message, where it refuses the model.
    refusal: str = ""

    def format_title(self) -> str:
        return f"the target {'refuses' if self.refusal else 'ignores'} the zero point"

    def format_detail(self) -> str:
        if self.refusal:
            return f"The target refuses the model, as TensorRT does where a zero point is not 0. {ADVICE}"
        return f"The target treats the zero point as 0, and uint8 codes as int8. {ADVICE}"

    def format_proof(self) -> str:
        return self.refusal


def detect_refused_zero_points(diagnosis: Diagnosis) -> Detection | None:
    case, failure = diagnosis.case, diagnosis.initial.failure
    lines = (
        []
        if isinstance(failure, TargetCrashedError)
        else list(filter(REFUSAL_PATTERN.search, str(failure).splitlines()))
    )
    if not lines or not case.target.runs_new_models or not _list_quantizers(case):
        return reject("the target's message is not about zero points")
    fault = confirm_by_observation(_create_fault_for_all(case, lines[0].strip()))
    return Detection(faults=[fault, *diagnosis.prediction.faults], residual=None)


def detect_ignored_zero_points(diagnosis: Diagnosis) -> Detection | None:
    case = diagnosis.case
    if not _list_quantizers(case) or (gap := measure_emulation_gap(diagnosis)) is None:
        return reject("no quantizer has a zero point, or the outputs are as emulated")
    case.start_stage("Emulating without zero points")
    simulated = Interpreter(case.plan, case.samples[gap.sample], case.mode._replace(ignores_zero_point=True)).run()
    deviations = diagnosis.baseline.noise_floors[gap.sample].measure(diagnosis.initial.outputs[gap.sample], simulated)
    if (
        (error := get_max_error(deviations)) > gap.error / 2
        or get_max_error_ratio(deviations) > 1
        or math.isinf(gap.error)
    ):
        return reject("dropping the zero points leaves an error of %.2g", error)
    fault = confirm_by_reproduction(_create_fault_for_all(case), error)
    return Detection(faults=[fault, *diagnosis.prediction.faults], residual=None)


def create_zero_point_fault(nodes: Sequence[str], refusal: str = "") -> Fault:
    removal = Repair(
        kind="dequantize", nodes=frozenset(nodes), transform=request_fp32, target_settings=(enforce_types,)
    )
    return Fault(
        cause="quantization",
        measurements=UnsupportedZeroPoint(refusal=refusal),
        nodes=tuple(nodes),
        region=frozenset(nodes),
        pattern=("zero point",),
        repairs=(replace(removal, kind="scale", transform=remove_zero_points), removal),
    )


def format_zero_point_warning(case: Case) -> str | None:
    if not (steps := _list_quantizers(case)):
        return None
    return (
        "TensorRT will not run this model as written: it refuses a zero point other than 0, and reads uint8 as int8. "
        f"That affects {format_count(len(steps), 'quantizer')}, first {steps[0].name}. {ADVICE}"
    )


def _list_quantizers(case: Case) -> list[Step]:
    """A Q/DQ pair counts once."""
    return [step for step in case.plan.steps.values() if step.op != "Identity" and has_zero_point(step.node)]


def _create_fault_for_all(case: Case, refusal: str = "") -> Fault:
    nodes = [name for name, step in case.plan.steps.items() if has_zero_point(step.node)]
    return replace(create_zero_point_fault(nodes, refusal), repeat_count=len(_list_quantizers(case)))

"""Reasons why the model's own reference certifies nothing: lost constants, NaN outputs or unfit inputs."""

from dataclasses import replace

import numpy as np

from whydiff.analysis.fault import Fault
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.metrics.statistics import flatten_sequence, is_float_array
from whydiff.records import Measurements
from whydiff.transforms.requantization import remove_zero_points


class UndefinedOutput(Measurements):
    def format_detail(self) -> str:
        return (
            "On these inputs a whole output of the reference is NaN, so there is nothing to compare. Try real inputs."
        )


class UncalibratedInputs(Measurements):
    original: Measurements

    def format_title(self) -> str:
        return "the generated inputs do not fit the calibrated range"

    def format_detail(self) -> str:
        return f"{self.original.format_detail()} Only real inputs can show whether that range is wrong: give --inputs."


def detect_lost_constants(diagnosis: Diagnosis) -> Detection | None:
    faults = diagnosis.prediction.lost_constants
    return Detection(faults=faults) if faults else reject("no constant of the file is lost")


def detect_undefined_outputs(diagnosis: Diagnosis) -> Detection | None:
    origins = [step.name for step, is_nan in diagnosis.prediction.statistics.nonfinite_origins.items() if is_nan]
    outputs = (
        value for sample in (diagnosis.baseline.expected_outputs if origins else ()) for value in sample.values()
    )
    arrays = (array for array in map(flatten_sequence, outputs) if is_float_array(array) and array.size)
    if not (fraction := max((float(np.isnan(array).mean()) for array in arrays), default=0)):
        return reject("no output of the reference holds NaN")
    if fraction == 1 and not diagnosis.confirmed_faults:
        fault = Fault(cause="ill-conditioned", measurements=UndefinedOutput(), nodes=(origins[0],), blocks_repair=True)
        return Detection(faults=[fault])
    return Detection(
        notes=[f"The model has NaNs in fp32 too, from {origins[0]}. A NaN at the same index counts as equal."]
    )


def check_generated_calibration(diagnosis: Diagnosis) -> Detection | None:
    """Generated inputs are not the data that a model was calibrated for, so they cannot show that a range is wrong."""
    if not diagnosis.case.samples.is_generated:
        return reject("the inputs are the user's")
    steps = (step for step in diagnosis.case.plan.steps.values() if step.op == "QuantizeLinear")
    calibrated = {step.name for step in steps if step.inputs[0] is not None and step.inputs[0].const_value is None}
    retracted = [
        fault
        for fault in diagnosis.confirmed_faults
        if fault.cause == "quantization" and not calibrated.isdisjoint(fault.nodes)
        if all(repair.transform is not remove_zero_points for repair in fault.repairs)
    ]
    faults = [
        replace(
            f,
            cause="ill-conditioned",
            measurements=UncalibratedInputs(original=f.measurements),
            repairs=(),
            blocks_repair=True,
        )
        for f in retracted
    ]
    return Detection(faults=faults, retracted=retracted) if faults else reject("no calibrated range is at fault")

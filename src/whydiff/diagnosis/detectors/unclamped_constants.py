"""Constants that the target's own conversion makes infinite or zero. The emulator clamps them, as TensorRT does."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from whydiff.analysis.fault import Fault, attach_repairs, merge_overlapping
from whydiff.diagnosis.confirmation import MAX_REPRODUCED_FRACTION, confirm_by_reproduction
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, reject, run_trial
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import constants
from whydiff.graph.casting import clamp_to_dtype
from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_name
from whydiff.metrics.formats import HALF_FORMATS, Format
from whydiff.metrics.statistics import is_float_array
from whydiff.records import Measurements
from whydiff.search import minimize_subset
from whydiff.tensors.spec import Array, Feeds
from whydiff.tensors.spool import Spool

# Each trial emulates every sample.
MAX_CONSTANT_TRIALS = 16


class UnclampedConstant(Measurements):
    repeat_noun = "constants"
    name: str
    format: Format
    value: float
    converted_value: float

    def format_detail(self) -> str:
        return (
            f"The constant {self.name} is {self.value:.3g}, which becomes {self.converted_value:g} in "
            f"{self.format.name} unless the conversion clamps it. The outputs match those of such a conversion."
        )

    def format_proof(self) -> str:
        return "simulating it makes every value NaN, as on the target. Another source of NaN would do the same."


def detect_unclamped_constants(diagnosis: Diagnosis) -> Detection | None:
    case, trial, baseline = diagnosis.case, diagnosis.residual, diagnosis.baseline
    assert trial is not None
    if trial is not diagnosis.initial or diagnosis.score(trial).is_within_noise:
        return reject("another fault was repaired, or the outputs are within noise")
    if not trial.target.is_real_runtime or (trial.target.runs_new_models and not trial.target.arithmetic.may_narrow_to):
        return reject("the target converts no constant")
    if not (converted := _convert_constants(case.plan)):
        return reject("every constant is within the range of its type")
    error = diagnosis.score(trial).error

    def measure_gap(values: list[ir.Value]) -> float:
        """The error of the target against a simulation with `values` converted, or infinity if they do not match."""
        overrides = {get_name(value): converted[value] for value in values}
        simulated = Spool(Interpreter(case.plan, feeds, case.mode, overrides=overrides).run() for feeds in case.samples)
        gap = baseline.compare(trial.outputs, simulated, is_emulated=True)
        return gap.error if gap.is_within_noise and gap.error < MAX_REPRODUCED_FRACTION * error else math.inf

    if math.isinf(gap := measure_gap(list(converted))):
        return reject("infinite or zero constants do not reproduce the outputs")
    if math.isfinite(measure_gap([])):
        return reject("clamped constants give the same outputs")
    needed = minimize_subset(list(converted), lambda values: math.isfinite(measure_gap(values)), MAX_CONSTANT_TRIALS)
    # Each of several constants may suffice for the same NaN values, and all of those need the repair.
    others = [value for value in converted if value not in needed]
    while others and len(needed) < MAX_CONSTANT_TRIALS and math.isfinite(measure_gap(others)):
        needed += minimize_subset(others, lambda values: math.isfinite(measure_gap(values)), MAX_CONSTANT_TRIALS)
        others = [value for value in others if value not in needed]
    # Where every output value is NaN, any other source of a NaN gives the same outputs.
    is_ambiguous = _is_all_nan(trial)
    if is_ambiguous and trial.target.runs_new_models:
        clamped = run_trial(
            case, "Building with clamped constants", _clamp_constants(trial.model, needed), trial.target, trial.samples
        )
        if is_ambiguous := _is_all_nan(clamped):
            return reject("clamping the constants in the file does not remove the NaN values")
    regions = _trace_regions(case.plan, case.samples[diagnosis.score(trial).sample], needed)
    faults = [_create_fault(case.plan, value, converted[value], regions[value]) for value in needed]
    faults = faults if is_ambiguous else [confirm_by_reproduction(fault, gap) for fault in faults]
    # The simulation that matches also has the faults that the emulator predicts with clamped constants.
    return Detection(faults=merge_overlapping([*faults, *diagnosis.prediction.faults]), residual=None)


def _is_all_nan(trial: Trial) -> bool:
    """Also true for a trial that failed."""
    arrays = (array for outputs in trial.outputs for array in outputs.values() if is_float_array(array))
    return all(np.isnan(array).all() for array in arrays)


def _clamp_constants(model: ir.Model, narrowed: list[ir.Value]) -> ir.Model:
    """`model` with the fp32 sources of the `narrowed` constants clamped to the range of their 16-bit types."""
    dtypes = {id(constants.get_source_tensor(value)): value.dtype for value in narrowed}
    editor = Editor(model)
    for value in editor.values.values():
        if (tensor := value.const_value) is not None and (dtype := dtypes.get(id(tensor))):
            constants.assign_tensor(value, ir.Tensor(np.asarray(clamp_to_dtype(constants.read_tensor(tensor), dtype))))
    return editor.finish()


def _convert_constants(plan: ExecutionPlan) -> dict[ir.Value, Array]:
    """The clamped constants, after the IEEE conversion of their source values."""
    values = dict.fromkeys(v for step in plan.steps.values() for v in step.inputs if v and v.const_value is not None)
    converted = {}
    for value in values:
        if value.dtype is not None and constants.find_clamped_values(value).any():
            with np.errstate(over="ignore"):
                array = plan.get_constant(value, source=True).astype(value.dtype.numpy()).astype(np.float32)
            if not np.array_equal(array, plan.get_constant(value, source=False)):
                converted[value] = array
    return converted


def _trace_regions(plan: ExecutionPlan, feeds: Feeds, values: list[ir.Value]) -> Mapping[ir.Value, set[str]]:
    """For each constant, the nodes that read it or a later tensor that is still out of range."""
    reference = Interpreter(plan, feeds, is_reference=True)
    regions: dict[ir.Value, set[str]] = {value: set() for value in values}
    sources: dict[ir.Value | None, set[ir.Value]] = {value: {value} for value in values}
    for step in run_lockstep(reference):
        reached = {source for value in step.inputs for source in sources.get(value, ())}
        for source in reached:
            regions[source].add(step.name)
        for value in step.outputs if reached else ():
            if value.dtype in HALF_FORMATS and is_float_array(array := reference[value]):
                format, magnitudes = HALF_FORMATS[value.dtype], np.abs(array)
                if ((magnitudes > format.max) | ((magnitudes > 0) & (magnitudes < format.tiny))).any():
                    sources[value] = reached
    return regions


def _create_fault(plan: ExecutionPlan, value: ir.Value, converted: Array, region: set[str]) -> Fault:
    assert value.dtype is not None
    is_changed = converted != plan.get_constant(value, source=False)
    index = np.argmax(is_changed.astype(int) + (is_changed & np.isinf(converted)))
    measurements = UnclampedConstant(
        name=get_name(value),
        format=HALF_FORMATS[value.dtype],
        value=plan.get_constant(value, source=True).flat[index],
        converted_value=converted.flat[index],
    )
    consumers = [step for step in plan.steps.values() if value in step.inputs]
    fault = Fault(
        cause="overflow" if measurements.converted_value else "underflow",
        measurements=measurements,
        nodes=tuple(step.name for step in consumers),
        region=frozenset(region),
        pattern=(consumers[0].op,),
        corrupts_rows=True,
        constants=(measurements.name,),
    )
    return attach_repairs(fault)

"""Repairs for nodes that are sensitive to all rounding before them, so that no local fp32 region suffices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from whydiff.analysis.error_jumps import MIN_JUMP_FACTOR
from whydiff.analysis.fault import Fault
from whydiff.diagnosis.state import Diagnosis
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.cutting import find_ancestors
from whydiff.graph.ops import PRODUCT_OPS, SHAPE_OPS, get_name, is_arithmetic
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import FP16
from whydiff.records import Cause, Measurements
from whydiff.tensors.spec import Feeds
from whydiff.transforms.fp32_regions import request_fp32
from whydiff.transforms.repair import Repair, disable_tf32, enforce_types

# Of the bytes of all activations. Chosen so that most of the computation remains in 16 bits.
MAX_UPSTREAM_FRACTION = 0.5
# Arithmetic nodes. A router or a scoring head has fewer. A longer path is the backbone, which stays in 16 bits.
MAX_DECISION_PATH_LENGTH = 8
INTEGER_ROUNDING_OPS = ("Ceil", "Floor", "Round", "Cast")
# By operator, the indices of the inputs whose values determine the shape of its output.
SIZE_INPUTS = {"Range": (0, 1, 2), "Reshape": (1,), "Expand": (1,), "Tile": (1,), "ConstantOfShape": (0,)}


def create_upstream_faults(diagnosis: Diagnosis) -> Iterator[Fault]:
    """Latent faults whose repair computes all ancestors of a sensitive node in fp32."""
    plan = diagnosis.case.plan
    unstable = [name for fault in list_instabilities(diagnosis) for name in fault.nodes]
    if not any(step.half_type for step in plan.steps.values()):
        return
    if unstable and not diagnosis.case.samples.is_generated:
        diagnosis.case.start_stage("Locating the unstable nodes")
        amplifiers = find_amplifiers(plan, diagnosis.case.samples[diagnosis.reported_score.sample])
        reason = f"the amplification of rounding errors at {unstable[0]}"
        yield from _create_fault(diagnosis, [*unstable, *amplifiers], "ill-conditioned", reason)
    elif not any(fault.blocks_repair for fault in diagnosis.confirmed_faults) and (
        decisions := find_size_decisions(plan)
    ):
        reason = f"the rounding to an integer at {decisions[0]}, which determines a tensor's length"
        yield from _create_fault(diagnosis, decisions, "discontinuity", reason)
    for name in _find_flipped_decisions(diagnosis):
        path = _find_value_ancestors(plan, plan.steps[name].outputs)
        if sum(is_arithmetic(step.node) for step in path) <= MAX_DECISION_PATH_LENGTH:
            reason = f"the near-ties of {name} on other inputs"
            yield from _create_fault(diagnosis, [name], "discontinuity", reason, max_fraction=1)


def _find_flipped_decisions(diagnosis: Diagnosis) -> list[str]:
    steps = diagnosis.case.plan.steps
    names = (name for fault in diagnosis.confirmed_faults if fault.overrides for name in fault.nodes)
    return [name for name in dict.fromkeys(names) if name in steps and steps[name].is_discontinuous]


def list_instabilities(diagnosis: Diagnosis) -> list[Fault]:
    return [fault for fault in diagnosis.confirmed_faults if fault.cause == "ill-conditioned"]


def find_amplifiers(plan: ExecutionPlan, feeds: Feeds) -> list[str]:
    """The nodes at which a change in fp32's last bits flips a decision, or jumps above fp16's rounding error."""
    reference, perturbed = Interpreter(plan, feeds, is_reference=True), Interpreter(plan, feeds, Mode(dither=1))
    errors: dict[ir.Value | None, float] = {}
    names = []
    for step in run_lockstep(reference, perturbed):
        error = max(measure_error(perturbed[value], reference[value]) for value in step.outputs)
        inherited = max((errors.get(value, 0.0) for value in step.inputs), default=0.0)
        if error > (0.0 if step.is_discontinuous else max(FP16.min_noise_floor, MIN_JUMP_FACTOR * inherited)):
            names.append(step.name)
        errors.update(dict.fromkeys(step.outputs, error))
    return names


def find_size_decisions(plan: ExecutionPlan) -> list[str]:
    """The nodes that round a network's prediction, such as a duration, to an integer that becomes a size."""
    steps = plan.steps.values()
    sizes = (v for step in steps for index, v in enumerate(step.inputs) if v and index in SIZE_INPUTS.get(step.op, ()))
    ancestors, predicted = _find_value_ancestors(plan, sizes), set[ir.Value | None]()
    for step in steps:
        if step.op in PRODUCT_OPS or (step.op not in SHAPE_OPS and not predicted.isdisjoint(step.inputs)):
            predicted.update(step.outputs)
    decisions = (step for step in ancestors if step.is_discontinuous and step.op in INTEGER_ROUNDING_OPS)
    return [step.name for step in decisions if step.outputs[0] in predicted]


def _find_value_ancestors(plan: ExecutionPlan, values: Iterable[ir.Value]) -> list[Step]:
    """The steps whose values reach `values` other than through a shape, in execution order."""
    shapes = {step.outputs[0] for step in plan.steps.values() if step.op in SHAPE_OPS}
    nodes = find_ancestors((value for value in values if value not in shapes), stop=shapes)
    return [step for step in plan.steps.values() if step.node in nodes]


def _create_fault(
    diagnosis: Diagnosis, names: Iterable[str], cause: Cause, reason: str, max_fraction: float = MAX_UPSTREAM_FRACTION
) -> Iterator[Fault]:
    """Omits each node in `names` whose ancestors would take the region over `max_fraction` of the activations."""
    plan, sizes = diagnosis.case.plan, diagnosis.prediction.statistics.sizes
    max_bytes, region = max_fraction * sum(sizes.values()), set[Step]()
    for name in names:
        extended = region.union(_find_value_ancestors(plan, plan.steps[name].outputs))
        if sum(sizes.get(get_name(value), 0) for step in extended for value in step.outputs) <= max_bytes:
            region = extended
    if any(step.half_type for step in region):
        # TF32 has as few mantissa bits as fp16.
        has_products = any(step.op in PRODUCT_OPS for step in region)
        repair = Repair(
            kind="island",
            nodes=frozenset(step.name for step in region),
            transform=request_fp32,
            target_settings=(enforce_types, disable_tf32) if has_products else (enforce_types,),
            reason=reason,
        )
        yield Fault(cause=cause, measurements=Measurements(), repairs=(repair,), status="latent")

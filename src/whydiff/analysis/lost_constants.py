"""Constants that a 16-bit file has lost. Widening cannot restore them, so the reference is wrong with them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from whydiff.analysis.fault import Fault, get_overrides, get_region
from whydiff.analysis.sample_analysis import SampleAnalysis
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.formatting import format_number
from whydiff.graph import constants
from whydiff.graph.ops import CAST_OPS, HALF_TYPES, get_name, get_operands, is_arithmetic
from whydiff.metrics.deviation import get_max_error, get_max_error_ratio
from whydiff.metrics.formats import FP16, FP16_MIN_SUBNORMAL, HALF_FORMATS
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.records import Measurements
from whydiff.search import minimize_subset
from whydiff.tensors.spec import Array, Feeds
from whydiff.transforms.repair import Repair
from whydiff.transforms.safe_constants import is_mask, replace_constants

EPSILON_OPS = frozenset({"Add", "Max", "Clip"})
# Code that is written for fp16 bounds values by its largest one on purpose.
BOUNDING_OPS = frozenset({"Clip", "Min", "Max"})
# Nodes between an epsilon and the division or logarithm that it protects.
MAX_EPSILON_DISTANCE = 4
# Elements. Larger constants are weights, whose rounding is expected.
MAX_PERTURBED_SIZE = 1 << 20
MAX_CONSTANT_TRIALS = 12
# The value that is assumed for an infinite constant: the usual mask.
ASSUMED_MASK_MAGNITUDE = 1e9
# An assumed value is safe if the outputs stay the same with it this many times smaller.
ASSUMPTION_RANGE = 1e3

Loss = Literal["zero", "infinite", "saturated", "imprecise"]


class LostConstant(Measurements):
    name: str
    loss: Loss
    # How far an equally plausible value moves the reference.
    error: float = 0.0

    def format_detail(self) -> str:
        moves = f"moves the reference by {format_number(self.error)}"
        losses = {
            "zero": "is 0 in this file: an epsilon below fp16's smallest value of 6e-08 has been rounded away",
            "infinite": "is infinite in this file: it was beyond the range of its 16-bit type",
            "saturated": f"is fp16's maximum in this file, so it was probably larger: 4 times as much {moves}",
            "imprecise": f"has too few digits in this file: half a unit in its last place {moves}",
        }
        return (
            f"The constant {self.name} {losses[self.loss]}. The reference needs its true value: give the fp32 model "
            "with --reference."
        )


def restore_constants(plan: ExecutionPlan, feeds: Feeds, analysis: SampleAnalysis) -> list[Fault]:
    """Where infinities or zeroed epsilons make the reference not finite, gives them plausible source values."""
    origins = analysis.statistics.nonfinite_origins
    epsilons = {value for step in origins for value in _find_zero_epsilons(step)}
    assumed = {value: plan.get_constant(value, True) + np.float32(FP16_MIN_SUBNORMAL) for value in epsilons}
    for value in _list_constants(plan) if any(origins.values()) else ():
        if np.isinf(array := plan.get_constant(value, True)).any():
            assumed[value] = np.asarray(np.clip(array, -ASSUMED_MASK_MAGNITUDE, ASSUMED_MASK_MAGNITUDE))
    if not assumed:
        return []
    is_within_noise = NoiseFloor(min_noise_floor=FP16.min_noise_floor).is_within_noise

    def run_with(values: list[ir.Value], factor: float = 1.0) -> Feeds:
        scaled = {v: np.where(assumed[v] == plan.get_constant(v, True), 1, factor) * assumed[v] for v in values}
        return Interpreter(
            plan, feeds, overrides={get_name(v): np.asarray(a, np.float32) for v, a in scaled.items()}
        ).run()

    restored = run_with(candidates := sorted(assumed, key=get_name))
    if is_within_noise(analysis.fp32_outputs, restored):
        return []
    needed = minimize_subset(
        candidates, lambda values: is_within_noise(run_with(values), restored), MAX_CONSTANT_TRIALS
    )
    is_safe = is_within_noise(run_with(needed, 1 / ASSUMPTION_RANGE), restored)
    for value in needed:
        constants.set_source_tensor(value, ir.Tensor(np.asarray(assumed[value], np.float32)))
    plan.clear_constants()
    return [
        _create_fault(value, "zero" if value in epsilons else "infinite", is_repairable=is_safe) for value in needed
    ]


def find_saturated_constants(plan: ExecutionPlan, feeds: Feeds, analysis: SampleAnalysis) -> list[Fault]:
    """Constants at the very end of fp16's range, where a converter has put them, and whose true magnitude matters."""
    alternatives = {}
    for value, tensor in _list_constants(plan).items():
        if (
            tensor.dtype == ir.DataType.FLOAT16
            and (is_at_limit := np.abs(constants.read_tensor(tensor)) >= FP16.max).any()
        ):
            if not is_mask(value) and not all(node.op_type in BOUNDING_OPS for node in _list_consumers(value)):
                array = plan.get_constant(value, True)
                alternatives[value] = np.asarray(
                    np.where(is_at_limit, np.sign(array) * np.float32(4 * FP16.max), array)
                )
    return _find_sensitive(plan, feeds, analysis, alternatives, "saturated")


def find_imprecise_constants(plan: ExecutionPlan, feeds: Feeds, analysis: SampleAnalysis) -> list[Fault]:
    """Constants whose last stored digit moves the reference.

    Where a 16-bit node reads a constant, the rounding of its result is as large as that of the constant. So only the
    constants of faulty nodes and of fp32 nodes can matter without the emulator having seen it.
    """
    faulty = get_region(fault for fault in analysis.faults if not fault.corrupts_rows)
    alternatives = {}
    for step in plan.steps.values():
        if step.name in faulty or (step.half_type is None and is_arithmetic(step.node)):
            for value in (constants.skip_casts(value) for value in step.inputs if value is not None):
                if (tensor := _get_half_tensor(value)) is not None and (
                    perturbed := _perturb_last_digit(tensor)
                ) is not None:
                    alternatives[value] = perturbed
    return _find_sensitive(plan, feeds, analysis, alternatives, "imprecise")


def _find_sensitive(
    plan: ExecutionPlan, feeds: Feeds, analysis: SampleAnalysis, alternatives: dict[ir.Value, Array], loss: Loss
) -> list[Fault]:
    """The fewest constants whose equally plausible `alternatives` move the reference."""
    if not alternatives:
        return []
    least_precise = max(
        HALF_FORMATS[tensor.dtype].min_noise_floor for tensor in map(_get_half_tensor, alternatives) if tensor
    )
    noise_floor = replace(analysis.noise_floor, min_noise_floor=NOISE_MARGIN * least_precise, precisions={})

    def measure_effect(values: list[ir.Value]) -> float:
        overrides = get_overrides(analysis.faults + analysis.rejected_faults) | {
            get_name(v): alternatives[v] for v in values
        }
        deviations = noise_floor.measure(Interpreter(plan, feeds, overrides=overrides).run(), analysis.fp32_outputs)
        return get_max_error(deviations) if get_max_error_ratio(deviations) > 1 else 0.0

    if not (error := measure_effect(list(alternatives))):
        return []
    sensitive = minimize_subset(list(alternatives), lambda values: bool(measure_effect(values)), MAX_CONSTANT_TRIALS)
    return [_create_fault(value, loss, error) for value in sensitive]


def _create_fault(value: ir.Value, loss: Loss, error: float = 0.0, is_repairable: bool = False) -> Fault:
    names = (get_name(value),)
    return Fault(
        cause="underflow" if loss == "zero" else "precision-loss" if loss == "imprecise" else "overflow",
        measurements=LostConstant(name=names[0], loss=loss, error=error),
        nodes=tuple(map(get_name, _list_consumers(value))),
        constants=names,
        repairs=(Repair(kind="constant", constants=names, transform=replace_constants),) * is_repairable,
        blocks_repair=not is_repairable,
    )


def _get_half_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The constant as the user's file has it, if that is in 16 bits and no source is known."""
    tensor = constants.get_source_tensor(value) or value.const_value if value and value.const_value else None
    return tensor if tensor is not None and tensor.dtype in HALF_TYPES and tensor.size <= MAX_PERTURBED_SIZE else None


def _list_constants(plan: ExecutionPlan) -> dict[ir.Value, ir.TensorProtocol]:
    values = (value for step in plan.steps.values() for value in step.inputs)
    return {value: tensor for value in values if value and (tensor := _get_half_tensor(value)) is not None}


def _list_consumers(value: ir.Value) -> list[ir.Node]:
    nested = (_list_consumers(node.outputs[0]) if node.op_type in CAST_OPS else [node] for node in value.consumers())
    return [node for nodes in nested for node in nodes]


def _find_zero_epsilons(step: Step) -> Iterator[ir.Value]:
    """Zeros that are added to, or bound, a value shortly before this step."""
    nodes = [step.node]
    for _ in range(MAX_EPSILON_DISTANCE + 1):
        for value in (constants.skip_casts(v) for n in nodes if n.op_type in EPSILON_OPS for v in get_operands(n)):
            if (tensor := _get_half_tensor(value)) and tensor.dtype == ir.DataType.FLOAT16:
                if constants.get_scalar(value) == 0:
                    yield value
        nodes = list(dict.fromkeys(producer for node in nodes for producer in node.predecessors()))


def _perturb_last_digit(tensor: ir.TensorProtocol) -> Array | None:
    """Each value moved by half a step, equal values alike. None for round numbers, which were most likely meant."""
    array = np.array(constants.read_tensor(tensor))
    bits = array.view(np.uint16)
    if not (bits & 7).any():
        return None
    with np.errstate(all="ignore"):
        up = ((bits & 0x7FFF).astype(np.uint32) * 40503 >> 7) & 1
        neighbour = np.asarray(np.where(up, bits + np.uint16(1), bits - np.uint16(1))).view(array.dtype)
        wide = array.astype(np.float32)
        halfway = (wide + neighbour.astype(np.float32)) / 2
    return np.asarray(np.where(np.isfinite(halfway) & (wide != 0), halfway, wide), np.float32)

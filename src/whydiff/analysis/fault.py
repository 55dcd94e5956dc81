"""A cause of error, with its measurements and its repairs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal

import numpy as np

from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.metrics.summaries import ValueRange
from whydiff.records import Cause, Evidence, Measurements, MistakeKind, Record, RepairKind
from whydiff.tensors.spec import Array, Feeds
from whydiff.transforms.body_regions import widen_body_nodes
from whydiff.transforms.fp32_regions import request_fp32
from whydiff.transforms.repair import Repair, disable_tf32, enforce_types
from whydiff.transforms.requantization import correct_scales
from whydiff.transforms.rescaling import rescale_tensors
from whydiff.transforms.safe_constants import replace_constants

# Repeats of a pattern whose local error is this many times smaller than the largest are tried separately.
MIN_STRENGTH_RATIO = 8
# Elements. A larger tensor is sampled for its histogram.
MAX_HISTOGRAM_SIZE = 1 << 18
# Relative L2 error above which a tensor no longer resembles its reference, and larger errors say nothing more.
TOTAL_LOSS_ERROR = 0.5


class Fault(Record):
    cause: Cause
    measurements: Measurements
    # The nodes where the error originates.
    nodes: tuple[str, ...] = ()
    # The nodes that must be exact for the error to vanish.
    region: frozenset[str] = frozenset()
    # Where `region` is a loop: the nodes in its body that suffice for a repair, if there are such.
    body_region: frozenset[str] = frozenset()
    # Cheapest first. The last one is the intervention that confirms the fault.
    repairs: tuple[Repair, ...] = ()
    evidence: Evidence = "predicted"
    experiment: Measurements | None = None
    # "latent": another build may show it. "rejected": the target does not. "tolerated": it meets the user's tolerance.
    status: Literal["confirmed", "latent", "rejected", "tolerated"] = "confirmed"
    # What repeats of this fault have in common. Faults with the same cause and pattern are one finding.
    pattern: tuple[str, ...] = ()
    repeat_count: int = 1
    # The relative L2 error that it causes nearby.
    local_error: float = 0.0
    # Corrupted rows are a fault however little this sample's output moves.
    corrupts_rows: bool = False
    # No repaired model can pass while this fault is present.
    blocks_repair: bool = False
    # Decisions that must also take the reference's values, by tensor name.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # Constants that the file's type cannot hold.
    constants: tuple[str, ...] = ()
    values: ValueRange | None = None
    # Only for the cause "harness".
    mistake: MistakeKind | None = None


def attach_repairs(fault: Fault) -> Fault:
    """Gives a fault of arithmetic the repairs that fit its cause and its region."""
    options: list[tuple[RepairKind, Any]] = [
        ("accumulator" if fault.cause == "accumulation" else "island", request_fp32)
    ]
    if fault.cause == "tf32":
        options = [("setting", None)]
    elif fault.body_region:
        options = [("island", functools.partial(widen_body_nodes, fault.body_region))]
    elif fault.cause == "quantization":
        options = [("scale", correct_scales), ("dequantize", request_fp32)]
    elif fault.cause in ("overflow", "underflow"):
        options[:0] = [("rescale", rescale_tensors)] * (fault.cause == "overflow")
        options[:0] = [("constant", replace_constants)] * bool(fault.constants)
    template = Repair(
        kind="island",
        nodes=fault.region,
        target_settings=(enforce_types, disable_tf32) if fault.cause == "tf32" else (enforce_types,),
        constants=fault.constants,
        reason=fault.cause,
        pattern=fault.pattern,
    )
    return replace(fault, repairs=tuple(replace(template, kind=kind, transform=function) for kind, function in options))


def merge_overlapping(faults: Iterable[Fault]) -> list[Fault]:
    """Faults whose regions overlap are one fault seen from several nodes. The most severe one describes it."""
    groups: dict[str, list[Fault]] = {}
    for fault in faults:
        group = [fault]
        for other in {id(groups[name]): groups[name] for name in fault.region if name in groups}.values():
            group = other + group
        groups.update((name, group) for member in group for name in member.region)
    return [
        fault for group in {id(group): group for group in groups.values()}.values() for fault in _split_group(group)
    ]


def _split_group(group: list[Fault]) -> list[Fault]:
    """Values that pass both ends of the range have two causes, and no rescale repairs them."""
    if not {"overflow", "underflow"} <= {fault.cause for fault in group}:
        return [_merge_group(group)]
    overflow, underflow = (
        _merge_group([f for f in group if (f.cause == "overflow") == kind]) for kind in (True, False)
    )
    widened = frozenset() if overflow.body_region else overflow.region
    remaining = tuple(replace(repair, nodes=repair.nodes - widened) for repair in underflow.repairs)
    return [replace(overflow, repairs=overflow.repairs[-1:]), replace(underflow, repairs=remaining)]


def _merge_group(group: list[Fault]) -> Fault:
    def get_severity(fault: Fault) -> tuple[bool, bool, float]:
        return (
            fault.corrupts_rows,
            fault.cause in ("underflow", "discontinuity"),
            min(fault.local_error, TOTAL_LOSS_ERROR),
        )

    most_severe = max(group, key=get_severity)
    merged = replace(
        most_severe,
        nodes=tuple(
            dict.fromkeys(name for f in group if f.corrupts_rows == most_severe.corrupts_rows for name in f.nodes)
        ),
        region=frozenset(get_region(group)),
        body_region=frozenset(name for f in group for name in f.body_region if all(f.body_region for f in group)),
        local_error=max(fault.local_error for fault in group),
        overrides=get_overrides(group),
        constants=tuple(dict.fromkeys(name for fault in group for name in fault.constants)),
    )
    return attach_repairs(merged)


def group_by_pattern(faults: Iterable[Fault]) -> list[list[Fault]]:
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault((fault.cause, fault.pattern or fault), []).append(fault)
    return list(groups.values())


def group_for_trials(faults: Iterable[Fault]) -> list[list[Fault]]:
    groups = []
    for group in group_by_pattern(faults):
        threshold = min(1.0, max(fault.local_error for fault in group)) / MIN_STRENGTH_RATIO
        groups += [[f for f in group if f.local_error >= threshold], [f for f in group if f.local_error < threshold]]
    return [group for group in groups if group]


def get_region(faults: Iterable[Fault]) -> set[str]:
    return {name for fault in faults for name in fault.region}


def get_overrides(faults: Iterable[Fault]) -> dict[str, Any]:
    return {name: value for fault in faults for name, value in fault.overrides.items()}


def create_repaired_interpreter(plan: ExecutionPlan, feeds: Feeds, mode: Mode, faults: Sequence[Fault]) -> Interpreter:
    return Interpreter(plan, feeds, mode, get_region(faults), get_overrides(faults))


def measure_value_range(name: str, array: Array, format: str, low: float, high: float) -> ValueRange | None:
    values = np.abs(array.reshape(-1))
    if values.size > MAX_HISTOGRAM_SIZE:
        # The largest value explains an overflow, so sampling must keep it.
        values = np.append(values[:: 2 * values.size // MAX_HISTOGRAM_SIZE | 1], np.nanmax(values))
    exponents = np.frexp(values[np.isfinite(values) & (values > 0)])[1] - 1
    if not exponents.size:
        return None
    first = int(exponents.min())
    counts = tuple(int(count) for count in np.bincount(exponents - first))
    return ValueRange(name, format, low, high, first, counts, int(np.count_nonzero(values == 0)))

"""A repair as a value, and the state that transformations share while they build one model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace

from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.editing import Editor, is_added
from whydiff.records import Measurements, Record, RepairKind
from whydiff.targets.protocol import Target
from whydiff.tensors.spec import Array, Feeds

TargetSetting = Callable[[Target], Target | None]


class Repair(Record):
    kind: RepairKind
    nodes: frozenset[str] = frozenset()
    # Applies every chosen repair that names it, in one call.
    transform: Callable[[RepairContext, Sequence[Repair]], None] | None = None
    # Each returns the target with a setting that the repair needs, or None if nothing changes.
    target_settings: tuple[TargetSetting, ...] = ()
    # The constants to replace, the tensors to expose, and the cause that a change names as its reason.
    constants: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    reason: str = ""
    # The operator of the faulty nodes and that of their consumer, by which repeats are recognized.
    pattern: tuple[str, ...] = ()
    # Only the target can show whether it avoids a runtime's bug.
    is_workaround: bool = False


class Edit(Record):
    """One change that a transformation made."""

    kind: RepairKind
    nodes: tuple[str, ...]
    measurements: Measurements


class CalibrationData(Record):
    """The samples that a repair is made from, and what the reference measured on them."""

    samples: Sequence[Feeds]
    sample_count: int
    is_generated: bool
    max_abs: Mapping[str, float]
    sizes: Mapping[str, int]
    # Per-channel ranges by quantizer, which cost a pass over the samples.
    ranges: dict[str, tuple[Array, Array]] = field(default_factory=dict)


class RepairContext(Record):
    editor: Editor
    # Of the model before any edit.
    plan: ExecutionPlan
    data: CalibrationData
    # Whether what only comes close to overflow is repaired too.
    adds_headroom: bool
    # Multiplies the headroom of rescaled tensors.
    headroom_factor: float = 1.0
    edits: list[Edit] = field(default_factory=list)
    # Requests for fp32, which `widen_regions` fulfils after the transformations that add to them.
    regions: list[Repair] = field(default_factory=list)

    def add_edit(self, kind: RepairKind, nodes: Collection[str], measurements: Measurements) -> None:
        if nodes:
            self.edits.append(Edit(kind=kind, nodes=tuple(nodes), measurements=measurements))

    def get_fp32_nodes(self) -> set[str]:
        return get_nodes(self.regions)

    def sort_nodes(self, names: Iterable[str]) -> tuple[str, ...]:
        """The user's own nodes among `names`, in execution order."""
        steps = sorted((self.plan.steps[name] for name in names if name in self.plan.steps), key=lambda s: s.position)
        return tuple(step.name for step in steps if not is_added(step.node))


def get_nodes(repairs: Iterable[Repair]) -> set[str]:
    return {name for repair in repairs for name in repair.nodes}


def merge_repairs(repairs: Iterable[Repair]) -> list[Repair]:
    """One repair for all repeats of each fault."""
    merged: dict[object, Repair] = {}
    for repair in repairs:
        first = merged.get(key := (repair.kind, repair.transform, repair.reason, repair.pattern), repair)
        merged[key] = replace(repair, nodes=first.nodes | repair.nodes)
    return list(merged.values())


def enforce_types(target: Target) -> Target | None:
    """A runtime that chooses its own types would undo a repair."""
    if not target.arithmetic.may_narrow_to:
        return None
    return target.adjust("as-typed") or target.adjust("full-precision")


def disable_tf32(target: Target) -> Target | None:
    return target.adjust("no-tf32")


def disable_int8(target: Target) -> Target | None:
    return target.adjust("no-int8")


def apply_settings(target: Target, repairs: Iterable[Repair]) -> Target:
    """Strong typing comes first, since it also rules out int8."""
    settings = dict.fromkeys(setting for repair in repairs for setting in repair.target_settings)
    for setting in sorted(settings, key=lambda setting: setting is not enforce_types):
        target = setting(target) or target
    return target

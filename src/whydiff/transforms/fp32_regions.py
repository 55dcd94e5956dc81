"""Computing some nodes in fp32, or removing them where they are quantizers."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from whydiff.emulator.quantizers import find_dequantizers
from whydiff.graph.casting import upcast_nodes
from whydiff.graph.editing import Editor
from whydiff.graph.ops import QUANTIZER_OPS, get_name, is_arithmetic
from whydiff.graph.quantizers import remove_quantizers
from whydiff.metrics.formats import FP16, OVERFLOW_HEADROOM
from whydiff.records import Measurements, RepairKind
from whydiff.transforms.repair import Repair, RepairContext, get_nodes, merge_repairs
from whydiff.transforms.safe_constants import find_clamped_divisions
from whydiff.transforms.sensitive_paths import find_inexact_index_arithmetic


class WidenedNodes(Measurements):
    reason: str

    def format_detail(self) -> str:
        return f"computed in fp32, because of {self.reason}"


class RemovedQuantizers(Measurements):
    repeat_noun = "quantizers"

    def format_detail(self) -> str:
        return "removed, since no scale both covers and resolves the values"


def make_exact(editor: Editor, names: Collection[str]) -> None:
    quantizers = {name for name in names if editor.nodes[name].op_type in QUANTIZER_OPS}
    if len(quantizers) < len(names):
        upcast_nodes(editor, set(names) - quantizers)
    dequantizers = {get_name(node) for name in quantizers for node in find_dequantizers(editor.nodes[name])}
    remove_quantizers(editor, sorted(quantizers | dequantizers))


def request_fp32(context: RepairContext, repairs: Sequence[Repair]) -> None:
    context.regions.extend(merge_repairs(repairs))


def widen_regions(context: RepairContext, repairs: Sequence[Repair]) -> None:
    regions = [*context.regions]
    if context.adds_headroom:
        rescaled = {name for edit in context.edits if edit.kind == "rescale" for name in edit.nodes}
        for reason, names in (
            ("values that come close to overflow", _find_near_repeats(context, rescaled)),
            ("a divisor above fp16's range", find_clamped_divisions(context.editor.model)),
            ("large indices or lengths", find_inexact_index_arithmetic(context.plan, context.data.max_abs)),
        ):
            regions.append(Repair(kind="island", nodes=frozenset(names - context.get_fp32_nodes()), reason=reason))
    make_exact(context.editor, get_nodes(regions))
    # A region without a pattern adds to those of the faults.
    fault_nodes = get_nodes(region for region in regions if region.pattern)
    reported: set[str] = set()
    for region in regions:
        names = set(region.nodes) - reported - (set() if region.pattern else fault_nodes)
        steps = [context.plan.steps[name] for name in context.sort_nodes(names)]
        reported |= names
        context.add_edit("dequantize", [step.name for step in steps if step.op in QUANTIZER_OPS], RemovedQuantizers())
        narrow = [step for step in steps if step.half_type and step.op not in QUANTIZER_OPS]
        listed = [step for step in narrow if is_arithmetic(step.node)] or narrow
        kind: RepairKind = "accumulator" if region.kind == "accumulator" else "island"
        context.add_edit(kind, [step.name for step in listed], WidenedNodes(reason=region.reason))


def _find_near_repeats(context: RepairContext, safe_nodes: Collection[str]) -> set[str]:
    """Nodes like an overflowing one whose values come close to overflow, and the consumers of such values."""
    patterns = {region.pattern for region in context.regions if region.reason == "overflow"}
    names: set[str] = set()
    large_values: set[ir.Value | None] = set()

    def is_near_overflow(value: ir.Value) -> bool:
        max_abs = context.data.max_abs.get(get_name(value), 0.0)
        return value.dtype == ir.DataType.FLOAT16 and FP16.max / OVERFLOW_HEADROOM < max_abs <= FP16.max

    for name, step in context.plan.steps.items() if patterns else ():
        large = [value for value in step.outputs if is_near_overflow(value) and name not in safe_nodes]
        is_repeat = large and any((step.op, consumer.op_type) in patterns for consumer in step.node.successors())
        if is_repeat or not large_values.isdisjoint(step.inputs):
            names.add(name)
            large_values.update(large)
    return names

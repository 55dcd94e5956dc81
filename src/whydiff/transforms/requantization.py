"""New scales for quantizers, from the values that they have to hold."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from whydiff.emulator.interpreter import compute_tensors
from whydiff.emulator.plan import ExecutionPlan
from whydiff.emulator.quantizers import QuantizationParameters, find_dequantizers, get_parameters, has_zero_point
from whydiff.graph import constants
from whydiff.graph.cutting import find_ancestors
from whydiff.graph.editing import Editor
from whydiff.graph.ops import QUANTIZER_OPS, get_name
from whydiff.graph.quantizers import bypass_quantizer, find_folded_activation, get_consumer_limits, halve_weight_codes
from whydiff.metrics.formats import MIN_EXTREME_MAGNITUDE
from whydiff.metrics.statistics import flatten_sequence
from whydiff.records import Measurements
from whydiff.tensors import Array, Feeds
from whydiff.transforms.repair import Repair, RepairContext, get_nodes, merge_repairs

# Other inputs may give activations this many times as large. More would cost resolution.
RANGE_HEADROOM = 1.2
# Samples that show the range of an activation by their number alone. Calibration sets are usually larger still.
MIN_CALIBRATION_SAMPLES = 16
# The fraction of their ranges to which samples fill most other quantizers, if they resemble the calibration data.
MIN_RANGE_FILL = 0.25
# What the samples may do to the calibrated range of an activation.
Calibration = Literal["keep", "widen", "fit"]


class NewScales(Measurements):
    repeat_noun = "quantizers"
    is_symmetric: bool

    def format_detail(self) -> str:
        return "made symmetric" if self.is_symmetric else "the scale now spans the measured values"


class NarrowedWeights(Measurements):
    repeat_noun = "layers"

    def format_detail(self) -> str:
        return "7-bit weights"


def correct_scales(context: RepairContext, repairs: Sequence[Repair]) -> None:
    for repair in merge_repairs(repairs):
        _requantize_nodes(context, repair.nodes, is_symmetric=False)


def remove_zero_points(context: RepairContext, repairs: Sequence[Repair]) -> None:
    if repairs:
        names = [name for name, step in context.plan.steps.items() if has_zero_point(step.node)]
        _requantize_nodes(context, names, is_symmetric=True)


def reduce_weight_range(context: RepairContext, repairs: Sequence[Repair]) -> None:
    halve_weight_codes(context.editor, layers := context.sort_nodes(get_nodes(repairs)))
    context.add_edit("scale", layers, NarrowedWeights())


def _requantize_nodes(context: RepairContext, nodes: Iterable[str], is_symmetric: bool) -> None:
    plan, data = context.plan, context.data
    names = [name for name in context.sort_nodes(nodes) if is_adjustable(plan, name)]
    if unmeasured := [name for name in names if name not in data.ranges]:
        data.ranges.update(_measure_ranges(plan, itertools.islice(data.samples, data.sample_count), unmeasured))
    calibration: Calibration = (
        "keep" if data.is_generated else "fit" if _are_representative(context, names) else "widen"
    )
    _set_ranges(
        context.editor, {name: data.ranges[name] for name in names if name in data.ranges}, is_symmetric, calibration
    )
    context.add_edit("scale", names, NewScales(is_symmetric=is_symmetric))


def _are_representative(context: RepairContext, faulty: Collection[str]) -> bool:
    """Whether the samples are strong evidence that a calibrated range is too wide."""
    fills, data = [], context.data
    nodes = [context.plan.steps[name].node for name in faulty]
    connected = find_ancestors(value for node in nodes for value in node.outputs) | _find_descendants(nodes)
    for name, step in context.plan.steps.items():
        if name not in faulty and step.node in connected and step.dequantizers and is_adjustable(context.plan, name):
            if step.inputs[0] is not None and step.inputs[0].const_value is None:
                limit = np.max(np.abs(_get_quantization(step.node).bounds))
                fills.append(data.max_abs.get(get_name(step.outputs[0]), 0.0) / limit if limit else 0.0)
    distinct_samples = {
        tuple(hash(np.asarray(flatten_sequence(value)).tobytes()) for value in feeds.values())
        for feeds in itertools.islice(data.samples, data.sample_count)
    }
    return len(distinct_samples) >= MIN_CALIBRATION_SAMPLES or float(np.median(fills or [0])) >= MIN_RANGE_FILL


def _find_descendants(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    pending = list(nodes)
    descendants = set(pending)
    while pending:
        added = set(pending.pop().successors()) - descendants
        descendants |= added
        pending += added
    return descendants


def _get_quantization(node: ir.Node) -> QuantizationParameters:
    scale, zero = _read_parameters(node)
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    zero_point = np.zeros(scale.shape, np.float32) if zero is None else zero.astype(np.float32)
    return QuantizationParameters((codes and codes.dtype) or ir.DataType.INT8, scale.astype(np.float32), zero_point)


def is_adjustable(plan: ExecutionPlan, name: str) -> bool:
    """Whether the node starts a quantization whose parameters are all constants."""
    step = plan.steps[name]
    fixed = all(value is None or value.const_value is not None for value in step.inputs[step.op == "QuantizeLinear" :])
    return step.op in QUANTIZER_OPS and fixed and (step.op == "DequantizeLinear" or bool(step.dequantizers))


def _measure_ranges(
    plan: ExecutionPlan, samples: Iterable[Feeds], names: Sequence[str]
) -> dict[str, tuple[Array, Array]]:
    nodes = {get_name(plan.steps[name].outputs[0]): plan.steps[name].node for name in names}
    found: dict[str, tuple[Array, Array]] = {}
    for feeds in samples:
        for tensor, array in compute_tensors(plan, feeds, nodes).items():
            low, high = (_reduce_per_scale(nodes[tensor], array, reduction) for reduction in (np.minimum, np.maximum))
            before = found.get(name := get_name(nodes[tensor]), (low, high))
            found[name] = np.minimum(low, before[0]), np.maximum(high, before[1])
    return found


def _reduce_per_scale(node: ir.Node, array: Array, reduction: np.ufunc) -> Array:
    scale, axis = _read_parameters(node)[0], node.attributes.get_int("axis", 1)
    array = np.clip(
        np.where(np.abs(array) < MIN_EXTREME_MAGNITUDE, array, 0), *get_consumer_limits(find_dequantizers(node))
    )
    if scale.size > 1 and (block := node.attributes.get_int("block_size", 0)):
        return reduction.reduceat(array, np.arange(0, array.shape[axis], block), axis)
    rows = np.moveaxis(array, axis, 0) if scale.size > 1 else array
    return reduction.reduce(rows.reshape(scale.size, -1), axis=1, initial=0).reshape(scale.shape)


def _read_parameters(node: ir.Node) -> list[Any]:
    tensors = [value.const_value if value else None for value in (*node.inputs, None)[1:3]]
    return [None if tensor is None else constants.read_tensor(tensor) for tensor in tensors]


def _set_ranges(
    editor: Editor, ranges: Mapping[str, tuple[Array, Array]], is_symmetric: bool, calibration: Calibration
) -> None:
    """`is_symmetric` also moves the zero point to 0, and 8-bit codes to int8."""
    products: dict[ir.Node, None] = {}
    for name, (low, high) in ranges.items():
        node = editor.nodes[name]
        source, dequantizers = node.inputs[0], find_dequantizers(node) or [node]
        assert source is not None and dequantizers[0].inputs[0] is not None
        codes, scale, old = dequantizers[0].inputs[0], _read_parameters(node)[0], _get_quantization(node)
        dtype = old.dtype
        if dtype == ir.DataType.INT32:
            continue
        if is_symmetric and node.op_type == "QuantizeLinear":
            node.replace_input_with(0, bypass_quantizer(editor, node))
        if is_symmetric:
            dtype = {ir.DataType.UINT8: ir.DataType.INT8, ir.DataType.UINT4: ir.DataType.INT4}.get(dtype, dtype)
        offset = old.zero * (not is_symmetric)
        steps = QuantizationParameters(dtype, np.ones_like(old.scale), offset).bounds
        margin = 1.0 if source.const_value is not None or find_folded_activation(*old.bounds)[1] else RANGE_HEADROOM
        low, high = low * margin, high * margin
        if source.const_value is None and calibration != "fit":
            observed = (low, high) if calibration == "widen" else old.bounds
            low, high = np.minimum(observed[0], old.bounds[0]), np.maximum(observed[1], old.bounds[1])
        with np.errstate(all="ignore"):
            needed = np.fmax(*(np.where(end, value / end, 0) for value, end in zip((low, high), steps, strict=True)))
        new = [np.where(needed > 0, needed, old.scale).astype(scale.dtype), offset.astype(dtype.numpy())]
        for value, before, after in zip(node.inputs[1:], (scale, old.zero), new, strict=False):
            constants.record_change(editor.model, get_name(value or node), before, after)
        if node.op_type == "DequantizeLinear":
            _reencode_weights(editor, node, new, dtype)
        else:
            codes.type = ir.TensorType(dtype)
            node.attributes.pop("output_dtype", None)
            for each in (node, *dequantizers):
                _set_parameters(editor, each, new)
        products.update((consumer, None) for dequantizer in dequantizers for consumer in dequantizer.successors())
    for product in products:
        _match_bias(editor, product)


def _set_parameters(editor: Editor, node: ir.Node, parameters: Sequence[Array]) -> None:
    node.resize_inputs(3)
    for index, (array, role) in enumerate(zip(parameters, ("scale", "zero_point"), strict=True), 1):
        node.replace_input_with(index, editor.add_constant(f"{node.name}_{role}", ir.tensor(np.asarray(array))))


def _reencode_weights(editor: Editor, node: ir.Node, parameters: Sequence[Array], dtype: ir.DataType) -> None:
    assert node.inputs[0] is not None and node.inputs[0].const_value is not None
    codes, source_tensor = (
        constants.read_tensor(node.inputs[0].const_value),
        constants.get_source_tensor(node.outputs[0]),
    )
    weights = (
        get_parameters(node, [codes, *_read_parameters(node)]).decode(codes)
        if source_tensor is None
        else constants.read_tensor(source_tensor)
    )
    broadcast = get_parameters(node, [weights, *parameters])
    encoded = QuantizationParameters(dtype, broadcast.scale, broadcast.zero).encode(weights).astype(dtype.numpy())
    node.replace_input_with(0, editor.add_constant(f"{node.name}_codes", ir.Tensor(encoded, dtype)))
    _set_parameters(editor, node, parameters)


def _match_bias(editor: Editor, product: ir.Node) -> None:
    """Integer kernels add the bias to the integer sum, so its scale must be the product of the other two."""
    producers = [value and value.producer() for value in product.inputs]
    nodes = [
        node
        for node in producers
        if node and node.op_type == "DequantizeLinear" and _read_parameters(node)[0] is not None
    ]
    if product.op_type in ("Conv", "ConvTranspose", "Gemm") and len(nodes) == 3:
        first, second, bias_scale = (_read_parameters(node)[0] for node in nodes)
        codes = nodes[2].inputs[0]
        if (
            codes
            and codes.dtype == ir.DataType.INT32
            and codes.const_value
            and first.size * second.size == bias_scale.size
        ):
            scale = (first * second).reshape(bias_scale.shape)
            constants.record_change(editor.model, get_name(nodes[2].inputs[1] or nodes[2]), bias_scale, scale)
            _reencode_weights(editor, nodes[2], [scale, np.zeros(bias_scale.shape, np.int32)], ir.DataType.INT32)

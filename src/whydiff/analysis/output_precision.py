"""What the graph says about each output: the formats upstream of it, and whether it holds levels or a mask."""

from dataclasses import replace

import onnx_ir as ir

from whydiff.emulator.emulation import APPROXIMATED_OPS, Mode, get_format
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph import constants
from whydiff.graph.constants import MAX_MASK_SIZE
from whydiff.graph.ops import (
    CAST_OPS,
    DATA_MOVEMENT_OPS,
    FLOAT_TYPES,
    LAYOUT_OPS,
    SHAPE_OPS,
    get_name,
    get_operands,
    is_float,
    iterate_nodes,
)
from whydiff.metrics.formats import FP16, FP32, HALF_FORMATS, MIN_SATURATING_MASK_MAGNITUDE
from whydiff.metrics.noise_floor import FP32_RESOLUTION, OutputPrecision
from whydiff.metrics.statistics import compute_max_abs, flatten_sequence, is_float_array
from whydiff.tensors.spec import Feeds

# Every result is one of the operands or a count, whatever the arithmetic.
EXACT_OPS = DATA_MOVEMENT_OPS | {
    *("Constant", "ConstantOfShape", "Cast", "CastLike", "Neg", "Abs", "Relu", "Min", "Max", "Clip", "Sign", "OneHot"),
    *("MaxPool", "GlobalMaxPool", "ReduceMin", "ReduceMax", "ScatterND", "ScatterElements", "Floor", "Ceil", "Round"),
    *("ArgMax", "ArgMin", "TopK", "NonZero", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
# A mask keeps its magnitude through these.
MASK_PRESERVING_OPS = (
    DATA_MOVEMENT_OPS | CAST_OPS | {"Add", "Sub", "Mul", "Min", "Max", "ScatterND", "ScatterElements", "LogSoftmax"}
)
LEVEL_OPS = frozenset({"Cast", "Round", "Floor", "Ceil"})
# The fraction of a quantizer's noise that is allowed for without a sample, since runtimes may round codes otherwise.
MIN_QUANTIZER_NOISE_FRACTION = 0.25


def infer_output_precisions(plan: ExecutionPlan, mode: Mode, feeds: Feeds) -> dict[str, OutputPrecision]:
    precisions: dict[ir.Value | None, OutputPrecision] = {}

    def visit(step: Step) -> None:
        if step.op in SHAPE_OPS:
            return
        inner_steps = [inner for branch in step.branches or () for inner in branch]
        for inner in inner_steps:
            visit(inner)
        sources = [precisions[value] for value in (*step.inputs, *step.outputs) if value in precisions]
        precisions.update(dict.fromkeys(step.outputs, _combine_precisions(step, mode, sources)))

    for step in plan.main_steps:
        visit(step)
    outputs = {}
    for value in plan.model.graph.outputs:
        precision = precisions.get(value, OutputPrecision())
        is_narrow = value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth <= 16
        has_levels = is_narrow and precision.has_levels and precision.min_noise > 0
        outputs[get_name(value)] = replace(precision, has_levels=has_levels, has_mask=_has_mask(value, feeds))
    return outputs


def _combine_precisions(step: Step, mode: Mode, sources: list[OutputPrecision]) -> OutputPrecision:
    formats = [get_format(step, mode)]
    for node in list(iterate_nodes([step.node]))[1:] if step.op in ("Loop", "Scan", "SequenceMap") else ():
        formats += [HALF_FORMATS[value.dtype] for value in node.outputs if value.dtype in HALF_FORMATS]
    format = max(formats, key=lambda format: format.noise)
    values = (*step.inputs, *step.outputs)
    rounds = step.op not in EXACT_OPS or step.node.attributes.get_string("reduction", "none") != "none"
    min_noise = FP32.min_noise_floor * (rounds and any(v and v.dtype and v.dtype.is_floating_point() for v in values))
    if step.produces_codes and step.op.endswith("QuantizeLinear") and _reaches_only_outputs(step.outputs[0]):
        # The codes are compared as they are, so only the division by the scale rounds.
        min_noise = 2 * FP32.noise if step.half_type is None else HALF_FORMATS[step.half_type].noise
    elif format is not FP32:
        min_noise = max(format.noise * (MIN_QUANTIZER_NOISE_FRACTION if step.quantizes else 1), FP32.min_noise_floor)
    elif step.op == "Cast" and step.inputs[0] is not None and step.inputs[0].dtype != step.outputs[0].dtype:
        min_noise = FP32.noise * is_float(step.outputs[0])
    has_levels = any(source.has_levels for source in sources)
    if step.is_discontinuous or step.produces_codes:
        has_levels = step.op in LEVEL_OPS or step.produces_codes
    absolute_noise = max(
        [0.0, *(source.absolute_noise for source in sources if step.op in DATA_MOVEMENT_OPS | CAST_OPS)]
    )
    if step.op in APPROXIMATED_OPS:
        absolute_noise = max(format.noise / 2, FP32_RESOLUTION / 2)
    return OutputPrecision(
        min_noise=max([min_noise, *(source.min_noise for source in sources)]),
        min_normal=max([FP16.tiny * (FP16 in formats), *(source.min_normal for source in sources)]),
        is_quantized=step.quantizes or any(source.is_quantized for source in sources),
        has_levels=has_levels,
        absolute_noise=absolute_noise,
    )


def _reaches_only_outputs(value: ir.Value) -> bool:
    return all(node.op_type in LAYOUT_OPS and _reaches_only_outputs(node.outputs[0]) for node in value.consumers())


def _has_mask(output: ir.Value, feeds: Feeds) -> bool:
    pending, visited = [output], {output}
    while pending:
        value = pending.pop()
        node, tensor = value.producer(), constants.get_source_tensor(value) or value.const_value
        if node is not None and node.op_type == "ConstantOfShape":
            tensor = node.attributes.get_tensor("value")
        if tensor is not None:
            if tensor.dtype in FLOAT_TYPES and tensor.size <= MAX_MASK_SIZE:
                if compute_max_abs(upcast_to_fp32(constants.read_tensor(tensor))) > MIN_SATURATING_MASK_MAGNITUDE:
                    return True
        elif node is None:
            array = upcast_to_fp32(flatten_sequence(feeds.get(get_name(value))))
            if is_float_array(array) and compute_max_abs(array) > MIN_SATURATING_MASK_MAGNITUDE:
                return True
        elif node.op_type in MASK_PRESERVING_OPS:
            pending += [operand for operand in get_operands(node) if is_float(operand) and operand not in visited]
            visited.update(get_operands(node))
    return False

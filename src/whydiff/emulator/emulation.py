"""One step of a model under one kind of arithmetic."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from whydiff.emulator import accumulators, kernels, quantizers
from whydiff.emulator.arithmetic import Arithmetic
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph import constants
from whydiff.graph.ops import LAYOUT_OPS, PRODUCT_OPS, QUANTIZER_OPS, get_subgraphs, is_arithmetic, is_float
from whydiff.metrics.formats import FP32, HALF_FORMATS, TF32, Format, round_to_tf32
from whydiff.tensors.spec import Array

TF32_OPS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"})
# Two implementations of one fp32 operator differ by about this much.
FP32_DITHER = 8 * FP32.noise
# Times the error of one rounding. A smaller gain is within the scatter of its own estimate.
MIN_ACCUMULATION_GAIN = 1.2
# Roundings. This changes which way most values round, and adds under 20% to their error.
ROUNDING_DITHER = 0.6
# Kernels compute these from a value near 1, so their absolute error does not shrink with the result.
APPROXIMATED_OPS = frozenset({"Sigmoid", "Tanh", "Erf", "Gelu", "Mish", "Sin", "Cos", "Log", "Elu"})
# Their rounding error follows the size of the terms, and not that of the sum.
SUMMING_OPS = TF32_OPS | {"ReduceSum", "ReduceMean", "CumSum", "GlobalAveragePool", "AveragePool"}
# Not correctly rounded, so implementations differ by several times as much as for other operators.
INEXACT_OPS = PRODUCT_OPS | APPROXIMATED_OPS | {"Exp", "Pow", "Softmax", "LogSoftmax"}
# The key in `node.meta` of a node that ONNX Runtime is known to compute wrongly.
USE_EVALUATOR = "whydiff.use_evaluator"


class Mode(NamedTuple):
    """The default is exact: fp32 throughout, with no quantization."""

    # Round to the declared types, and quantize.
    narrow: bool = False
    tf32: bool = False
    # The longest chain of a sum in fp16. With None, the sum is in fp32.
    chain: int | None = None
    uncalibrated_int8: bool = False
    ignores_zero_point: bool = False
    # Other than 0, the seed of a perturbation that resamples every rounding.
    dither: int = 0
    # NVIDIA does not document how operands become TF32. Most kernels round them, and some convolutions truncate.
    truncating: bool = False
    use_evaluator: bool = False
    # The seed of the random operators' noise. Targets get that of seed 0.
    random_seed: int = 0


EXACT = Mode()


def create_mode(arithmetic: Arithmetic, dither: int = 0) -> Mode:
    chain = accumulators.LIKELY_CHAIN if arithmetic.narrow_accumulators else None
    return Mode(True, arithmetic.tf32, chain, arithmetic.uncalibrated_int8, dither=dither)


def uses_tf32(step: Step, mode: Mode) -> bool:
    """Products of dequantized integers run as integer kernels, or are exact in TF32 anyway."""
    if not mode.tf32 or step.op not in TF32_OPS or step.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    return not all(node.op_type == "DequantizeLinear" for node in step.node.predecessors() or [step.node])


def has_narrow_accumulator(step: Step, mode: Mode) -> bool:
    return mode.chain is not None and step.op in accumulators.ACCUMULATING_OPS and step.half_type == ir.DataType.FLOAT16


def has_weights(step: Step) -> bool:
    weight = step.inputs[1] if step.op in accumulators.ACCUMULATING_OPS else None
    return weight is not None and constants.skip_casts(weight).const_value is not None


def get_format(step: Step, mode: Mode) -> Format:
    return step.format or (TF32 if uses_tf32(step, mode) else FP32)


def compute_step(plan: ExecutionPlan, step: Step, operands: Sequence[Any], mode: Mode) -> list[Any]:
    """The step's outputs. Asked again for the same arrays during one step, it costs nothing."""
    key = (step, mode, *map(id, operands))
    if key not in plan.step_cache:
        # The operands are kept so that their ids stay theirs.
        plan.step_cache[key] = (
            _round_results(plan, step, operands, _compute_unrounded(plan, step, operands, mode), mode),
            operands,
        )
    return plan.step_cache[key][0]


def _compute_unrounded(plan: ExecutionPlan, step: Step, operands: Sequence[Any], mode: Mode) -> list[Any]:
    if step.op == "Identity":
        return list(operands)
    if step.op in QUANTIZER_OPS:
        return [_compute_quantizer(plan, step, operands, mode)]
    if step.op == "Cast" and operands[0].dtype == np.float32 and (step.half_type or step.outputs[0].dtype == 1):
        return [operands[0]]
    if step.op == "BitCast":
        source = operands[0].astype(step.inputs[0].dtype.numpy())  # type: ignore[union-attr]
        return [kernels.upcast_to_fp32(source.view(ir.DataType(step.node.attributes["to"].as_int()).numpy()))]
    if mode.uncalibrated_int8 and has_weights(step):
        operands = [quantizers.quantize_uncalibrated(operands[0]), *operands[1:]]
    elif uses_tf32(step, mode):
        cut = mode.truncating and step.op.startswith("Conv")
        operands = [
            round_to_tf32(a, cut) if index < 2 or step.op == "Einsum" else a for index, a in enumerate(operands)
        ]
    if step.op == "Sigmoid" and operands[0].dtype == np.float32:
        return [np.asarray(1 / (1 + np.exp(-operands[0])))]
    inner = mode.narrow and bool(get_subgraphs(step.node))
    use_evaluator = mode.use_evaluator or bool(step.node.meta.get(USE_EVALUATOR))
    key = (step, inner, use_evaluator, mode.random_seed, *map(id, operands))
    if key not in plan.step_cache:
        if use_evaluator:
            results = run_evaluator(plan, step, operands)
        else:
            description = step.description if mode.narrow else step.source_description
            results = kernels.run_node(
                description, operands, step.inputs, plan.opsets, inner, plan.plugins, random_seed=mode.random_seed
            )
        plan.step_cache[key] = results, operands
    return plan.step_cache[key][0]


def run_evaluator(
    plan: ExecutionPlan, step: Step, operands: Sequence[Any], description: bytes | None = None
) -> list[Any]:
    """Runs the step on ONNX's reference evaluator, in float64 where that accepts it, and returns fp32."""

    def run(operands: Sequence[Any]) -> list[Any]:
        return kernels.run_node(description or step.description, operands, step.inputs, plan.opsets, use_evaluator=True)

    try:
        results = run([a.astype(np.float64) if getattr(a, "dtype", None) == np.float32 else a for a in operands])
    except MemoryError:
        raise
    except Exception:  # Operands that the operator's schema fixes to fp32 no longer match the others.
        results = run(operands)
    return [
        result.astype(np.float32) if is_float(value) and isinstance(result, np.ndarray) else result
        for result, value in zip(results, step.outputs, strict=True)
    ]


def _compute_quantizer(plan: ExecutionPlan, step: Step, operands: Sequence[Any], mode: Mode) -> Array:
    def get_effective_parameters(node: ir.Node, operands: Sequence[Any]) -> quantizers.QuantizationParameters:
        parameters = quantizers.get_parameters(node, operands)
        if not mode.ignores_zero_point:
            return parameters
        return quantizers.QuantizationParameters(
            ir.DataType.INT8 if parameters.dtype.bitwidth == 8 else parameters.dtype,
            parameters.scale,
            parameters.zero * 0,
        )

    parameters = get_effective_parameters(step.node, operands)
    if step.op == "DequantizeLinear":
        if not mode.narrow and (source_tensor := constants.get_source_tensor(step.outputs[0])) is not None:
            return constants.read_tensor(source_tensor)
        return parameters.decode(operands[0])
    if not step.dequantizers:
        return parameters.encode(operands[0]).astype(parameters.dtype.numpy())
    if not mode.narrow:
        return parameters.remove_rounding(operands[0])
    dequantizer = step.dequantizers[0]
    stored = [value and plan.get_constant(value, False) for value in dequantizer.inputs[1:]]
    return get_effective_parameters(dequantizer, [operands[0], *stored]).decode(parameters.encode(operands[0]))


def _round_results(
    plan: ExecutionPlan, step: Step, operands: Sequence[Any], results: list[Any], mode: Mode
) -> list[Any]:
    stored = []
    for result, dtype in zip(results, step.storage, strict=True):
        if (
            mode.dither
            and is_arithmetic(step.node)
            and getattr(result, "dtype", None) == np.float32
            and not step.is_discontinuous
        ):
            result = _add_dither(plan, step, operands, result, mode)
        if dtype and mode.narrow and isinstance(result, np.ndarray) and not _is_already_rounded(step):
            rounded = kernels.round_to_dtype(result, dtype)
            if (
                has_narrow_accumulator(step, mode)
                and (gain := accumulators.estimate_error_gain(step.node, operands, mode.chain)) > MIN_ACCUMULATION_GAIN
            ):
                # The rounding error of the result, magnified, stands in for that of the partial sums.
                noise = rounded - result
                noise *= gain
                noise += result
                rounded = kernels.round_to_dtype(np.asarray(noise), dtype)
            result = rounded
        stored.append(result)
    return stored


def _is_already_rounded(step: Step) -> bool:
    """Whether the outputs are copies of operands, which were rounded when they were read."""
    return step.op in LAYOUT_OPS and step.node.op_type in LAYOUT_OPS


def _add_dither(plan: ExecutionPlan, step: Step, operands: Sequence[Any], result: Array, mode: Mode) -> Array:
    generator = np.random.default_rng([mode.dither, zlib.crc32(step.name.encode(errors="replace"))])
    format = HALF_FORMATS[step.half_type] if step.half_type and mode.narrow else TF32 if uses_tf32(step, mode) else None
    relative_noise = ROUNDING_DITHER * format.noise if format else FP32_DITHER * (4 if step.op in INEXACT_OPS else 1)
    magnitude = np.abs(result)
    if step.op in SUMMING_OPS and format is None:
        squares = [a * a if getattr(a, "dtype", None) == np.float32 else a for a in operands]
        magnitude = np.maximum(magnitude, np.sqrt(np.abs(_compute_unrounded(plan, step, squares, EXACT)[0])))
    unit_noise = (generator.random(result.shape, np.float32) - np.float32(0.5)) * np.float32(12**0.5)
    perturbed = result + magnitude * unit_noise * np.float32(relative_noise)
    # Whole numbers are counts, masks and saturated values, on which all implementations agree.
    is_kept = (result == np.rint(result)) | ~np.isfinite(perturbed)
    return np.asarray(np.where(is_kept, result, np.copysign(perturbed, result)), np.float32)

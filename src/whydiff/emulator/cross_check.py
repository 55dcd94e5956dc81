"""Checking each distinct operator of the reference, which ONNX Runtime computes, against ONNX's own evaluator."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime

from whydiff.emulator import kernels
from whydiff.emulator.cropping import MAX_UNCROPPED_SIZE, crop_operands
from whydiff.emulator.emulation import SUMMING_OPS, USE_EVALUATOR, run_evaluator
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.function_bodies import inline_function_body
from whydiff.graph.ops import QUANTIZER_OPS, iterate_nodes
from whydiff.graph.random_ops import is_random
from whydiff.graph.typing import create_session_options
from whydiff.metrics.deviation import measure_deviation
from whydiff.metrics.formats import FP32
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.metrics.statistics import compute_max_abs, flatten_sequence, is_float_array
from whydiff.tensors.spec import Feeds

# Relative error at which two fp32 implementations disagree. ONNX's own tests allow ten times as much per element.
MAX_IMPLEMENTATION_ERROR = 1e-4
MAX_ELEMENT_ERROR = 1e-3
# Nodes of one signature that are checked, where their operands are small. A fault may depend on the values.
MAX_CHECKS_PER_SIGNATURE = 3
# Elements in all operands and results. The evaluator takes up to about a second for these.
MAX_VECTORIZED_SIZE = 1 << 24
MAX_INTERPRETED_SIZE = 1 << 15
# The evaluator runs these in Python loops.
INTERPRETED_OPS = frozenset(
    {"ConvTranspose", "MaxPool", "AveragePool", "LpPool", "Col2Im", "DeformConv", "GridSample", "RoiAlign", "LRN"}
    | {"GatherND", "ScatterND", "ScatterElements", "NonMaxSuppression", "Loop", "Scan", "SequenceMap", "Erf", "Gelu"}
)
# These only relabel a buffer, or are computed by the emulator itself.
UNCHECKED_OPS = QUANTIZER_OPS | {
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Size",
    "Sigmoid",
    "BitCast",
    "Optional",
    "OptionalGetElement",
    "OptionalHasElement",
}


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    """One node's operands, and the two results."""

    step: Step
    description: bytes
    operands: list[Any]
    runtime_results: list[Any]
    evaluator_results: list[Any]
    # 0 where they differ only in values that are negligible within this tensor.
    error: float


class CrossChecker:
    def __init__(self, plan: ExecutionPlan) -> None:
        self._plan = plan
        self._check_counts: Counter[object] = Counter()
        # By the description of the node.
        self.disagreements: dict[bytes, Disagreement] = {}
        # The operators for which the evaluator gave no result.
        self.unchecked_ops: set[str] = set()

    def observe(self, step: Step, reference: Interpreter) -> None:
        """Checks a step that `reference` has just run, unless its signature has been checked."""
        if step.op in UNCHECKED_OPS or step.node.meta.get(USE_EVALUATOR) or step.description in self.disagreements:
            return
        operands = [reference.get_operand(value) for value in step.inputs]
        results = [reference[value] for value in step.outputs]
        # Integer kernels that compute in a float type are only wrong on large values, which cropping may miss.
        inexact_types = _list_inexact_types(results)
        signature = (step.description, inexact_types, *map(_describe_operand, operands))
        is_small = _count_elements(operands) <= MAX_UNCROPPED_SIZE
        self._check_counts[signature] += 1
        if self._check_counts[signature] <= (MAX_CHECKS_PER_SIGNATURE if is_small else 1):
            if not any(map(is_random, iterate_nodes([step.node]))):
                is_whole = is_small or (
                    inexact_types and is_within_budget(step, _count_elements([*operands, *results]))
                )
                self.check(step, operands, results, crop=not is_whole)

    def check(self, step: Step, operands: list[Any], results: list[Any], crop: bool) -> None:
        description, plan = step.description, self._plan
        if crop:
            # ONNX Runtime raises its own error types where cropping has broken a constraint between shapes.
            with suppress(Exception):
                cropped = crop_operands(step, operands)
                results = kernels.run_node(*cropped, step.inputs, plan.opsets, plugins=plan.plugins)
                description, operands = cropped
        try:
            if not is_within_budget(step, _count_elements([*operands, *results])):
                raise NotImplementedError
            with warnings.catch_warnings(action="ignore"):
                in_fp32 = kernels.run_node(description, operands, step.inputs, plan.opsets, use_evaluator=True)
                has_lost_values = not crop and _has_lost_values(results, in_fp32)
                if not has_lost_values and not measure_disagreement(results, in_fp32):
                    return
                in_fp64 = run_evaluator(plan, step, operands, description)
                if step.op in SUMMING_OPS and is_float_array(results[0]) and np.shape(in_fp64[0]) == results[0].shape:
                    # A sum that cancels has the rounding error of its terms.
                    magnitudes = [np.abs(a) if is_float_array(a) else a for a in operands]
                    bounds = FP32.min_noise_floor * np.abs(run_evaluator(plan, step, magnitudes, description)[0])
                    if (np.abs(results[0] - in_fp64[0]) <= bounds).all():
                        return
        except Exception:  # The evaluator raises nearly anything for an operator that it does not support.
            self.unchecked_ops.add(f"{step.node.domain}::{step.op}".removeprefix("::"))
            return
        # An ill-conditioned operation puts both fp32 implementations far from float64.
        error = measure_disagreement(results, in_fp64)
        is_significant = error > NOISE_MARGIN**2 * measure_disagreement(in_fp32, in_fp64)
        if is_significant or (has_lost_values and not error and _has_lost_values(results, in_fp64)):
            self.disagreements[step.description] = Disagreement(
                step=step,
                description=description,
                operands=operands,
                runtime_results=results,
                evaluator_results=in_fp64,
                error=error,
            )


def is_within_budget(step: Step, element_count: int) -> bool:
    return element_count <= (MAX_INTERPRETED_SIZE if step.op in INTERPRETED_OPS else MAX_VECTORIZED_SIZE)


def measure_disagreement(first: Sequence[Any], second: Sequence[Any]) -> float:
    """The largest error between two lists of results, or 0 where fp32 rounding explains it."""
    errors = [0.0]
    for actual, expected in zip(upcast_to_fp32(list(first)), upcast_to_fp32(list(second)), strict=True):
        deviation, values = measure_deviation(actual, expected), flatten_sequence(expected)
        is_rounding = (
            deviation.error <= MAX_IMPLEMENTATION_ERROR
            and is_float_array(values)
            and deviation.max_abs <= MAX_ELEMENT_ERROR * compute_max_abs(values)
        )
        errors.append(0.0 if is_rounding else deviation.error)
    return max(errors)


def _has_lost_values(results: Sequence[Any], exact_results: Sequence[Any]) -> bool:
    """Whether a result is 0 where the true value is a normal number, however small beside the others."""
    return any(
        is_float_array(result) and bool(((result == 0) & (np.abs(exact) > FP32.tiny)).any())
        for result, exact in zip(results, exact_results, strict=True)
        if np.shape(flatten_sequence(result)) == np.shape(flatten_sequence(exact))
    )


def run_function_body(plan: ExecutionPlan, model: onnx.ModelProto, feeds: Feeds) -> list[Any] | None:
    """The results of the operator's definition in terms of other operators, where ONNX gives one."""
    node = model.graph.node[0]
    try:
        inlined = inline_function_body(model)
        if any(inner.op_type == node.op_type for inner in inlined.graph.node):
            return None
        session = onnxruntime.InferenceSession(
            inlined.SerializeToString(), create_session_options(plan.plugins), providers=["CPUExecutionProvider"]
        )
        return list(session.run(None, feeds))
    except Exception:  # ONNX and ONNX Runtime raise their own error types, with no common base.
        return None


def _list_inexact_types(results: Sequence[Any]) -> tuple[type, ...]:
    """The float types whose mantissa cannot hold the integer results."""
    integers = (a for a in results if isinstance(a, np.ndarray) and a.dtype.kind in "iu")
    max_abs = max(map(compute_max_abs, integers), default=0)
    return tuple(dtype for dtype in (np.float32, np.float64) if max_abs > 2 ** (np.finfo(dtype).nmant + 1))


def _describe_operand(operand: Any) -> object:
    """Small integer operands are axes, sizes and modes, so their signs belong to the signature."""
    if not isinstance(operand, np.ndarray):
        return None
    is_parameter = operand.dtype.kind in "ib" and operand.size <= 8
    return operand.dtype, operand.ndim, np.sign(operand.astype(int)).tobytes() if is_parameter else None


def _count_elements(values: Iterable[Any]) -> int:
    return sum(_count_elements(value) if isinstance(value, list) else np.size(value) for value in values)

"""Where only the weights are quantized, CPU runtimes quantize a product's other operand at run time."""

from dataclasses import replace
from typing import Any

import numpy as np

from whydiff.analysis.fault import create_repaired_interpreter
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.emulator.plan import Step
from whydiff.metrics.formats import INT8
from whydiff.tensors.spec import Array

# Elements of a row that share a scale, as in ONNX Runtime's MatMulNBits and OpenVINO's dynamic quantization.
BLOCK_SIZE = 32
NOTE = (
    "The error is that of int8 activations, which CPU runtimes use by default where weights alone are quantized. To "
    "turn that off: session.qdq_matmulnbits_accuracy_level=1 in ONNX Runtime, EXECUTION_MODE_HINT=ACCURACY in OpenVINO."
)


def check_dynamic_quantization(diagnosis: Diagnosis) -> Detection | None:
    """Adds that noise to the baseline, if the target's error is then within it."""
    case, faults = diagnosis.case, diagnosis.prediction.faults
    products = {step for step in case.plan.steps.values() if _has_only_weights_quantized(step)}
    if not products or not case.target.is_real_runtime or case.target.arithmetic.narrow_accumulators:
        return reject("no CPU runtime multiplies floats by quantized weights")
    if diagnosis.score(diagnosis.initial).is_within_noise:
        return reject("the outputs are within noise")

    def quantize_activations(step: Step, operands: list[Any]) -> list[Any]:
        is_affected = step in products and isinstance(operands[0], np.ndarray) and operands[0].size
        return [_quantize_blocks(operands[0]), *operands[1:]] if is_affected else operands

    case.start_stage("Emulating int8 activations")
    interpreters = (create_repaired_interpreter(case.plan, feeds, case.mode, faults) for feeds in case.samples)
    baseline = diagnosis.baseline.add_noise_samples(
        replace(i, edit_operands=quantize_activations).run() for i in interpreters
    )
    if not baseline.score(diagnosis.initial.outputs).is_within_noise:
        return reject("the error exceeds that of int8 activations")
    return Detection(baseline=replace(baseline, formats=baseline.formats | {INT8}), notes=[NOTE])


def _has_only_weights_quantized(step: Step) -> bool:
    producers = [value.producer() for value in step.inputs[:2] if value] if step.op in ("MatMul", "Gemm") else []
    return [node is not None and node.op_type == "DequantizeLinear" for node in producers] == [False, True]


def _quantize_blocks(array: Array) -> Array:
    length = array.shape[-1]
    max_abs = np.maximum.reduceat(np.abs(array), np.arange(0, length, BLOCK_SIZE), -1)
    scale = np.repeat(np.where(max_abs > 0, max_abs / INT8.max, 1), BLOCK_SIZE, -1)[..., :length]
    return np.asarray(np.rint(array / scale) * scale, array.dtype)

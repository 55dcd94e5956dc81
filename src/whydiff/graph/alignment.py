"""Maps the constants of a 16-bit or quantized model to the tensors of its fp32 source."""

from collections import deque

import numpy as np
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.ops import HALF_TYPES, QUANTIZER_OPS, get_subgraphs, is_float, iterate_values

_TRANSPARENT = {"Cast", "Identity", *QUANTIZER_OPS}
# Quantization tools fold these into the next quantizer's range.
_FOLDED = {"Relu", "Clip"}
# Elements compared per constant, and up to which a correlation means nothing. Chosen for speed and for sample size.
_MAX_COMPARED_SIZE, _MAX_UNTESTED_SIZE = 4096, 16
# Pearson correlation of codes with their weights. Chosen above that of unrelated tensors.
_MIN_CORRELATION = 0.3
# Relative and absolute rounding error: bf16's epsilon, and a bound on the values that converters clamp away from 0.
_ROUNDING_RTOL, _ROUNDING_ATOL = 2**-7, 1e-6
# The magnitudes to which fp16 converters clamp, and the minimum magnitude that counts as clamped, 10% lower.
_CLAMP_LIMITS, _MIN_CLAMPED_MAGNITUDE = (1e4, 65504), 9e3
# Octaves: the largest rescaling by a repair, and the rounding error of fp16 on it.
_MAX_SHIFT, _SHIFT_TOLERANCE = 12, 1e-3


def align_constants(model: ir.Model, source: ir.Model) -> None:
    """Sets the source tensor of every constant that has a counterpart. Does not check that the graphs are equivalent.

    Both graphs are traversed backwards from their outputs. Where they differ, equal names resume the traversal.
    """
    by_name = {value.name: value for value in iterate_values(source.graph)}
    by_output = {value.name: value for value in by_name.values() if value.is_graph_output()}
    outputs = [(a, by_output.get(a.name, b)) for a, b in zip(model.graph.outputs, source.graph.outputs, strict=False)]
    named = [(value, by_name[value.name]) for value in iterate_values(model.graph) if value.name in by_name]
    seen: set[ir.Value] = set()
    for starts in (outputs, reversed(named)):
        for start in starts:
            pending = deque([start])
            while pending:
                pending.extend(_align_pair(*pending.popleft(), seen))


def _skip_conversions(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The value behind casts and quantizers, and the output of the last dequantizer on the way."""
    dequantized = None
    while (node := value.producer()) is not None and node.op_type in _TRANSPARENT and node.inputs[0] is not None:
        if node.op_type == "DequantizeLinear":
            dequantized = value
        value = node.inputs[0]
    return value, dequantized


def _align_pair(model_value: ir.Value, source_value: ir.Value, seen: set[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    (model_value, dequantized), (source_value, _) = _skip_conversions(model_value), _skip_conversions(source_value)
    if model_value in seen:
        return []
    if model_value.const_value is not None:
        tensor = source_value.const_value
        if tensor is not None and _link_source_tensor(model_value, dequantized, tensor):
            seen.add(model_value)
        return []
    node, source_node = model_value.producer(), source_value.producer()
    if node is None or source_node is None:
        return []
    if node.op_type != source_node.op_type:
        operand = source_node.inputs[0] if source_node.op_type in _FOLDED else None
        return [] if operand is None else [(model_value, operand)]
    seen.add(model_value)
    pairs = [(a, b) for a, b in zip(node.inputs, source_node.inputs, strict=False) if a is not None and b is not None]
    if get_subgraphs(node):
        for name in node.attributes.keys() & source_node.attributes.keys():
            if node.attributes[name].type == ir.AttributeType.GRAPH:
                pairs += zip(*(n.attributes[name].as_graph().outputs for n in (node, source_node)), strict=False)
    return pairs


def _link_source_tensor(model_value: ir.Value, dequantized: ir.Value | None, tensor: ir.TensorProtocol) -> bool:
    assert model_value.const_value is not None
    if tensor.dtype != ir.DataType.FLOAT or tuple(tensor.shape) != tuple(model_value.const_value.shape):
        return False
    stored, source = (_subsample_array(constants.read_tensor(t)) for t in (model_value.const_value, tensor))
    if dequantized is not None and not is_float(model_value):
        # The scales may be wrong, which is for the diagnosis to find. The codes still rise with the weights, or,
        # with per-channel scales, have the same signs.
        pairs = (stored, source), (np.sign(stored), np.sign(source))
        with np.errstate(all="ignore"):
            is_unrelated = (np.corrcoef(*pair)[0, 1] < _MIN_CORRELATION for pair in pairs)
            is_correlated = stored.size <= _MAX_UNTESTED_SIZE or not all(is_unrelated)
        if is_correlated:
            constants.set_source_tensor(dequantized, tensor)
        return is_correlated
    if model_value.dtype not in HALF_TYPES or _is_rescaled(stored, source):
        return False
    # Converters clamp to various limits, so values beyond them only need the same sign.
    with np.errstate(all="ignore"):
        is_rounded = np.isclose(stored, source, rtol=_ROUNDING_RTOL, atol=_ROUNDING_ATOL, equal_nan=True)
    is_clamped = (np.abs(source) > _CLAMP_LIMITS[0]) & (stored * np.sign(source) >= _MIN_CLAMPED_MAGNITUDE)
    if is_close := bool((is_rounded | is_clamped).all()):
        constants.set_source_tensor(model_value, tensor)
    return is_close


def _is_rescaled(stored: np.ndarray, source: np.ndarray) -> bool:
    """Whether the constant equals the source divided by a power of two, as after a repair, and is not clamped."""
    stored_max, source_max = np.abs(stored).max(initial=0.0), np.abs(source).max(initial=0.0)
    with np.errstate(all="ignore"):
        shift = np.log2(source_max / stored_max)
    is_power_of_two = 1 <= np.rint(shift) <= _MAX_SHIFT and abs(shift - np.rint(shift)) < _SHIFT_TOLERANCE
    return bool(is_power_of_two and stored_max not in _CLAMP_LIMITS)


def _subsample_array(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[:: max(1, array.size // _MAX_COMPARED_SIZE) | 1].astype(np.float64)

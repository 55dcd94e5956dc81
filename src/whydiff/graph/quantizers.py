"""Taking quantizers out of a graph, and narrowing their codes."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_name

# The upper bound of Relu6, and the relative error of a range that ends there. Chosen above the rounding of a scale.
_RELU6_MAX, _RELU6_RTOL = 6.0, 1e-3


def find_folded_activation(low: np.ndarray, high: np.ndarray) -> tuple[bool, float | None]:
    """Tools fold Relu and Relu6 into a quantizer's range. Returns whether this range holds one, and its ceiling."""
    return not np.any(low), _RELU6_MAX if np.allclose(high, _RELU6_MAX, rtol=_RELU6_RTOL) else None


def get_consumer_limits(dequantizers: Sequence[ir.Node]) -> tuple[float, float]:
    """The range that matters to the consumers of these nodes: all of it, unless only Relu and Clip do."""
    limits = [_get_activation_limits(consumer) for node in dequantizers for consumer in node.successors()]
    if not limits or any(node.outputs[0].is_graph_output() for node in dequantizers):
        return -np.inf, np.inf
    return min(low for low, _ in limits), max(high for _, high in limits)


def _get_activation_limits(node: ir.Node) -> tuple[float, float]:
    operands = [value.const_value if value else None for value in node.inputs[1:] if node.op_type == "Clip"]
    operands += [None, None]
    low, high = (None if tensor is None else float(constants.read_tensor(tensor).item()) for tensor in operands[:2])
    return 0.0 if node.op_type == "Relu" else -np.inf if low is None else low, np.inf if high is None else high


def remove_quantizers(editor: Editor, names: Iterable[str]) -> None:
    """Removes the named dequantizers and their quantizers. A weight is replaced by its source tensor."""
    for node in [editor.nodes[name] for name in names if editor.nodes[name].op_type == "DequantizeLinear"]:
        codes, result = node.inputs[0], node.outputs[0]
        quantizer = codes.producer() if codes else None
        assert result.dtype is not None
        if quantizer is not None and quantizer.op_type == "QuantizeLinear":
            float_value = bypass_quantizer(editor, quantizer)
            if float_value.dtype != result.dtype:
                float_value = editor.add("Cast", [float_value], before=node, dtype=result.dtype, to=result.dtype.value)
        elif (source_tensor := constants.get_source_tensor(result)) is not None:
            tensor = constants.derive_tensor(source_tensor, result.dtype)
            float_value = editor.add_constant(f"{result.name}_float", tensor)
        else:
            continue
        editor.replace_uses(result, float_value)
        editor.remove_node(node)
        if quantizer is not None and not quantizer.outputs[0].uses():
            editor.remove_node(quantizer)


def can_saturate(node: ir.Node) -> bool:
    """Whether this is a product of 8-bit activations and symmetric int8 weights."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return False
    activations, weights = (value.producer() if value else None for value in node.inputs[:2])
    is_dequantized = activations is not None and activations.op_type == "DequantizeLinear"
    return is_dequantized and bool(_find_constant_chain(weights, ir.DataType.INT8))


def halve_weight_codes(editor: Editor, products: Iterable[str]) -> None:
    """Doubles the scale of these products' weights, and with it that of an integer bias, which must match."""
    chains = (
        _find_constant_chain(value.producer() if value else None, dtype)
        for name in products
        for value, dtype in zip(editor.nodes[name].inputs[1:], (ir.DataType.INT8, ir.DataType.INT32), strict=False)
    )
    for node in dict.fromkeys(node for chain in chains for node in chain):
        codes, scale = (value.const_value if value else None for value in node.inputs[:2])
        assert scale is not None
        doubled = np.asarray(constants.read_tensor(scale) * 2, scale.dtype.numpy())
        constants.record_change(editor.model, get_name(node.inputs[1] or node), constants.read_tensor(scale), doubled)
        node.replace_input_with(1, editor.add_constant(f"{node.name}_scale", ir.tensor(doubled)))
        if codes is not None and node.op_type == "DequantizeLinear":
            halved = np.asarray(np.rint(constants.read_tensor(codes) / 2), codes.dtype.numpy())
            node.replace_input_with(0, editor.add_constant(f"{node.name}_codes", ir.tensor(halved)))


def _find_constant_chain(node: ir.Node | None, dtype: ir.DataType) -> list[ir.Node]:
    """A dequantizer of constant symmetric codes of this type, after the quantizer that makes them if there is one."""
    if node is None or node.op_type != "DequantizeLinear" or (codes := node.inputs[0]) is None or codes.dtype != dtype:
        return []
    producer = codes.producer()
    chain = [producer, node] if producer and producer.op_type == "QuantizeLinear" and len(codes.uses()) == 1 else [node]
    operands = (chain[0].inputs[0], *(value for each in chain for value in each.inputs[1:]))
    return [] if is_shifted(node) or any(value and value.const_value is None for value in operands) else chain


def is_shifted(node: ir.Node) -> bool:
    """Whether the quantizer has a constant zero point other than 0."""
    zero = (*node.inputs, None)[2]
    return bool(zero and zero.const_value is not None and constants.read_tensor(zero.const_value).astype("f4").any())


def bypass_quantizer(editor: Editor, quantizer: ir.Node) -> ir.Value:
    """The quantizer's input, after the activation that is folded into its range."""
    source, scale, zero = (*quantizer.inputs, None)[:3]
    codes = quantizer.outputs[0].dtype
    assert source is not None and scale is not None and codes is not None
    if not codes.is_integer() or scale.const_value is None:
        return source
    step = constants.read_tensor(scale.const_value).astype(float)
    offset = 0 if zero is None or zero.const_value is None else constants.read_tensor(zero.const_value).astype(float)
    rectifies, ceiling = find_folded_activation((codes.min - offset) * step, (codes.max - offset) * step)
    if rectifies:
        source = editor.add("Relu", [source], before=quantizer)
    if rectifies and ceiling:
        source = editor.add("Min", [source, editor.add_number(ceiling, source.dtype)], before=quantizer)
    return source

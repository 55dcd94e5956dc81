"""Reading and replacing a graph's constants, and tracking their fp32 source tensors."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from whydiff.graph.ops import HALF_TYPES, get_name, iterate_values
from whydiff.tensors.spec import Array

_SOURCE_TENSOR_KEY = "whydiff.source_tensor"
_CHANGES_KEY = "whydiff.changed_constants"
# Elements. A larger constant is a weight, whose few values below the type's range are expected rounding error.
MAX_EPSILON_SIZE = 16
# Elements: a 2048 x 2048 mask. A larger constant is not searched for values beyond its type's range.
MAX_MASK_SIZE = 1 << 22
# A name, and the value before and after of the element that changed most.
ValueChange = tuple[str, float, float]


def read_tensor(tensor: ir.TensorProtocol) -> Array:
    """The tensor's values. External data is mapped, and unmapped as soon as the array is dropped."""
    if isinstance(tensor, ir.ExternalTensor):
        tensor = ir.ExternalTensor(tensor.path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name="")
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        return np.char.decode(array.astype(np.bytes_), "utf-8").astype(object)
    return array


def derive_tensor(
    tensor: ir.TensorProtocol, dtype: ir.DataType, convert: Callable[[Array], Array] = lambda array: array
) -> ir.TensorProtocol:
    """A function of a tensor that is computed whenever it is read, so that large weights are never all in memory."""

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(convert(read_tensor(tensor))).astype(dtype.numpy(), copy=False), dtype)

    return ir.LazyTensor(compute, dtype, ir.Shape(tensor.shape.numpy()))


def assign_tensor(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Gives an initializer, or the output of a Constant node, new contents."""
    value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
    if (node := value.producer()) is not None:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor)


def get_source_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The fp32 source's tensor for this constant or dequantized weight, or None if unknown."""
    return value.meta.get(_SOURCE_TENSOR_KEY)


def set_source_tensor(value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
    value.meta[_SOURCE_TENSOR_KEY] = tensor


def record_change(model: ir.Model, name: str, before: ArrayLike, after: ArrayLike) -> None:
    if change := _describe_change(name, before, after):
        model.graph.meta[_CHANGES_KEY] = (*model.graph.meta.get(_CHANGES_KEY, ()), change)


def list_changes(model: ir.Model) -> tuple[ValueChange, ...]:
    """The constants that repairs have changed, and those that lowering has clamped to the range of their type."""
    changes = list(model.graph.meta.get(_CHANGES_KEY, ()))
    for value in iterate_values(model.graph):
        if isinstance(value.const_value, ir.LazyTensor) and (is_clamped := find_clamped_values(value)).any():
            before, after = (read_tensor(t)[is_clamped] for t in (get_source_tensor(value), value.const_value) if t)
            changes.append(_describe_change(get_name(value), before, after))
    return tuple(dict.fromkeys(filter(None, changes)))


def find_clamped_values(value: ir.Value) -> Array:
    """Where the source of a 16-bit constant is finite, and outside the range of that type."""
    source = get_source_tensor(value)
    if source is None or value.dtype not in HALF_TYPES or source.size > MAX_MASK_SIZE:
        return np.zeros((), bool)
    limits, magnitudes = ml_dtypes.finfo(value.dtype.numpy()), np.abs(read_tensor(source).astype(np.float32))
    is_too_small = (magnitudes > 0) & (magnitudes < float(limits.smallest_subnormal))
    # A few tiny values among weights are ordinary rounding.
    is_too_small &= source.size <= MAX_EPSILON_SIZE or (is_too_small | (magnitudes == 0)).all()
    return np.asarray(is_too_small | ((magnitudes > float(limits.max)) & np.isfinite(magnitudes)))


def _describe_change(name: str, before: ArrayLike, after: ArrayLike) -> ValueChange | None:
    old, new = (array.ravel() for array in np.broadcast_arrays(*(np.asarray(a, np.float64) for a in (before, after))))
    with np.errstate(all="ignore"):
        distances = np.where(old == new, 0, np.nan_to_num(np.abs(new - old), nan=0))
    index = int(distances.argmax()) if distances.any() else None
    return None if index is None else (name, float(old[index]), float(new[index]))


def skip_casts(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in ("Cast", "Identity") and node.inputs[0]:
        value = node.inputs[0]
    return value


def get_scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element, seen through casts."""
    tensor = None if value is None else skip_casts(value).const_value
    return float(read_tensor(tensor).reshape(())) if tensor is not None and tensor.size == 1 else None


def get_reduced_axes(node: ir.Node) -> list[int] | None:
    """A reduction's axes, from its attribute or its input. Empty where it names none, and None where they vary."""
    if len(node.inputs) < 2 or node.inputs[1] is None:
        return list(node.attributes.get_ints("axes") or ())
    tensor = skip_casts(node.inputs[1]).const_value
    return None if tensor is None else list(read_tensor(tensor).tolist())

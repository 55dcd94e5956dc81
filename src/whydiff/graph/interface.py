"""A model's inputs and outputs."""

import numpy as np
import onnx_ir as ir

from whydiff.graph.ops import CAST_OPS, LAYOUT_OPS, get_name
from whydiff.tensors.spec import TensorSpec

_LISTED_KEY = "whydiff.listed"
# Layout and cast nodes followed from an input to a Gather. Chosen above what exporters insert.
_MAX_INDEX_DEPTH = 8


def mark_listed_weight(weight: ir.Value) -> None:
    weight.meta[_LISTED_KEY] = True


def get_listed_weights(model: ir.Model) -> list[ir.Value]:
    """The weights that the user's file also lists as inputs."""
    return [value for value in model.graph.initializers.values() if value.meta.get(_LISTED_KEY)]


def get_input_specs(model: ir.Model) -> list[TensorSpec]:
    return [_create_spec(value, _find_index_limit(value)) for value in model.graph.inputs]


def get_output_specs(model: ir.Model) -> list[TensorSpec]:
    return [_create_spec(value, None) for value in model.graph.outputs]


def _create_spec(value: ir.Value, index_limit: int | None) -> TensorSpec:
    shape = None
    if value.shape is not None:
        shape = tuple(_normalize_axis(dim if isinstance(dim, int) else dim.value) for dim in value.shape)
    dtype = np.dtype(np.float32) if value.dtype is None else value.dtype.numpy()
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return TensorSpec(get_name(value), dtype, shape, index_limit, isinstance(kind, ir.SequenceType))


def _normalize_axis(size: int | str | None) -> int | str | None:
    """Exporters also write an unnamed axis as -1 or as a question mark."""
    return None if size == "?" or (isinstance(size, int) and size < 0) else size


def _find_index_limit(value: ir.Value, depth: int = 0) -> int | None:
    limits = []
    for node, index in value.uses():
        table = node.inputs[0]
        if node.op_type == "Gather" and index == 1 and table is not None and table.const_value is not None:
            limits.append(table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
        elif node.op_type in LAYOUT_OPS | CAST_OPS and index == 0 and depth < _MAX_INDEX_DEPTH:
            limits.append(_find_index_limit(node.outputs[0], depth + 1) or 0)
    return min(filter(None, limits), default=None)

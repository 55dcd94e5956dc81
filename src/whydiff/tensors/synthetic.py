"""Seeded inputs that a model is likely to accept."""

import math
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from whydiff.errors import UsageError
from whydiff.tensors.dtypes import is_integer, is_text
from whydiff.tensors.roles import Role, find_data_input, has_name_token, infer_role
from whydiff.tensors.shapes import format_shape
from whydiff.tensors.sizing import AUDIO_SAMPLES, IMAGE_SIDE, choose_shapes
from whydiff.tensors.spec import Array, Feeds, Shape, TensorSpec

# Elements per input (TensorRT's limit), tensors per sequence, and token IDs (below any real vocabulary).
MAX_VALUES, SEQUENCE_ITEMS, _MIN_VOCABULARY_SIZE = 1 << 31, 3, 100


def generate_sample(specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], seed: int = 0) -> Feeds:
    """One sample. `shapes` may leave out any input whose rank the model declares."""
    chosen, past = choose_shapes(specs, shapes)
    feeds: Feeds = {}
    for index, spec in enumerate(specs):
        shape = chosen[spec.name]
        too_large = f"The shape {format_shape(shape)} of {spec.name!r} is too large. Give a smaller one with --shapes."
        if math.prod(max(size, 1) for size in shape) > MAX_VALUES:
            raise UsageError(too_large)
        rng = np.random.default_rng([seed % (1 << 64), index])
        fixed = _get_fixed_values(spec, specs, chosen, past)
        try:
            items = [
                np.array(np.broadcast_to(_draw_values(spec, shape, rng) if fixed is None else fixed, shape), order="C")
                for _ in range(SEQUENCE_ITEMS if spec.is_sequence else 1)
            ]
            items = [item.astype(spec.dtype, copy=False) for item in items]
        except MemoryError as error:
            raise UsageError(too_large) from error
        feeds[spec.name] = items if spec.is_sequence else items[0]
    return feeds


def _get_fixed_values(
    spec: TensorSpec, specs: Sequence[TensorSpec], shapes: Mapping[str, Shape], past: int
) -> Array | int | None:
    """The values of an input whose purpose leaves no choice."""
    role, shape = infer_role(spec), shapes[spec.name]
    if is_text(spec.dtype):
        return None
    if role is Role.MASK:
        return 0 if has_name_token(spec.name, "pad(ding)?") else 1
    if role is Role.TOKEN_TYPES:
        return 0
    if role is Role.POSITIONS:
        positions = past + np.arange(shape[-1]) if shape else np.array(past)
        return positions % spec.index_limit if spec.index_limit else positions
    if role is Role.LENGTHS and has_name_token(spec.name, "past|cache"):
        return past
    if role is Role.LENGTHS and (data_input := find_data_input(spec, specs)):
        axes = list(zip(data_input.shape or (), shapes[data_input.name], strict=True))[1:]
        return max(axes, key=lambda axis: (not isinstance(axis[0], int), axis[1]))[1]
    if spec.dtype.kind == "b" and has_name_token(spec.name, "cache"):
        return int(past > 0)
    if is_integer(spec.dtype) and spec.index_limit is None:
        if has_name_token(spec.name, "sr|sampl(e|ing)_rate"):
            return AUDIO_SAMPLES
        if has_name_token(spec.name, "(image|img|im|target|orig)_(size|shape)"):
            return IMAGE_SIDE
    return None


def _draw_values(spec: TensorSpec, shape: Shape, rng: np.random.Generator) -> Array:
    if is_text(spec.dtype):
        return np.asarray(rng.choice(["red", "green", "blue", "seven"], shape))
    if spec.dtype.kind == "b":
        return rng.integers(0, 2, shape)
    if not is_integer(spec.dtype):
        return rng.standard_normal(shape, dtype=np.float32)
    limits = ml_dtypes.iinfo(spec.dtype)
    if spec.index_limit:
        return rng.integers(0, min(spec.index_limit, limits.max + 1), shape)
    if spec.dtype.itemsize == 1:
        return rng.integers(limits.min, limits.max + 1, shape, dtype=np.int16)
    if has_name_token(spec.name, "id|token"):
        return rng.integers(0, _MIN_VOCABULARY_SIZE, shape)
    # Small and positive, since it may be a count, a divisor or an index.
    return rng.integers(1, 4, shape)

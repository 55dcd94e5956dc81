"""Valid variants of one sample: other amplitudes, lengths and padding, zero rows, and unrepresentable scalars."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from whydiff.graph.ops import FLOAT_TYPES, LAYOUT_OPS, get_name
from whydiff.metrics.formats import MIN_MASK_MAGNITUDE
from whydiff.targets.build_settings import BuildSettings
from whydiff.targets.runners.tensorrt_runner import get_shape_range
from whydiff.tensors.dtypes import is_float, is_integer
from whydiff.tensors.roles import Role, has_name_token, infer_role
from whydiff.tensors.spec import Array, Feeds, TensorSpec

# Of the rows, or of the tokens of a mask. Chosen so that most of the sample's signal remains.
PADDED_FRACTION = 0.25
# Elements. A vector of up to this size holds parameters, such as one timestep per batch item.
MAX_SCALAR_COUNT = 16
# The largest integer up to which bf16 represents every integer.
MAX_EXACT_INTEGER = 256
BATCH_TOKENS, LENGTH_TOKENS = "batch(size)?", "t|seq(uence)?|seqlen|time|frame|token|sample|len(gth)?"


class Variation(NamedTuple):
    """The factors by which a derived input differs from its sample."""

    amplitude: float = 1.0
    length_factor: float = 1.0
    # Below 1, so that a timestep or a length stays in its range.
    scalar_factor: float = 1.0
    # Whether trailing rows are zeroed, and trailing tokens masked.
    is_padded: bool = False


class DerivedInput(NamedTuple):
    feeds: Feeds
    # 1 where no input could be scaled.
    amplitude: float
    # The size of each length axis, by its label.
    lengths: Mapping[str, int]


class InputDeriver:
    def __init__(
        self, specs: Sequence[TensorSpec], sample: Feeds, settings: BuildSettings, numeric_integers: Container[str] = ()
    ) -> None:
        self._sample, self._settings, self._numeric_integers = sample, settings, numeric_integers
        self._specs = [spec for spec in specs if isinstance(sample.get(spec.name), np.ndarray)]
        dynamic = [
            (spec.name, index, axis or f"{spec.name}[{index}]")
            for spec in self._specs
            for index, axis in enumerate(spec.shape or ())
            if not isinstance(axis, int) and sample[spec.name].shape[index] > 1
        ]
        # A batch axis stands in for a length only where no other axis is dynamic.
        labels = {label for _, index, label in dynamic if _is_length_axis(index, label)}
        labels = labels or {label for _, _, label in dynamic}
        self._axes = [(name, index, label) for name, index, label in dynamic if label in labels]
        self.lengths = {label: int(sample[name].shape[index]) for name, index, label in self._axes}
        self.has_shape_ranges = any(get_shape_range(settings.options, name) for name, _, _ in dynamic)
        # A longer input keeps one batch item, which offsets its cost.
        batch_axes = [axis for axis in dynamic if axis[2] not in labels and has_name_token(axis[2], BATCH_TOKENS)]
        self._batch_axes = {} if self.has_shape_ranges else {name: index for name, index, _ in batch_axes}
        self.batch_size = max((sample[name].shape[index] for name, index in self._batch_axes.items()), default=1)

    def derive_input(self, variation: Variation) -> DerivedInput | None:
        """None where `variation` leaves the sample unchanged, or masks all tokens of a row."""
        lengths, feeds, amplitude = self._choose_lengths(variation.length_factor), dict(self._sample), 1.0
        for spec in self._specs:
            array, role = self._resize_array(spec, lengths), infer_role(spec)
            if variation.length_factor > 1 and spec.name in self._batch_axes:
                array = np.take(array, [0], self._batch_axes[spec.name])
            if not array.size:
                pass
            elif role is Role.MASK or (is_float(array.dtype) and _has_mask_values(array)):
                array = _pad_mask(spec, array) if variation.is_padded and role is Role.MASK else array
                if _has_empty_row(array) and not _has_empty_row(self._sample[spec.name]):
                    return None
            elif is_integer(array.dtype):
                array = self._vary_integers(spec, array, variation, lengths)
            elif is_float(array.dtype):
                is_scalar = _is_scalar(self._sample[spec.name])
                factor = variation.scalar_factor if is_scalar else variation.amplitude
                amplitude = amplitude if is_scalar else factor
                with np.errstate(over="ignore"):
                    array = np.asarray(array.astype(np.float64) * factor).astype(array.dtype)
                if variation.is_padded and not is_scalar:
                    _zero_trailing_rows(array)
            feeds[spec.name] = array
        is_same = all(np.array_equal(feeds[spec.name], self._sample[spec.name]) for spec in self._specs)
        return None if is_same else DerivedInput(feeds, amplitude, lengths)

    def _choose_lengths(self, factor: float) -> dict[str, int]:
        if any(infer_role(spec) is Role.CACHE for spec in self._specs) and self.lengths:
            # A decoder's mask is as long as its cache and its new tokens together, so all grow by the same count.
            growth = round(min(self.lengths.values()) * (factor - 1))
            lengths = {label: size + growth for label, size in self.lengths.items()}
        else:
            # Height and width share the factor.
            names = [name for name, _, _ in self._axes]
            factor **= 1 / max(map(names.count, names), default=1)
            lengths = {label: max(1, round(size * factor)) for label, size in self.lengths.items()}
        for name, index, label in self._axes:
            if (bounds := get_shape_range(self._settings.options, name)) and index < len(bounds[0]):
                lengths[label] = min(max(lengths[label], bounds[0][index]), bounds[2][index])
        return self.lengths if factor == 1 else lengths

    def _resize_array(self, spec: TensorSpec, lengths: Mapping[str, int]) -> Array:
        """Crops or repeats the values. Positions continue to count."""
        array: Array = self._sample[spec.name]
        for index, label in ((index, label) for name, index, label in self._axes if name == spec.name):
            size, indices = array.shape[index], np.arange(lengths[label])
            array = np.take(array, indices % size, index)
            if infer_role(spec) is Role.POSITIONS and index == array.ndim - 1:
                positions = array + indices // size * size
                array = (positions % spec.index_limit if spec.index_limit else positions).astype(array.dtype)
        return array

    def _vary_integers(self, spec: TensorSpec, array: Array, variation: Variation, lengths: Mapping[str, int]) -> Array:
        """Lengths follow their axis, large lengths and timesteps become odd, and numbers grow with the amplitude."""
        is_length = infer_role(spec) is Role.LENGTHS and not has_name_token(spec.name, "past|cache")
        if spec.index_limit or not (is_length or has_name_token(spec.name, "t|time|timestep|step")):
            is_number = spec.name in self._numeric_integers and not _has_mask_values(array)
            scaled = array * max(1.0, variation.amplitude) if is_number else array
            limits = np.iinfo(array.dtype)
            return (
                np.asarray(scaled, array.dtype) if limits.min <= scaled.min() <= scaled.max() <= limits.max else array
            )
        values = array.astype(np.int64)
        if is_length and (labels := [label for label, size in self.lengths.items() if size >= values.max()]):
            label = min(labels, key=self.lengths.__getitem__)
            values = np.maximum(values * lengths[label] // self.lengths[label], np.minimum(values, 1))
        if variation.scalar_factor != 1:
            odd = (values * variation.scalar_factor).astype(np.int64) | 1
            # The longest item usually determines the shape of a padding mask.
            is_full = is_length and np.isin(values, list(lengths.values()))
            values = np.where((values > MAX_EXACT_INTEGER) & ~np.asarray(is_full), odd, values)
        return np.asarray(values, array.dtype) if int(values.max()) <= np.iinfo(array.dtype).max else array


def find_numeric_integers(model: ir.Model) -> set[str]:
    """The inputs whose values are only cast to floats. Any other integer may be an identifier."""

    def is_only_cast(value: ir.Value) -> bool:
        return all(
            node.op_type == "Shape"
            or (node.op_type == "Cast" and node.outputs[0].dtype in FLOAT_TYPES)
            or (node.op_type in LAYOUT_OPS and node.inputs[0] is value and is_only_cast(node.outputs[0]))
            for node in value.consumers()
        )

    return {get_name(value) for value in model.graph.inputs if is_only_cast(value)}


def _is_length_axis(index: int, label: str) -> bool:
    return not has_name_token(label, BATCH_TOKENS) and (index > 0 or has_name_token(label, LENGTH_TOKENS))


def _is_scalar(array: Array) -> bool:
    return array.size <= MAX_SCALAR_COUNT and array.size == (array.shape[0] if array.ndim else 1)


def _has_mask_values(array: Array) -> bool:
    """Whether a tensor holds only 0 and 1, or only 0 and large negative values."""
    is_zero = array == 0
    return not _is_scalar(array) and bool(
        (is_zero | (array == 1)).all() or (is_zero | (array < -MIN_MASK_MAGNITUDE)).all()
    )


def _has_empty_row(mask: Array) -> bool:
    return not np.atleast_1d(mask).any(-1).all()


def _pad_mask(spec: TensorSpec, mask: Array) -> Array:
    """Masks the trailing tokens of a mask in which 1 marks a valid token."""
    if mask.ndim not in (1, 2) or has_name_token(spec.name, "pad(ding)?") or not np.isin(mask, (0, 1)).all():
        return mask
    padded = mask.copy()
    padded[..., mask.shape[-1] - int(mask.shape[-1] * PADDED_FRACTION) :] = 0
    return mask if _has_empty_row(padded) else padded


def _zero_trailing_rows(array: Array) -> None:
    """Zeroes feature vectors in both layouts: the end of the last axis, and the end of the axis before it."""
    for axis in range(array.ndim)[-2:]:
        view = np.moveaxis(array, axis, 0)
        view[len(view) - int(len(view) * PADDED_FRACTION) :] = 0

"""Inputs with another scale or offset: the usual normalizations, and any that a least-squares fit finds."""

from collections.abc import Callable, Iterator

import numpy as np

from whydiff.diagnosis.detectors.harness.buffers import find_channel_axis
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.records import Record
from whydiff.tensors.dtypes import is_float
from whydiff.tensors.spec import Array, Feeds

# Elements. A smaller input is a parameter, such as a length, for which any wrong value is also a wrong scale.
MIN_DATA_SIZE = 16
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_CLIP = np.array([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
_CAFFE_MEAN = np.array([103.939, 116.779, 123.68])
# (x - mean) / deviation, with the constants that torchvision, CLIP, Keras and 16-bit audio use.
NORMALIZATIONS = (
    ("the division by 255", 0, 255),
    ("the normalization with ImageNet's mean and standard deviation", *_IMAGENET),
    ("the mapping from [0, 1] to [-1, 1]", 0.5, 0.5),
    ("the mapping from [0, 255] to [-1, 1]", 127.5, 127.5),
    ("the division by 255 with ImageNet's mean and standard deviation", *255 * _IMAGENET),
    ("the division by 32768", 0, 32768),
    ("the subtraction of 128", 128, 1),
    ("the subtraction of 0.5", 0.5, 1),
    ("the subtraction of ImageNet's BGR mean", _CAFFE_MEAN, 1),
    ("the subtraction of ImageNet's RGB mean", _CAFFE_MEAN[::-1], 1),
    ("the normalization with CLIP's mean and standard deviation", *_CLIP),
    ("the division by 256", 0, 256),
)
# Of an input's standard deviation. Large enough for a finite difference to exceed fp32 and int8 rounding steps.
DIFFERENCE_STEP = 0.01
MAX_ITERATIONS = 12
# An iteration that leaves more than this fraction of the residual's norm has converged or stalled.
MAX_PROGRESS_RATIO = 0.9
# Fractions of a Gauss-Newton step, tried until one reduces the residual.
STEP_FRACTIONS = (1.0, 0.4, 0.1)
# A factor of e**2, or 2 standard deviations. The linearization is of no use beyond that.
MAX_STEP = 2.0
# Of the largest singular value. The outputs do not depend on weaker directions, which are left unchanged.
MIN_SINGULAR_VALUE = 1e-4
# Of an input's standard deviation. A smaller fitted offset is below the four digits that are printed.
MIN_SHOWN_OFFSET = 1e-3


class Affine(Record):
    """`scale * x + offset` on the inputs `names`. Each parameter has one element, or one per channel."""

    names: tuple[str, ...]
    scale: Array
    offset: Array

    def __call__(self, feeds: Feeds) -> Feeds:
        return {name: self._transform_array(feeds[name]) for name in self.names}

    def _transform_array(self, array: Array) -> Array:
        axis = find_channel_axis(array)
        shape = [-1 if index == axis else 1 for index in range(array.ndim)]
        result = array.astype(np.float64) * self.scale.reshape(shape) + self.offset.reshape(shape)
        if is_float(array.dtype):
            return result.astype(np.float64 if array.dtype == np.float64 else np.float32)
        return result.astype(np.int64).astype(array.dtype)

    def format_formula(self, input_deviation: float) -> str:
        name, mean, deviation = self.names[0], -self.offset / self.scale, 1 / self.scale
        has_offset = np.abs(mean).max() > MIN_SHOWN_OFFSET * input_deviation
        if self.scale.min() >= 1 and not has_offset:
            return f"{name} * {_format_values(self.scale)}"
        if not has_offset:
            return f"{name} / {_format_values(deviation)}"
        if self.offset.min() >= 0:
            return f"{name} * {_format_values(self.scale)} + {_format_values(self.offset)}"
        return f"({name} - {_format_values(mean)}) / {_format_values(deviation)}"


def _format_values(values: Array) -> str:
    """Four significant digits, or five from 10,000, and one value where all channels agree."""
    texts = [np.format_float_positional(value, 4 + (abs(value) >= 1e4), False, False, "-") for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"


def list_scalable_groups(arrays: Feeds) -> list[tuple[str, ...]]:
    """Each input that holds measurements, largest first, and then those of one shape together, as in a stereo pair."""
    names = [n for n, a in arrays.items() if a.size >= MIN_DATA_SIZE and (is_float(a.dtype) or a.dtype == np.uint8)]
    names.sort(key=lambda name: -arrays[name].size)
    groups = [tuple(other for other in names if arrays[other].shape == arrays[name].shape) for name in names]
    return list(dict.fromkeys([*((name,) for name in names), *groups]))


def count_channels(array: Array) -> int:
    return 1 if (axis := find_channel_axis(array)) is None else array.shape[axis]


def generate_normalization_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    for description, *constants in NORMALIZATIONS:
        mean, deviation = np.broadcast_arrays(*(np.atleast_1d(np.asarray(c, np.float64)) for c in constants))
        for names in list_scalable_groups(arrays):
            if len(mean) in (1, count_channels(arrays[names[0]])):
                added = Affine(names=names, scale=1 / deviation, offset=-mean / deviation)
                omitted = Affine(names=names, scale=deviation, offset=mean)
                yield create_scale_mistake(arrays, added, f"{description} is applied once too often")
                yield create_scale_mistake(arrays, omitted, f"{description} is missing")


def create_scale_mistake(arrays: Feeds, affine: Affine, reason: str, parameter_count: int = 0) -> Mistake:
    others = "".join(f", and so does {name}" for name in affine.names[1:])
    formula = affine.format_formula(arrays[affine.names[0]].astype(np.float64).std())
    detail = f"The input {affine.names[0]} arrives as {formula}{others}: {reason}"
    return Mistake("input-scale", detail, affine(arrays), parameter_count=parameter_count, transform=affine)


def fit_affine(
    arrays: Feeds, start: Affine, channel_count: int, compute_residual: Callable[[Feeds], Array | None]
) -> Affine:
    """Gauss-Newton with finite differences.

    The parameters are the logarithm of a further scale about the mean, and a further offset in standard deviations.
    `compute_residual` returns None where the model fails or the budget is spent.
    """
    values = arrays[start.names[0]].astype(np.float64)
    mean, deviation = values.mean(), values.std()

    def apply_step(affine: Affine, step: Array) -> Affine:
        scale = affine.scale * np.exp(step[:channel_count])
        shift = affine.scale * deviation * step[channel_count:]
        return Affine(names=affine.names, scale=scale, offset=affine.offset + (affine.scale - scale) * mean + shift)

    best, residual = start, compute_residual(start(arrays))
    if residual is None:
        return start
    for _ in range(MAX_ITERATIONS):
        norm, steps = np.linalg.norm(residual), np.eye(2 * channel_count) * DIFFERENCE_STEP
        columns = [compute_residual(apply_step(best, step)(arrays)) for step in steps]
        if any(column is None for column in columns):
            break
        jacobian = (np.array(columns) - residual).T / DIFFERENCE_STEP
        step = np.linalg.lstsq(jacobian, -residual, rcond=MIN_SINGULAR_VALUE)[0]
        for fraction in STEP_FRACTIONS:
            candidate = apply_step(best, step * fraction / max(1, np.abs(step).max() / MAX_STEP))
            if (reduced := compute_residual(candidate(arrays))) is not None and np.linalg.norm(reduced) < norm:
                best, residual = candidate, reduced
                break
        if np.linalg.norm(residual) >= MAX_PROGRESS_RATIO * norm:
            break
    return best

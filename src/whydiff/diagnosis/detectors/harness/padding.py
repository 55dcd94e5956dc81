"""Padding on another side or with another value: letterboxed images, and padded sequences."""

import itertools
from collections.abc import Iterator

import numpy as np

from whydiff.diagnosis.detectors.harness.buffers import find_channel_axis
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.tensors.spec import Array, Feeds

# The fraction of the padding that precedes the content, and how an odd remainder is rounded.
ALIGNMENTS = (
    ("at the bottom and right", 0.0, np.floor),
    ("centered", 0.5, np.floor),
    ("centered, with the odd pixel first", 0.5, np.ceil),
    ("at the top and left", 1.0, np.floor),
)
# Levels of 255: black, YOLO's gray, three roundings of mid-gray, and white.
FILL_LEVELS = (0, 114, 128, 127.5, 127, 255)
# Pixels. Offsets up to this are tried one by one, after the alignments.
MAX_SHIFT = 16


def generate_padding_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    for name, array in arrays.items():
        if (axis := find_channel_axis(array)) is not None:
            yield from _generate_letterboxes(name, array, axis)
    for name, array in arrays.items():
        if array.ndim == 2:
            yield from _generate_sequence_shifts(arrays, name)


def _generate_letterboxes(name: str, array: Array, channel_axis: int) -> Iterator[Mistake]:
    interleaved = np.moveaxis(array, channel_axis, -1)
    images = interleaved.reshape(-1, *interleaved.shape[-3:])
    margins = [_measure_margins(image, axis_count=2) for image in images]
    if not np.any(margins):
        return

    def create_mistake(detail: str, changed: list[Array]) -> Mistake:
        tensor = np.moveaxis(np.stack(changed).reshape(interleaved.shape), -1, channel_axis)
        return Mistake("padding", f"The input {name} is fed with its letterbox padding {detail}", {name: tensor})

    def shift_images(description: str, shifts: list[Array]) -> Mistake:
        rows, columns = max(shifts, key=lambda shift: np.abs(shift).sum())
        changed = [np.roll(image, tuple(shift), (0, 1)) for image, shift in zip(images, shifts, strict=True)]
        return create_mistake(f"{description}, which shifts the image by {rows} rows and {columns} columns", changed)

    for description, fraction, round_shift in ALIGNMENTS:
        yield shift_images(description, [(round_shift(fraction * m.sum(1)) - m[:, 0]).astype(int) for m in margins])
    is_padding = np.ones((*images.shape[:3], 1), bool)
    for mask, ((top, bottom), (left, right)) in zip(is_padding, margins, strict=True):
        mask[top : mask.shape[0] - bottom, left : mask.shape[1] - right] = False
    # An image with no value above 1 is taken to be in [0, 1].
    for value in np.divide(FILL_LEVELS, 255 if array.max() <= 1 else 1).astype(array.dtype):
        yield create_mistake(f"filled with {float(value):.3g}", list(np.where(is_padding, value, images)))
    for distance, axis, side in itertools.product(range(1, MAX_SHIFT + 1), range(2), range(2)):
        if all(distance <= margin[axis, side] for margin in margins):
            shift = np.eye(2, dtype=int)[axis] * (distance if side else -distance)
            yield shift_images("divided differently", [shift] * len(images))


def _generate_sequence_shifts(arrays: Feeds, name: str) -> Iterator[Mistake]:
    """`name` shows where the padding is. The inputs of the same batch size and length move with it."""
    array = arrays[name]
    # The padding of a mask is its zeros, whichever run is longer.
    fill = 0 if np.all((array == 0) | (array == 1)) else None
    margins = np.array([_measure_margins(row[:, None], axis_count=1, fill=fill)[0] for row in array])
    if fill is None and margins.max() < 2:
        return
    group = [other for other in arrays if arrays[other].shape[:2] == array.shape]
    for side, shifts in (("left", margins[:, 1]), ("right", -margins[:, 0])):
        for names in (group, [name]):
            tensors = {
                other: np.stack([np.roll(row, shift, 0) for row, shift in zip(arrays[other], shifts, strict=True)])
                for other in names
            }
            yield Mistake("padding", f"The sequences in {', '.join(names)} are padded on the {side}", tensors)


def _measure_margins(item: Array, axis_count: int, fill: int | None = None) -> Array:
    """The padding before and after the content, on each of the first `axis_count` axes. The last axis is channels.

    The padding has the value `fill`, or else that of the first or the last pixel, whichever gives more.
    """
    pixels, options = item.reshape(-1, item.shape[-1]), []
    for value in (pixels[0], pixels[-1]) if fill is None else (fill,):
        is_content = (item != value).any(-1)
        lines = [is_content.any(tuple(set(range(axis_count)) - {axis})) for axis in range(axis_count)]
        options.append(np.array([[np.argmax(line), np.argmax(line[::-1])] for line in lines]))
    return max(options, key=np.sum)

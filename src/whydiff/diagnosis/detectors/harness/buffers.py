"""How a tensor reads when the writer and the reader of its buffer disagree."""

from collections.abc import Iterator

import numpy as np

from whydiff.tensors.dtypes import BFLOAT16, is_text
from whydiff.tensors.spec import Array, Feeds

# Elements. The row alignments of image libraries (4), SIMD code (16 to 64) and GPU allocators (256, 512) come first.
ROW_ALIGNMENTS = (4, 16, 32, 64, 8, 256, 512, 128, 2)
# Elements or pixels that a row may have in excess without any alignment, as in a cropped view.
ROW_GAPS = (1, 2, 3, 4)
# Divisors of a copy's size: a missing element size (4, 2, 8) or channel count (3), or both (12).
SIZE_DIVISORS = (4, 2, 8, 3, 12)
# Of a buffer. A kernel that skips its last tile also leaves a short tail of zeros.
MAX_TRUNCATED_FRACTION = 0.75
# Gray, two-component, RGB and RGBA images.
MAX_CHANNEL_COUNT = 4
INTEGER_DTYPES: tuple[np.dtype, ...] = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.uint8))
FLOAT_DTYPES: tuple[np.dtype, ...] = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.float64), BFLOAT16)


def select_numeric(tensors: Feeds) -> Feeds:
    arrays = {name: value for name, value in tensors.items() if isinstance(value, np.ndarray) and value.size}
    return {name: array for name, array in arrays.items() if not is_text(array.dtype) and array.dtype.kind != "c"}


def find_channel_axis(array: Array) -> int | None:
    """The channel axis of an image in NCHW, NHWC, CHW or HWC layout. An axis of length 3 is preferred."""
    axes = [axis for axis in (1 if array.ndim > 3 else 0, array.ndim - 1) if array.ndim >= 3]
    axes = [axis for axis in axes if array.shape[axis] <= MAX_CHANNEL_COUNT]
    return min(axes, key=lambda axis: array.shape[axis] != 3, default=None)


def generate_layouts(array: Array) -> Iterator[tuple[str, Array]]:
    """The array as it reads when its buffer was written in another order of axes."""
    if array.ndim >= 3:
        yield "channels last", np.moveaxis(array, 1, -1).reshape(array.shape)
        yield "channels first", np.moveaxis(array, -1, 1).reshape(array.shape)
    if array.ndim >= 2:
        yield "with its last two axes swapped", np.swapaxes(array, -1, -2).reshape(array.shape)
        yield "in column-major order", array.ravel(order="F").reshape(array.shape)


def generate_partial_batches(array: Array) -> Iterator[tuple[str, Array]]:
    if array.ndim and len(array) > 1:
        yield "the rest are zeros", truncate_buffer(array, array[0].size)
        yield "the rest repeat it", np.repeat(array[:1], len(array), axis=0)


def resize_buffer(array: Array, size: int) -> Array:
    """The first `size` elements in memory order, followed by zeros where there are fewer."""
    buffer = np.zeros(size, array.dtype)
    buffer[: array.size] = array.reshape(-1)[:size]
    return buffer


def truncate_buffer(array: Array, count: int) -> Array:
    return resize_buffer(array.reshape(-1)[:count], array.size).reshape(array.shape)


def describe_truncation(count: int, size: int) -> str:
    divisor = next((divisor for divisor in SIZE_DIVISORS if size // divisor == count), None)
    return f"only the first {count:,} of its {size:,} values are copied" + (
        f", as if the size in bytes lacked a factor of {divisor}" if divisor else ""
    )


def describe_skipped_tail(count: int, size: int) -> str | None:
    return "a kernel that skips its last elements" if count > MAX_TRUNCATED_FRACTION * size else None


def reinterpret_buffer(array: Array, written: np.dtype) -> Array:
    """`array` written in the type `written` and read in its own. What the writer does not reach is zero."""
    data = np.ascontiguousarray(array.astype(written)).reshape(-1).view(np.uint8)
    return resize_buffer(data, array.nbytes).view(array.dtype).reshape(array.shape)


def list_pitches(width: int, pixel_size: int = 1) -> list[int]:
    """Likely pitches for a row of `width` elements, whether they are counted in elements or pixels of `pixel_size`."""
    steps = (alignment * size for alignment in ROW_ALIGNMENTS for size in (1, pixel_size))
    pitches = [-(-width // step) * step for step in steps]
    pitches += [width + gap * size for gap in ROW_GAPS for size in (1, pixel_size)]
    return [pitch for pitch in dict.fromkeys(pitches) if pitch != width]


def change_pitch(array: Array, written: int, read: int) -> Array:
    """Rows that start every `written` elements, read as if they started every `read`. The smaller is their length."""
    width = min(written, read)
    rows = np.pad(array.reshape(-1, width), ((0, 0), (0, written - width)))
    return resize_buffer(rows, len(rows) * read).reshape(-1, read)[:, :width].reshape(array.shape)

"""Mistakes in feeding inputs that have no parameter to fit. Each costs a pass over the model."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from whydiff.diagnosis.detectors.harness import buffers
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.diagnosis.detectors.harness.padding import generate_padding_mistakes
from whydiff.diagnosis.detectors.harness.scaling import MIN_DATA_SIZE, generate_normalization_mistakes
from whydiff.tensors.dtypes import is_float
from whydiff.tensors.spec import Feeds


def generate_input_mistakes(arrays: Feeds, earlier_samples: Sequence[Feeds]) -> Iterator[Mistake]:
    """Takes one from each family in turn, so that a small budget reaches the likeliest of each."""
    families = [
        _generate_layout_mistakes(arrays),
        _generate_swaps(arrays),
        _generate_batch_mistakes(arrays),
        _generate_stale_buffers(arrays, earlier_samples),
        _generate_zeroed_buffers(arrays),
        itertools.chain(_generate_narrowed_reads(arrays), _generate_type_mistakes(arrays)),
        generate_normalization_mistakes(arrays),
        _generate_truncations(arrays),
        generate_padding_mistakes(arrays),
        _generate_pitch_mistakes(arrays),
        _generate_reversed_normalizations(arrays),
        _generate_conversion_mistakes(arrays),
        _generate_full_masks(arrays),
    ]
    while families:
        for family in list(families):
            if mistake := next(family, None):
                yield mistake
            else:
                families.remove(family)


def create_truncation(arrays: Feeds, name: str, count: int) -> Mistake:
    detail = f"The input {name} is truncated: {buffers.describe_truncation(count, arrays[name].size)}"
    alternative = buffers.describe_skipped_tail(count, arrays[name].size)
    tensors = {name: buffers.truncate_buffer(arrays[name], count)}
    return Mistake("truncated-buffer", detail, tensors, alternative=alternative)


def _list_groups(names: Iterable[str]) -> list[list[str]]:
    """All of `names` together, then each alone."""
    names = list(names)
    return [names] * (len(names) > 1) + [[name] for name in names]


def _generate_layout_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    channel_axes = {n: axis for n, a in arrays.items() if (axis := buffers.find_channel_axis(a)) is not None}
    for group in _list_groups(name for name, axis in channel_axes.items() if arrays[name].shape[axis] == 3):
        detail = f"The input {group[0]} is fed with its channels reversed: BGR for RGB, or the other way round"
        yield Mistake("channel-order", detail, {name: np.flip(arrays[name], channel_axes[name]) for name in group})
    for name, array in arrays.items():
        for order, changed in buffers.generate_layouts(array):
            yield Mistake("layout", f"The input {name} is fed {order}", {name: changed})
    for name, axis in channel_axes.items():
        flipped = np.flip(arrays[name], -3 if axis == arrays[name].ndim - 1 else -2)
        yield Mistake("layout", f"The input {name} is fed with its rows from bottom to top", {name: flipped})


def _generate_reversed_normalizations(arrays: Feeds) -> Iterator[Mistake]:
    """Preprocessing from another model often has both another channel order and another normalization."""
    for name, array in arrays.items():
        if (axis := buffers.find_channel_axis(array)) is not None and array.shape[axis] == 3:
            for mistake in generate_normalization_mistakes({name: np.flip(array, axis)}):
                detail = f"{mistake.detail}. Its channels are reversed too: BGR for RGB, or the other way round"
                yield Mistake(mistake.kind, detail, mistake.tensors)


def _generate_swaps(arrays: Feeds) -> Iterator[Mistake]:
    groups: dict[object, list[str]] = {}
    for name, array in arrays.items():
        groups.setdefault((array.size, array.dtype), []).append(name)
    for length, group in itertools.product((2, 3), groups.values()):
        for cycle in (cycle for cycle in itertools.permutations(group, length) if cycle[0] == min(cycle)):
            sources = dict(zip(cycle, (*cycle[1:], cycle[0]), strict=True))
            bindings = ", ".join(f"{name} holds {source}" for name, source in sources.items())
            detail = f"{' and '.join(cycle)} are swapped" if length == 2 else f"are permuted: {bindings}"
            tensors = {name: arrays[source].reshape(arrays[name].shape) for name, source in sources.items()}
            yield Mistake("swapped-inputs", f"The inputs {detail}", tensors)


def _generate_batch_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    for group in _list_groups(name for name, array in arrays.items() if array.ndim and len(array) > 1):
        for options in zip(*(buffers.generate_partial_batches(arrays[name]) for name in group), strict=True):
            detail = f"Only the first batch item of {', '.join(group)} is fed, and {options[0][0]}"
            yield Mistake("batch", detail, {name: array for name, (_, array) in zip(group, options, strict=True)})


def _generate_stale_buffers(arrays: Feeds, earlier_samples: Sequence[Feeds]) -> Iterator[Mistake]:
    for earlier, label in zip(earlier_samples, ("the sample before", "the first sample"), strict=False):
        yield Mistake("stale-buffer", f"The outputs are those of {label}", {name: earlier[name] for name in arrays})
        for name in (name for name, array in arrays.items() if np.shape(earlier[name]) == array.shape):
            yield Mistake("stale-buffer", f"The input {name} still holds {label}", {name: earlier[name]})


def _generate_full_masks(arrays: Feeds) -> Iterator[Mistake]:
    for name, array in arrays.items():
        if array.any() and np.isin(array, (0, 1)).all():
            detail = f"The input {name} arrives as all ones, so nothing is masked"
            yield Mistake("padding", detail, {name: np.ones_like(array)})


def _generate_zeroed_buffers(arrays: Feeds) -> Iterator[Mistake]:
    for name, array in arrays.items():
        detail = f"The input {name} arrives as zeros, as if its buffer were freed or never filled"
        yield Mistake("zeroed-buffer", detail, {name: np.zeros_like(array)})
    yield Mistake("zeroed-buffer", "All inputs arrive as zeros", {n: np.zeros_like(a) for n, a in arrays.items()})


def _generate_type_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    for is_same_kind, dtype in itertools.product((True, False), dict.fromkeys(a.dtype for a in arrays.values())):
        # A float's bits in a small integer input, such as a length, could ask for gigabytes.
        names = [name for name, a in arrays.items() if a.dtype == dtype and (is_same_kind or a.size >= MIN_DATA_SIZE)]
        types = buffers.FLOAT_DTYPES if is_float(dtype) == is_same_kind else buffers.INTEGER_DTYPES
        for group, written in itertools.product(_list_groups(names), (t for t in types if t != dtype)):
            detail = f"The input {group[0]} is written as {written}, but the model reads {dtype}"
            yield Mistake("dtype", detail, {name: buffers.reinterpret_buffer(arrays[name], written) for name in group})


def _generate_narrowed_reads(arrays: Feeds) -> Iterator[Mistake]:
    """An engine may have narrower inputs than its file: TensorRT before 10 makes int64 inputs int32."""
    for declared, read in ((np.int64, np.int32), (np.float64, np.float32), (np.float32, np.float16)):
        for group in _list_groups(name for name, array in arrays.items() if array.dtype == declared):
            detail = f"The input {group[0]} is written as {np.dtype(declared)}, but the engine reads {np.dtype(read)}"
            views = {name: np.ascontiguousarray(arrays[name]).reshape(-1).view(read) for name in group}
            tensors = {n: v[: v.size // 2].astype(declared).reshape(arrays[n].shape) for n, v in views.items()}
            yield Mistake("dtype", detail, tensors)


def _generate_conversion_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    """Values that passed through another type before they reached the input's own."""
    for name, array in arrays.items():
        if is_float(array.dtype):
            yield Mistake("dtype", f"The input {name} is truncated to integers", {name: np.trunc(array)})
        # Pixels hold bytes as they are, or divided by 255.
        for unit in (1, 255) if array.dtype != np.uint8 and array.min() >= 0 else ():
            levels = np.rint(array.astype(np.float64) * unit)
            if np.iinfo(np.int8).max < levels.max() <= np.iinfo(np.uint8).max:
                signed = (levels.astype(np.uint8).view(np.int8) / unit).astype(array.dtype)
                yield Mistake("dtype", f"The input {name} is converted from uint8 bytes read as int8", {name: signed})


def _generate_truncations(arrays: Feeds) -> Iterator[Mistake]:
    for divisor, group in itertools.product(buffers.SIZE_DIVISORS, _list_groups(arrays)):
        if any(arrays[name].size >= divisor for name in group):
            mistakes = [create_truncation(arrays, name, arrays[name].size // divisor) for name in group]
            detail = ". ".join(mistake.detail for mistake in mistakes)
            yield Mistake("truncated-buffer", detail, {n: a for m in mistakes for n, a in m.tensors.items()})


def _generate_pitch_mistakes(arrays: Feeds) -> Iterator[Mistake]:
    options = []
    for name, array in arrays.items():
        axis, last_axis = buffers.find_channel_axis(array), array.ndim - 1
        # The axis that varies fastest in the source buffer, and the elements per pixel. A planar image usually comes
        # from an interleaved one, whose rows hold all channels.
        views = [(axis, array.shape[axis])] if axis is not None and array.shape[axis] > 1 else []
        views += [(last_axis, 1)] * (array.ndim > 1 and axis != last_axis)
        views += [(last_axis - 1, 1)] * (axis == last_axis and array.shape[-1] == 1)
        for moved_axis, pixel_size in views:
            shape = np.moveaxis(array, moved_axis, -1).shape
            width = shape[-1] * (shape[-2] if pixel_size > 1 else 1)
            if 1 < width < array.size:
                for rank, pitch in enumerate(buffers.list_pitches(width, pixel_size)):
                    options += [(rank, name, moved_axis, pitch, width), (rank + 1, name, moved_axis, width, pitch)]
    for _, name, moved_axis, written, read in sorted(options, key=lambda option: option[0]):
        view = np.moveaxis(arrays[name], moved_axis, -1)
        detail = f"The input {name} is written with a row pitch of {written} elements, but read with one of {read}"
        # The items of a batch share one buffer, or have one each.
        for items in [[view]] + [list(view)] * (view.ndim > 3 and len(view) > 1):
            changed = np.stack([buffers.change_pitch(item, written, read) for item in items]).reshape(view.shape)
            yield Mistake("row-pitch", detail, {name: np.moveaxis(changed, -1, moved_axis)})

"""Choosing sizes for the dynamic axes that the user left open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from whydiff.errors import UsageError
from whydiff.tensors.roles import Role, find_data_input, has_name_token, infer_role
from whydiff.tensors.shapes import format_shape
from whydiff.tensors.spec import Shape, TensorSpec

# The documented default sizes: an ImageNet crop, 1 s at 16 kHz, 2 s of 10 ms frames, and a short prompt.
IMAGE_SIDE, AUDIO_SAMPLES, AUDIO_FRAMES, TOKENS, PAST_TOKENS = 224, 16000, 200, 32, 16
# An axis is known by its name, or by its input and position where it has none.
_Axis = int | str | tuple[str, int]


def choose_shapes(specs: Sequence[TensorSpec], user_shapes: Mapping[str, Shape]) -> tuple[dict[str, Shape], int]:
    """A shape for every input, and the number of tokens that the key-value cache holds."""
    _check_shapes(specs, user_shapes)
    specs = [replace(spec, shape=user_shapes.get(spec.name)) if spec.shape is None else spec for spec in specs]
    sizes: dict[_Axis, int] = {axis: axis for spec in specs for axis in _list_axes(spec) if isinstance(axis, int)}
    for spec in specs:
        for axis, size in zip(_list_axes(spec), user_shapes.get(spec.name, ()), strict=False):
            sizes.setdefault(axis, size)
    data = [spec for spec in specs if infer_role(spec) is Role.DATA]
    for spec in sorted(data, key=lambda spec: -len(_list_axes(spec))):
        _assign_sizes(spec, specs, sizes)
    past = _assign_cache_sizes(specs, sizes)
    for spec in specs:
        _assign_sizes(spec, specs, sizes)
    chosen = {s.name: tuple(user_shapes.get(s.name, [sizes[axis] for axis in _list_axes(s)])) for s in specs}
    return chosen, past


def _check_shapes(specs: Sequence[TensorSpec], user_shapes: Mapping[str, Shape]) -> None:
    names = [spec.name for spec in specs]
    if unknown := [name for name in user_shapes if name not in names]:
        raise UsageError(f"--shapes names {unknown[0]!r}, which is not an input. Choose from {', '.join(names)}.")
    for spec in specs:
        if spec.name in user_shapes and not spec.allows(user_shapes[spec.name]):
            raise UsageError(
                f"--shapes gives {spec.name!r} the shape {format_shape(user_shapes[spec.name])}, but the model takes "
                f"{format_shape(spec.shape or ())}. Change only the dynamic axes."
            )
        if spec.shape is None and spec.name not in user_shapes and not spec.is_sequence:
            raise UsageError(f"The model declares no shape for {spec.name!r}. Give one with --shapes, or --inputs.")


def _list_axes(spec: TensorSpec) -> list[_Axis]:
    shape = (None,) if spec.shape is None else spec.shape
    return [(spec.name, index) if axis is None else axis for index, axis in enumerate(shape)]


def _assign_sizes(spec: TensorSpec, specs: Sequence[TensorSpec], sizes: dict[_Axis, int]) -> None:
    role, data_input = infer_role(spec), find_data_input(spec, specs)
    data_axes = _list_axes(data_input) if data_input and data_input is not spec else []
    follows = role in (Role.MASK, Role.TOKEN_TYPES, Role.POSITIONS) and len(_list_axes(spec)) in (2, len(data_axes))
    for index, axis in enumerate(_list_axes(spec)):
        if axis in sizes:
            continue
        data_axis = data_axes[index] if index < len(data_axes) else None
        has_same_batch = index == 0 and role is not Role.DATA and (len(_list_axes(spec)) > 1 or role is Role.LENGTHS)
        if data_axis in sizes and (follows or has_same_batch):
            sizes[axis] = sizes[data_axis]
        else:
            sizes[axis] = _evaluate_sum(axis, sizes) or _get_default_size(spec, index)


def _assign_cache_sizes(specs: Sequence[TensorSpec], sizes: dict[_Axis, int]) -> int:
    """Makes a decoder's mask as long as its cache and its new tokens together."""
    caches = [s for s in specs if infer_role(s) is Role.CACHE and not has_name_token(s.name, "encoder|cross")]
    if not caches:
        return 0
    open_axes = [[axis for axis in _list_axes(cache)[1:] if not isinstance(axis, int)] for cache in caches]
    past_axes = [axes[-1] for axes in open_axes if axes]
    past = sizes.get(past_axes[0] if past_axes else _list_axes(caches[0])[-2])
    masks = [s for s in specs if infer_role(s) is Role.MASK and not has_name_token(s.name, "encoder")]
    masks = [mask for mask in masks if len(_list_axes(mask)) > 1]
    if masks and (data_input := find_data_input(masks[0], specs)):
        total, new = _list_axes(masks[0])[-1], sizes[_list_axes(data_input)[1]]
        if past is None:
            past = max(sizes[total] - new, 0) if total in sizes else PAST_TOKENS
        sizes.setdefault(total, past + new)
    past = PAST_TOKENS if past is None else past
    for axis in past_axes:
        sizes.setdefault(axis, past)
    return past


def _evaluate_sum(axis: _Axis, sizes: Mapping[_Axis, int]) -> int | None:
    """The size of an axis with a name such as `frames + 1`."""
    terms = [term.strip() for term in str(axis).split("+")]
    if all(term.isdecimal() or term in sizes for term in terms):
        return sum(int(term) if term.isdecimal() else sizes[term] for term in terms)
    return None


def _get_default_size(spec: TensorSpec, index: int) -> int:
    shape = spec.shape or (None,)
    label, rank, role = str(shape[index] or ""), len(shape), infer_role(spec)
    in_time = has_name_token(label, "seq(uence)?|seqlen|time|frame|token|len(gth)?")
    is_audio = has_name_token(spec.name, "audio|wav(eform)?|speech|signal|pcm|input_value")
    is_audio |= has_name_token(label, "sample")
    if role is Role.LENGTHS or has_name_token(label, "batch(size)?") or (index == 0 and rank > 1 and not in_time):
        return 1
    if has_name_token(label, "height|width"):
        return IMAGE_SIDE
    if rank == 4 and role is Role.DATA and not in_time:
        channels = 3 if shape[3] in (1, 3, 4) else 1
        return 3 if index == channels else IMAGE_SIDE
    if has_name_token(label, "channel"):
        return 1 if is_audio else 3
    if is_audio and index == rank - 1 and (rank <= 2 or not isinstance(shape[1], int) or shape[1] <= 2):
        return AUDIO_SAMPLES
    if rank == 3 and (is_audio or has_name_token(spec.name, "mel|feat(ure)?|fbank|spec(trogram)?")):
        return AUDIO_FRAMES
    return TOKENS

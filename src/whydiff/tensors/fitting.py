"""Matching a saved sample to the model's names, types and shapes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from whydiff.errors import TensorError
from whydiff.tensors.dtypes import (
    BFLOAT16,
    check_tensor_dtype,
    convert_losslessly,
    is_text,
    restore_extension_dtype,
    to_native_order,
)
from whydiff.tensors.formats.pytorch import is_tensor, to_numpy
from whydiff.tensors.formats.raw import infer_shape
from whydiff.tensors.formats.record import Deferred, Key, Record, wrap_read_errors
from whydiff.tensors.shapes import format_shape
from whydiff.tensors.spec import Array, Feeds, TensorSpec

# Sentences by topic, so that a thousand samples with the same issue give one note.
Notes = dict[str, str]
# Names per message. Chosen to fit one line.
_MAX_NAMES_SHOWN = 8


def format_name_list(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _MAX_NAMES_SHOWN} more" if len(shown) > _MAX_NAMES_SHOWN else ""
    return (", ".join(shown[:_MAX_NAMES_SHOWN]) or "none") + more


def fit_inputs(record: Record, specs: Sequence[TensorSpec], weights: Collection[str], notes: Notes) -> Feeds:
    keys = _match_keys(record, specs, "input")
    if overridden := [name for name in keys if name in weights]:
        raise TensorError(
            f"{record.location} sets {format_name_list(overridden)}, which the model stores as weights. "
            "Weights cannot be overridden: leave them out, or change them in the model."
        )
    if missing := [spec.name for spec in specs if spec.name not in keys]:
        raise TensorError(
            f"{record.location} lacks the model's input {format_name_list(missing)}; it has {format_name_list(keys)}. "
            "Save the tensors under the model's names, or give each as NAME=FILE."
        )
    feeds = _load_record(record, keys, specs, "input", _fit_input, notes)
    _note_axes(feeds, specs, notes)
    return feeds


def fit_outputs(record: Record, specs: Sequence[TensorSpec], notes: Notes) -> Feeds:
    keys = _match_keys(record, specs, "output")
    if not any(spec.name in keys for spec in specs):
        raise TensorError(
            f"{record.location} has none of the model's outputs {format_name_list(spec.name for spec in specs)}; "
            f"it has {format_name_list(keys)}. Save the tensors under the model's names, or give each as NAME=FILE."
        )
    return _load_record(record, keys, specs, "output", _fit_output, notes)


def _match_keys(record: Record, specs: Sequence[TensorSpec], role: str) -> dict[str, Key]:
    keys: dict[str, Key] = {key: key for key in record.values if isinstance(key, str)}
    positions = [key for key in record.values if isinstance(key, int)]
    rest = [spec.name for spec in specs if spec.name not in keys]
    if not positions or (keys and not rest):
        return keys
    # Files that are numbered one by one keep their index even when some are absent.
    if not record.locations and len(positions) != len(rest):
        raise TensorError(
            f"{record.location} holds {len(positions)} unnamed tensor{'s' * (len(positions) > 1)}, but the model's "
            f"{role}s are {format_name_list(rest)}. Give each as NAME=FILE, or save an .npz keyed by name."
        )
    if not record.locations:
        return keys | dict(zip(rest, sorted(positions), strict=True))
    return {specs[key].name if key < len(specs) else f"{role}_{key}": key for key in positions} | keys


def _load_record(
    record: Record,
    keys: dict[str, Key],
    specs: Sequence[TensorSpec],
    role: str,
    fit: Callable[[Array, TensorSpec, Notes], Array],
    notes: Notes,
) -> Feeds:
    feeds: Feeds = {}
    for spec in (spec for spec in specs if spec.name in keys):
        key = keys[spec.name]
        with wrap_read_errors(f"{role} {spec.name!r} from {record.locations.get(key, record.location)}"):
            value = record.values[key]
            if isinstance(value, Deferred):
                value = value.load(spec)
            if not spec.is_sequence:
                feeds[spec.name] = fit(_to_array(value, spec, notes), spec, notes)
            elif isinstance(value, list | tuple):
                feeds[spec.name] = [fit(_to_array(item, spec, notes), spec, notes) for item in value]
            else:
                raise TensorError("it is one tensor, but the model has a sequence there. Give a list of tensors.")
    if extra := [name for name in keys if name not in feeds]:
        note = f"Ignored {format_name_list(extra)} in {record.location}: the model has no such {role}."
        notes.setdefault("extra", note)
    return feeds


def _to_array(value: Any, spec: TensorSpec, notes: Notes) -> Array:
    try:
        array = to_numpy(value) if is_tensor(value) else np.asarray(value)
    except ValueError as error:
        raise TensorError("its rows differ in length. Give a rectangular array.") from error
    array = restore_extension_dtype(to_native_order(array), spec.dtype)
    if spec.dtype == BFLOAT16 and array.dtype == np.uint16:
        notes[f"bits {spec.name}"] = f"Read the uint16 values of {spec.name!r} as the bits of bfloat16."
        return array.view(BFLOAT16)
    check_tensor_dtype(array)
    return array


def _fit_input(array: Array, spec: TensorSpec, notes: Notes) -> Array:
    if not spec.allows(array.shape):
        raise TensorError(
            f"its shape is {format_shape(array.shape)}, but the model takes {format_shape(spec.shape or ())}. "
            + _suggest_shape_fix(array, spec)
        )
    converted = convert_losslessly(array, spec.dtype)
    if array.dtype != spec.dtype and not is_text(spec.dtype):
        notes.setdefault(f"type {spec.name}", f"Converted {spec.name!r} from {array.dtype} to {spec.dtype}.")
    return converted


def _suggest_shape_fix(array: Array, spec: TensorSpec) -> str:
    if spec.allows((1, *array.shape)):
        return "Add a batch axis in front."
    if array.ndim > 2 and spec.allows(np.moveaxis(array, -1, 1).shape):
        return "Move the channels from the last axis to the second."
    if array.ndim > 2 and spec.allows(np.moveaxis(array, 1, -1).shape):
        return "Move the channels from the second axis to the last."
    return "Save it in the model's shape."


def _fit_output(array: Array, spec: TensorSpec, notes: Notes) -> Array:
    shape = infer_shape(array.size, spec) if array.ndim == 1 else None
    return array if shape is None else array.reshape(shape)


def _note_axes(feeds: Feeds, specs: Sequence[TensorSpec], notes: Notes) -> None:
    first: dict[str, tuple[str, int]] = {}
    for spec in (spec for spec in specs if not spec.is_sequence):
        for axis, size in zip(spec.shape or (), feeds[spec.name].shape, strict=False):
            if isinstance(axis, str) and first.setdefault(axis, (spec.name, size))[1] != size:
                other, expected = first[axis]
                text = f"The axis {axis!r} is {expected} in {other!r} but {size} in {spec.name!r}."
                notes.setdefault(f"axis {axis}", text)

"""numpy's .npy and .npz files, without pickle."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from whydiff.errors import TensorError
from whydiff.files import replace_atomically
from whydiff.tensors.dtypes import is_extension, is_integer, restore_extension_dtype, to_native_order, to_string_array
from whydiff.tensors.formats.record import check_archive, wrap_read_errors
from whydiff.tensors.spec import Array, Feeds, map_arrays

_SEQUENCE_ITEM = re.compile(r"(.+)\.sequence_([0-9]+|empty)", re.DOTALL)


def read_npy(file: IO[bytes], size: int) -> Array:
    version = npy_format.read_magic(file)
    read_header = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise TensorError(
            "it holds pickled Python objects, which could run code when loaded. "
            "Save plain arrays with numpy.savez(path, NAME=array)."
        )
    declared, available = math.prod(shape) * max(dtype.itemsize, 1), size - file.tell()
    if declared > available:
        raise TensorError(f"it is truncated: {available:,} of {declared:,} data bytes are present. Save it again.")
    file.seek(0)
    return to_native_order(npy_format.read_array(file, allow_pickle=False))


def read_npz(file: IO[bytes], size: int) -> Feeds:
    feeds: Feeds = {}
    sequences: dict[str, dict[int, Array]] = {}
    with zipfile.ZipFile(file) as archive:
        check_archive(archive, size)
        for member in archive.infolist():
            with archive.open(member) as stream:
                array = read_npy(stream, member.file_size)
            name = member.filename.removesuffix(".npy")
            if item := _SEQUENCE_ITEM.fullmatch(name):
                sequences.setdefault(item[1], {}).update({} if item[2] == "empty" else {int(item[2]): array})
            else:
                feeds[name] = array
    return feeds | {name: [items[index] for index in sorted(items)] for name, items in sequences.items()}


def load_npz(path: str | Path) -> Feeds:
    with wrap_read_errors(path), open(path, "rb") as file:
        feeds = read_npz(file, Path(path).stat().st_size)
    return {name: map_arrays(restore_extension_dtype, value) for name, value in feeds.items()}


def save_npz(path: str | Path, feeds: Feeds) -> None:
    """Writes a file that numpy alone can read, so types that it lacks are upcast."""
    with replace_atomically(Path(path)) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, value in _iterate_members(feeds):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                npy_format.write_array(stream, _to_portable_array(np.asarray(value)), allow_pickle=False)


def _iterate_members(feeds: Feeds) -> Iterator[tuple[str, Array]]:
    for name, value in feeds.items():
        if not isinstance(value, list):
            yield name, value
        elif value:
            yield from ((f"{name}.sequence_{index}", item) for index, item in enumerate(value))
        else:
            yield f"{name}.sequence_empty", np.empty(0)


def _to_portable_array(array: Array) -> Array:
    if is_extension(array.dtype):
        return array.astype(np.int8 if is_integer(array.dtype) else np.float32)
    return to_string_array(array).astype(str) if array.dtype.hasobject else array

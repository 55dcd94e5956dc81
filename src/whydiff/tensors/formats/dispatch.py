"""Reads one file, in the format that its name says."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from whydiff.errors import TensorError
from whydiff.tensors.formats import polygraphy, trtexec
from whydiff.tensors.formats.json_text import read_json
from whydiff.tensors.formats.npy import read_npy, read_npz
from whydiff.tensors.formats.protobuf import TEST_DATA_FILE, read_pb
from whydiff.tensors.formats.pytorch import read_pt
from whydiff.tensors.formats.raw import RAW_SUFFIXES, read_raw
from whydiff.tensors.formats.record import Deferred, Key, Record, wrap_read_errors
from whydiff.tensors.formats.safetensors import read_safetensors
from whydiff.tensors.spec import TensorSpec

_CONTAINERS = {".npy": read_npy, ".npz": read_npz, ".pt": read_pt, ".pth": read_pt, ".safetensors": read_safetensors}
SUFFIXES = (*_CONTAINERS, ".pb", ".json", *RAW_SUFFIXES)


def read_file(path: Path, specs: Sequence[TensorSpec], runner: str | None = None) -> list[Record]:
    with wrap_read_errors(path):
        records = _read_records(path, specs, runner)
        if not records:
            raise TensorError("it holds no samples. Save it again.")
    for index, record in enumerate(records):
        record.location = str(path) if len(records) == 1 else f"sample {index} of {path}"
    return records


def _read_records(path: Path, specs: Sequence[TensorSpec], runner: str | None) -> list[Record]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise TensorError("it is not a regular file. Save the tensors to a file first.")
    if suffix in _CONTAINERS:
        with path.open("rb") as file:
            return split_samples(_CONTAINERS[suffix](file, path.stat().st_size), specs)
    if suffix == ".json":
        document = read_json(path)
        if trtexec.is_export(document):
            return [trtexec.read_export(document)]
        content = polygraphy.decode(document, runner)
        if not all(isinstance(item, dict) for item in (content if isinstance(content, list) else [content])):
            raise TensorError("it is neither Polygraphy's nor trtexec's JSON, nor an object of tensors. Use .npz.")
        return split_samples(content, specs)
    if suffix == ".pb":
        name, value = read_pb(path, specs)
        numbered = TEST_DATA_FILE.fullmatch(path.name)
        # Published test data often carries stale names, and is meant to be matched by position.
        if numbered and all(spec.name != name for spec in specs):
            return [Record({int(numbered["position"]): value})]
        return [Record({name or 0: value})]
    if dump := trtexec.DUMP_FILE.fullmatch(path.name):
        return [Record(dict([trtexec.read_dump(path, dump, specs)]))]
    if suffix in RAW_SUFFIXES:
        return [Record({0: Deferred(partial(read_raw, path))})]
    raise TensorError(f"its ending names no known format. Give a directory, or one of {', '.join(SUFFIXES)}.")


def split_samples(content: Any, specs: Sequence[TensorSpec]) -> list[Record]:
    """The samples in a tensor, a dict of tensors, a tuple or list in the model's order, or a list of samples."""
    if isinstance(content, Mapping):
        return [Record({_parse_key(name, specs): value for name, value in content.items()})]
    if not isinstance(content, list | tuple):
        return [Record({0: content})]
    if all(isinstance(item, Mapping) for item in content):
        return [record for item in content for record in split_samples(item, specs)]
    if len(specs) == 1 and isinstance(content, list):
        if specs[0].is_sequence:
            return [Record({0: content})]
        return [Record(dict(enumerate(item)) if isinstance(item, tuple) else {0: item}) for item in content]
    nested = all(isinstance(item, list | tuple) for item in content) and not all(spec.is_sequence for spec in specs)
    return [Record(dict(enumerate(item))) for item in (content if nested else [content])]


def _parse_key(name: object, specs: Sequence[TensorSpec]) -> Key:
    unnamed = re.fullmatch(r"arr_([0-9]{1,6})", str(name))
    return int(unnamed[1]) if unnamed and all(spec.name != name for spec in specs) else str(name)

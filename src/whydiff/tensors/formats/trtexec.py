"""What trtexec writes with --exportOutput and --dumpRawBindingsToFile."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from whydiff.errors import TensorError
from whydiff.tensors.dtypes import convert_losslessly, is_float
from whydiff.tensors.formats.raw import read_raw
from whydiff.tensors.formats.record import Deferred, Key, Record
from whydiff.tensors.spec import Array, TensorSpec

# From trtexec's source: significant digits printed, characters in a file name, and those kept at each end.
PRINTED_DIGITS, _MAX_FILE_NAME, _KEPT_AT_EACH_END = 6, 150, 73
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_TYPES |= {"fp8": "float8_e4m3fn", "fp4": "float4_e2m1fn", "e8m0": "float8_e8m0fnu"}
_TYPES |= {name: name for name in ("int4", "int8", "uint8", "int32", "int64", "bool")}
DUMP_FILE = re.compile(
    rf"(?P<name>.+)\.(?P<role>input|output)\.(?P<shape>(?:[0-9]+\.)*|\.)(?P<type>{'|'.join(_TYPES)})\.raw"
)


def is_export(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and isinstance(first.get("name"), str) and "dimensions" in first


def read_export(document: list[dict[str, Any]]) -> Record:
    values: dict[Key, Any] = {entry["name"]: Deferred(partial(_read_exported_tensor, entry)) for entry in document}
    if len(values) < len(document):
        raise TensorError("it lists a tensor twice. Give one file for each run of trtexec.")
    return Record(values, digits=PRINTED_DIGITS)


def _read_exported_tensor(entry: dict[str, Any], spec: TensorSpec) -> Array:
    shape = [int(axis) for axis in entry["dimensions"].split("x") if axis not in ("", "scalar")]
    array = np.array(entry["values"])
    if array.dtype.kind not in "biuf":
        raise TensorError("some of its values are not numbers. Export it again.")
    if array.size != math.prod(shape):
        raise TensorError(f"it has {array.size:,} values for the dimensions {entry['dimensions']}. Export it again.")
    array = array.reshape(shape)
    # The text has no type. float32 holds six digits, whichever narrower type the engine gave.
    with suppress(TensorError):
        narrow = is_float(spec.dtype) and spec.dtype.itemsize <= 4
        return convert_losslessly(
            array.astype(np.float64) if narrow else array, np.dtype("f4") if narrow else spec.dtype
        )
    return array


def read_dump(path: Path, dump: re.Match[str], specs: Sequence[TensorSpec]) -> tuple[str, Array]:
    """The model's name for the tensor, and its value."""
    suffix = path.name[dump.end("name") :]
    names = [spec.name for spec in specs if path.name in (spec.name + suffix, _sanitize_file_name(spec.name + suffix))]
    if len(names) > 1:
        raise TensorError(f"trtexec gives this file name to both {names[0]!r} and {names[1]!r}. Pass it as NAME=FILE.")
    shape = tuple(int(axis) for axis in dump["shape"].split(".") if axis)
    name = names[0] if names else dump["name"]
    return name, read_raw(path, TensorSpec(name, np.dtype(_TYPES[dump["type"]]), shape))


def _sanitize_file_name(text: str) -> str:
    safe = re.sub(rb"[^A-Za-z0-9._,-]", b"_", text.encode()).decode()
    return safe if len(safe) <= _MAX_FILE_NAME else f"{safe[:_KEPT_AT_EACH_END]}...{safe[-_KEPT_AT_EACH_END:]}"

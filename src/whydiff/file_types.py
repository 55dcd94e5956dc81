"""Recognises the file types that whydiff writes, without loading large files."""

import json
import mmap
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

# Bytes read from a text file. Chosen to hold a whole report, except one with thousands of findings or outputs.
_MAX_HEADER_BYTES = 1 << 20
# Top-level protobuf fields, one per opset, function or metadata entry. Chosen far above what exporters write.
_MAX_MODEL_FIELDS = 100_000
# From the protobuf encoding and from ModelProto in onnx.proto.
_MAX_VARINT_BYTES, _VARINT, _LENGTH_DELIMITED = 10, 0, 2
_IR_VERSION_FIELD, _GRAPH_FIELD = (1, _VARINT), (7, _LENGTH_DELIMITED)
_REPORT_KEYS = {"format_version", "command", "verdict", "evidence", "floor"}


@dataclass(frozen=True)
class FileType:
    description: str
    # Takes a non-empty file, and returns False or raises ValueError if it has another type.
    matches: Callable[[BinaryIO], bool]


def _match_header(pattern: bytes) -> Callable[[BinaryIO], bool]:
    return lambda file: re.match(pattern, file.read(_MAX_HEADER_BYTES)) is not None


def _is_report(file: BinaryIO) -> bool:
    header = file.read(_MAX_HEADER_BYTES)
    if file.read(1):
        return re.match(rb'\{\s*"command": "\w+",\s*"verdict": "\w+",\s*"evidence": ', header) is not None
    content = json.loads(header)
    return isinstance(content, dict) and content.keys() >= _REPORT_KEYS


def _is_model(file: BinaryIO) -> bool:
    """Seeks from one top-level protobuf field to the next, so the graph and the weights are not read."""
    size, fields = os.fstat(file.fileno()).st_size, set()
    for _ in range(_MAX_MODEL_FIELDS):
        number, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        end = file.tell() + (value if wire_type == _LENGTH_DELIMITED else 0)
        if not number or wire_type not in (_VARINT, _LENGTH_DELIMITED) or end > size:
            return False
        fields.add((number, wire_type))
        if file.seek(end) == size:
            return fields >= {_IR_VERSION_FIELD, _GRAPH_FIELD}
    return False


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value
    raise ValueError(f"A varint is longer than {_MAX_VARINT_BYTES} bytes.")


def create_external_data_type(model_path: Path) -> FileType:
    """Returns the type of the files that the existing model at `model_path` references as external data."""

    def is_referenced(file: BinaryIO) -> bool:
        if not model_path.is_file():
            return False
        name = Path(file.name).name
        with model_path.open("rb") as model, mmap.mmap(model.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(_encode_location(location)) >= 0 for location in (name, f"./{name}"))

    return FileType(f"external data of {model_path}", is_referenced)


def _encode_location(location: str) -> bytes:
    """Returns the serialized entry of TensorProto.external_data that references `location`."""
    from onnx import StringStringEntryProto

    return StringStringEntryProto(key="location", value=location).SerializeToString()


ONNX_MODEL = FileType("an ONNX model", _is_model)
JSON_REPORT = FileType("a whydiff JSON report", _is_report)
HTML_REPORT = FileType(
    "a whydiff HTML report",
    _match_header(
        rb'<!DOCTYPE html>\s*<html lang="en">\s*<head>\s*(?:<meta [^>]*>\s*)+<title>[A-Z ]+: [^<]* - whydiff</title>'
    ),
)
RUNNER_SCRIPT = FileType(
    "a whydiff runner", _match_header(rb'#!.*\n"""Builds an ONNX model with TensorRT.*\s+python3 tensorrt_runner\.py ')
)

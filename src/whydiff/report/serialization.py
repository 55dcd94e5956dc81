"""A report as JSON, and back, within the limits that docs/json.md states."""

from __future__ import annotations

import json
import math
import os
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args, get_origin

from whydiff.errors import ReportError
from whydiff.report.model import FORMAT_VERSION, Report
from whydiff.report.wording import escape_unprintable, truncate_middle

if TYPE_CHECKING:
    from cattrs import Converter

# The documented limits on file size, nesting levels and integer magnitude.
MAX_BYTES, MAX_DEPTH, MAX_INTEGER = 128 << 20, 32, 2**63 - 1
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a 64-bit whole number", list: "a list", dict: "an object"}
_NEXT_STEP = "Give the file that --json wrote, or run whydiff again to write a new one."


def to_json(report: Report) -> str:
    """Strict JSON in ASCII: a number that is not finite becomes null, and an absent value has no key."""
    return json.dumps(_create_converter().unstructure(report), indent=2, allow_nan=False) + "\n"


def from_json(text: str | bytes) -> Report:
    return _read_report(text, "This")


def load_report(path: str | os.PathLike[str]) -> Report:
    name = escape_unprintable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ReportError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}. {_NEXT_STEP}") from error
    return _read_report(content, name)


def _read_report(content: str | bytes, name: str) -> Report:
    try:
        data = _parse_json(content)
        if not isinstance(data, dict) or "format_version" not in data:
            raise ValueError("it has no format_version")
        version = _structure_field("format_version", data["format_version"], int)
        if version > FORMAT_VERSION:
            raise ReportError(f"{name} is in format {version}, newer than {FORMAT_VERSION}. Upgrade whydiff.")
        if version < 1:
            raise ValueError(f"there is no format {version}")
        return _structure_field("", _migrate_report(data, version), Report)
    except ValueError as error:
        raise ReportError(f"{name} is not a whydiff report: {str(error).lstrip('.')}. {_NEXT_STEP}") from error


def _migrate_report(data: dict[str, Any], version: int) -> dict[str, Any]:
    """Format 2 only adds values of `mistake`, so every field of format 1 keeps its value."""
    return data | {"format_version": 2} if version == 1 else data


def _parse_json(content: str | bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    try:
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else content.removeprefix("\ufeff")
        data = json.loads(text, parse_constant=_reject_constant, parse_int=_parse_integer)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise too_deep from None
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return data


def _reject_constant(token: str) -> NoReturn:
    raise ValueError(f"it holds {token}, which JSON does not allow")


def _parse_integer(digits: str) -> int | float:
    """Reads a very long integer as a float, which takes linear time and cannot overflow."""
    return int(digits) if len(digits) <= len(str(-MAX_INTEGER)) else float(digits)


@cache
def _create_converter() -> Converter:
    """By default cattrs coerces mistyped values, writes None as null and collects an error for every list item."""
    from cattrs import Converter, gen

    def create_structure_hook(cls: Any) -> Any:
        structure = gen.make_dict_structure_fn(cls, converter)
        return lambda value, hint: structure(_require_type(value, dict), hint)

    def create_unstructure_hook(cls: Any) -> Any:
        optional: Any = {each.name: gen.override(omit_if_default=True) for each in fields(cls) if each.default is None}
        return gen.make_dict_unstructure_fn(cls, converter, **optional)

    converter = Converter()
    for scalar in (str, bool, int):
        converter.register_structure_hook(scalar, _require_type)
        # The conversion turns numpy's scalars into Python's.
        converter.register_unstructure_hook(scalar, scalar)
    converter.register_unstructure_hook(float, lambda value: float(value) if math.isfinite(value) else None)
    converter.register_structure_hook_func(lambda hint: bool(get_args(hint)), _structure_value)
    converter.register_structure_hook(float, _structure_value)
    converter.register_structure_hook_factory(is_dataclass, create_structure_hook)
    converter.register_unstructure_hook_factory(is_dataclass, create_unstructure_hook)
    return converter


def _structure_value(value: Any, hint: Any) -> Any:
    arguments = get_args(hint)
    if hint is float:
        if value is not None and type(value) not in (int, float):
            raise ValueError(" must be a number or null")
        return float(value) if value is not None and math.isfinite(value) else math.inf
    if NoneType in arguments:
        return _structure_field("", value, arguments[0])
    if get_origin(hint) is Literal:
        if value not in arguments:
            raise ValueError(f" must be one of {', '.join(arguments)}")
        return value
    if get_origin(hint) is tuple:
        return tuple(_structure_field(f"[{i}]", v, arguments[0]) for i, v in enumerate(_require_type(value, list)))
    items = _require_type(value, dict).items()
    return {key: _structure_field(f".{truncate_middle(key)}", item, arguments[1]) for key, item in items}


def _structure_field(path: str, value: Any, hint: Any) -> Any:
    """Raises a ValueError whose message starts with the path of the first invalid field."""
    try:
        return _create_converter().structure(value, hint)
    except (ValueError, ExceptionGroup) as error:
        cause: Any = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
            path += f".{cause.__notes__[-1].name}"
        raise ValueError(f"{path} is missing" if isinstance(cause, KeyError) else f"{path}{cause}") from None


def _require_type(value: Any, expected_type: Any) -> Any:
    if type(value) is not expected_type or (expected_type is int and not -MAX_INTEGER <= value <= MAX_INTEGER):
        raise ValueError(f" must be {_TYPE_NAMES[expected_type]}")
    return value

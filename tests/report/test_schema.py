from __future__ import annotations

import json
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jsonschema import Draft202012Validator
from report.examples import create_random_report, hints

from whydiff.report import FORMAT_VERSION, Report, load_report, to_json

DOCS = Path(__file__).parents[2] / "docs"
SCHEMA = json.loads((DOCS / "report.schema.json").read_bytes())


def described(hint: Any) -> dict[str, Any]:
    """The schema that a type hint calls for. Checks the definition of each dataclass on the way."""
    generic_type, arguments = get_origin(hint), get_args(hint)
    if isinstance(hint, type) and is_dataclass(hint):
        assert SCHEMA["$defs"][hint.__name__] == definition(hint)
        return {"$ref": f"#/$defs/{hint.__name__}"}
    if generic_type is Literal:
        return {"enum": list(arguments)}
    if generic_type is tuple:
        return {"type": "array", "items": described(arguments[0])}
    if generic_type is dict:
        return {"type": "object", "additionalProperties": described(arguments[1])}
    if arguments:
        return described(arguments[0])
    return {"type": {str: "string", int: "integer", bool: "boolean", float: ["number", "null"]}[hint]}


def definition(cls: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "required": [each.name for each in fields(cls) if each.default is MISSING and each.default_factory is MISSING],
        "properties": {name: described(hint) for name, hint in hints(cls).items()},
    }


def test_the_schema_agrees_with_the_dataclasses() -> None:
    expected = definition(Report)
    assert SCHEMA["properties"] == expected["properties"] | {"format_version": {"const": FORMAT_VERSION}}
    assert SCHEMA["required"] == [*expected["required"], "findings", "format_version"]


def test_json_reports_are_valid() -> None:
    Draft202012Validator.check_schema(SCHEMA)
    validator = Draft202012Validator(SCHEMA)
    for stored in Path(__file__).parent.glob("format-1*.json"):
        validator.validate(json.loads(to_json(load_report(stored))))
    for seed in range(30):
        validator.validate(json.loads(to_json(create_random_report(seed))))
    assert not validator.is_valid({"verdict": "match"})


def test_the_manual_names_every_field() -> None:
    manual = (DOCS / "json.md").read_text(encoding="utf-8")
    names = {name for each in (SCHEMA, *SCHEMA["$defs"].values()) for name in each["properties"]}
    assert [name for name in names if f"`{name}`" not in manual and f"`{name}[" not in manual] == []

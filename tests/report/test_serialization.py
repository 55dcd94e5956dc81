from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from report.examples import DIAGNOSE, OVERFLOW, create_random_report

from whydiff.errors import ReportError
from whydiff.report import from_json, load_report, serialization, to_html, to_json, to_text

STORED = Path(__file__).with_name("format-1.json")


def edit_stored_report(**changes: Any) -> bytes:
    return json.dumps(json.loads(STORED.read_bytes()) | changes).encode()


def iterate_paths(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every value in a JSON document, with the keys that lead to it."""
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_paths(child, (*path, key))


@pytest.mark.parametrize("stored", sorted(STORED.parent.glob("format-1*.json")), ids=lambda path: path.name)
def test_format_1_migrates_whole(stored: Path) -> None:
    original, migrated = json.loads(stored.read_bytes()), json.loads(to_json(load_report(stored)))
    assert (original.pop("format_version"), migrated["format_version"]) == (1, 2)
    migrated_values = dict(iterate_paths(migrated))
    for path, value in iterate_paths(original):
        assert isinstance(value, dict | list) or migrated_values[path] == value, path


def test_random_reports_survive_a_round_trip() -> None:
    for seed in range(200):
        report = create_random_report(seed)
        assert from_json(to_json(report).encode("ascii")) == report, seed


def test_the_contract_keys_are_always_there_and_absent_values_are_not() -> None:
    healthy = json.loads(to_json(replace(DIAGNOSE, verdict="match", findings=())))
    assert (healthy["verdict"], healthy["findings"], healthy["cost"]["target_builds"]) == ("match", [], 2)
    assert "fix" not in healthy
    harness = replace(OVERFLOW, cause="harness", nodes=(), mistake="layout")
    first, second = json.loads(to_json(replace(DIAGNOSE, findings=(OVERFLOW, harness))))["findings"]
    assert "mistake" not in first
    assert (second["cause"], second["nodes"], second["mistake"]) == ("harness", [], "layout")


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_is_null_and_loads_as_infinity(value: float) -> None:
    text = to_json(replace(DIAGNOSE, error=value, predicted_error=value))
    assert json.loads(text)["error"] is None
    assert from_json(text) == replace(DIAGNOSE, error=math.inf, predicted_error=math.inf)


def test_numpy_scalars_are_serialized() -> None:
    scalars: dict[str, Any] = {"seconds": np.float32(0.5), "target_builds": np.int64(3)}
    cost = from_json(to_json(replace(DIAGNOSE, cost=replace(DIAGNOSE.cost, **scalars)))).cost
    assert (cost.seconds, cost.target_builds) == (0.5, 3)


def test_a_byte_order_mark_crlf_and_unknown_keys_are_fine(tmp_path: Path) -> None:
    path = tmp_path / "report.json"
    path.write_bytes(b"\xef\xbb\xbf" + edit_stored_report(later={"a": [1]}).replace(b"{", b"{\r\n"))
    assert load_report(path) == from_json(path.read_text("utf-8")) == load_report(STORED)


REFUSALS = {
    "not valid JSON at line 1": b"",
    "not UTF-8": "{}".encode("utf-16"),
    "no format_version": b"[]",
    "is missing": b'{"format_version": 1}',
    "format 3.*Upgrade whydiff": b'{"format_version": 3}',
    "mistake must be one of layout": STORED.read_bytes().replace(b'"layout"', b'"other"'),
    "no format 0": edit_stored_report(format_version=0),
    "format_version must be": edit_stored_report(format_version=True),
    "verdict must be one of match": edit_stored_report(verdict="fine"),
    "error must be a number": edit_stored_report(error="0.1"),
    r"notes\[1\] must be text": edit_stored_report(notes=["a", None]),
    "findings must be a list": edit_stored_report(findings={}),
    "cost must be an object": edit_stored_report(cost=[]),
    "cost.seconds is missing": edit_stored_report(cost={"target_builds": 1, "cached_builds": 0}),
    r"findings\[0\].cause must be one of": edit_stored_report(findings=[{"cause": []}]),
    "versions.onnx must be text": edit_stored_report(versions={"onnx": 1}),
    "pass_mark must be text": edit_stored_report(pass_mark=None),
    "64-bit": b'{"format_version": ' + b"9" * 100_000 + b"}",
    "holds NaN": edit_stored_report(error=math.nan),
    "nested": b"[" * 100_000,
    "32 levels": edit_stored_report(later=json.loads("[" * 32 + "]" * 32)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_the_file_and_the_cause(cause: str, tmp_path: Path) -> None:
    path = tmp_path / "saved.json"
    path.write_bytes(REFUSALS[cause])
    with pytest.raises(ReportError, match=f"saved.json .*{cause}"):
        load_report(path)


def test_a_missing_file_a_directory_and_a_huge_file_are_refused(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(ReportError, match=r"Cannot read .* Give the file that --json wrote"):
            load_report(path)
    monkeypatch.setattr(serialization, "MAX_BYTES", 100)
    with pytest.raises(ReportError, match="larger than"):
        load_report(STORED)


def mutate_stored_report(rng: random.Random) -> bytes:
    content = STORED.read_bytes()
    if rng.random() < 0.3:
        at = rng.randrange(len(content))
        return content[:at] + rng.randbytes(rng.randrange(2)) + content[at + rng.randrange(4) :]
    data = json.loads(content)
    values = dict(iterate_paths(data))
    edge_values: Any = (
        None,
        True,
        0,
        -1,
        2**63 - 1,
        10**400,
        1e308,
        5e-324,
        "",
        "\ud800\x1b",
        [],
        {},
        [[]],
        [0],
        ["a"],
    )
    for path in rng.sample(list(values)[1:], rng.randrange(1, 3)):
        parent = values[path[:-1]]
        if isinstance(parent, dict) and rng.random() < 0.2:
            del parent[path[-1]]
        else:
            same_type = [edge_value for edge_value in edge_values if type(edge_value) is type(values[path])]
            parent[path[-1]] = rng.choice(same_type if rng.random() < 0.6 else edge_values)
    return json.dumps(data).encode()


def test_a_damaged_report_is_refused_or_renders() -> None:
    loaded = 0
    for seed in range(600):
        try:
            report = from_json(mutate_stored_report(random.Random(seed)))
        except ReportError:
            continue
        loaded += 1
        for render in (to_text, to_html, to_json):
            assert render(report).encode(), seed
    assert 100 < loaded < 500

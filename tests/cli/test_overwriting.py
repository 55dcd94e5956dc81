"""A command replaces only a file of the type that it writes."""

import json
import os
from pathlib import Path

import onnx
import pytest

from whydiff.errors import OutputError
from whydiff.file_types import JSON_REPORT, ONNX_MODEL
from whydiff.files import check_file_type

FIX = "fix", "model.onnx", "--target", "emulate", "--output", "fixed.onnx"
UNRELATED_CONTENTS = [
    b"notes",
    b'{"command": "fix", "format_version": 1}',
    b"[" * 100_000,
    b"<!DOCTYPE html><html><title>Notes on whydiff</title></html>",
    b'#!/usr/bin/env python3\n"""Another script."""\n',
    b"\x08\x09\x3a\x7ftruncated",
    onnx.helper.make_tensor("weight", onnx.TensorProto.FLOAT, [1], [1.0]).SerializeToString(),
]


@pytest.mark.parametrize(
    "command_line",
    [
        "fix missing.onnx --output existing",
        "diagnose missing.onnx --json existing",
        "diagnose missing.onnx --html existing",
        "demo --output demo --html existing",
        "runner --output existing",
    ],
)
def test_an_unrelated_file_is_refused_before_the_model_is_loaded(command_line, cli):
    for content in UNRELATED_CONTENTS:
        Path("existing").write_bytes(content)
        result = cli(*command_line.split())
        assert result.status == 2 and "would overwrite" in result.err
        assert Path("existing").read_bytes() == content and os.listdir() == ["existing"]


def test_empty_files_and_earlier_results_are_replaced(model, cli):
    for name in ("fixed.onnx", "report.json", "report.html", "tensorrt_runner.py"):
        Path(name).touch()
    for _ in range(2):
        assert cli(*FIX, "--json", "report.json", "--html", "report.html").status == 0
        assert cli("report", "report.json", "--html", "report.html").status == 0
        assert cli("runner").status == 0
    report = json.loads(Path("report.json").read_text())
    for text in (json.dumps(report, sort_keys=True), json.dumps(report | {"notes": ["x" * 2**21]}, indent=2)):
        Path("report.json").write_text(text)
        check_file_type(Path("report.json"), JSON_REPORT)


def test_external_data_is_replaced_only_if_the_existing_model_references_it(model, cli):
    Path("fixed.onnx.data").write_text("notes")
    assert "not external data of fixed.onnx" in cli(*FIX).err
    onnx.save(onnx.load(model), "fixed.onnx", save_as_external_data=True, location="other-fixed.onnx.data")
    assert "not external data of fixed.onnx" in cli(*FIX).err
    os.remove("fixed.onnx.data")
    onnx.save(onnx.load(model), "fixed.onnx", save_as_external_data=True, location="fixed.onnx.data")
    assert cli(*FIX).status == 0


def test_a_large_file_is_not_read():
    path, header = Path("sparse.onnx"), b"\x08\x09\x3a\x80\x80\x80\x80\x80\x01"  # A graph field of 2**35 bytes.
    path.write_bytes(header)
    os.truncate(path, len(header) + 2**35)
    try:
        check_file_type(path, ONNX_MODEL)
        with pytest.raises(OutputError):
            check_file_type(path, JSON_REPORT)
    finally:
        path.unlink()

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from report.examples import DIAGNOSE

import whydiff

SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
FAULTY = ["model.onnx", "--inputs", "model.npz", "--precision", "fp16", "--target", "emulate"]


def load_json_report(path="report.json"):
    report = json.loads(Path(path).read_text())
    jsonschema.validate(report, SCHEMA)
    return report


def parse_next_command(printed):
    argv = shlex.split(printed.partition("Next: ")[2])
    assert argv[0] == "whydiff"
    return argv[1:]


def test_help_imports_no_numpy():
    result = subprocess.run([sys.executable, "-Ximporttime", "-m", "whydiff", "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "diagnose" in result.stdout
    assert "typer" in result.stderr and "numpy" not in result.stderr


@pytest.mark.parametrize("command", ["diagnose", "fix --output f", "reduce --output d", "compare --target emulate"])
def test_verbose_logs_escaped_debug_records_and_is_not_an_api_option(cli, monkeypatch, command):
    def log_and_return(*arguments, **options):
        assert "verbose" not in options
        logging.getLogger("whydiff.diagnosis").debug("node %s", "a\x1b[2J\n")
        return DIAGNOSE

    monkeypatch.setattr(whydiff, command.split()[0], log_and_return)
    assert cli(*command.split(), "model.onnx", "--verbose").err == "whydiff.diagnosis: node a\\x1b[2J\\n\n"
    assert cli(*command.split(), "model.onnx").err == ""


def test_version(cli):
    assert cli("--version").out == f"whydiff {whydiff.__version__}\n"


def test_the_demo_leads_to_a_fix(cli, snapshot):
    first = cli("demo")
    assert first.status == 0 and "overflow" in first.out and not snapshot()
    result = cli(*parse_next_command(cli(*parse_next_command(first.out)).out))
    assert result.status == 0 and Path("fixed.onnx").is_file()
    again = cli("demo")
    assert cli(*parse_next_command(again.out)).status == 0


def test_a_healthy_model(cli, model):
    result = cli("diagnose", model, "--target", "emulate", "--precision", "fp16", "--json", "report.json")
    assert (result.status, result.err, load_json_report()["verdict"]) == (0, "", "expected")
    assert "seeded noise" in result.out


def test_a_tolerance_of_zero_counts(cli, model):
    assert cli("diagnose", model, "--target", "emulate", "--precision", "fp16", "--atol", "0").status == 1


def test_a_json_report_renders_alike(cli, model):
    first = cli("diagnose", *FAULTY, "--json", "report.json", "--html", "first.html")
    assert first.status == 1 and [finding["cause"] for finding in load_json_report()["findings"]] == ["overflow"]
    for _ in range(2):
        assert cli("report", "report.json", "--html", "again.html") == first
    assert Path("again.html").read_text() == Path("first.html").read_text()


@pytest.mark.parametrize("name", ["fixed.onnx", "it's a $model.onnx", "./-m.onnx"])
def test_the_next_command_runs(name, cli, model):
    model.rename(name)
    Path("fixed-2.onnx.data").touch()
    result = cli("diagnose", name, *FAULTY[1:], "--rtol", "0.01", "--atol", "0.01", "--trtexec=--noTF32")
    fixed = cli(*parse_next_command(result.out), "--json", "report.json")
    assert fixed.status == 0 and load_json_report()["fix"]["passed"] and load_json_report()["pass_mark"]
    assert (
        cli("diagnose", parse_next_command(result.out)[-1], "--inputs", "model.npz", "--target", "emulate").status == 0
    )


def test_a_fix_that_is_impossible(cli, model):
    np.save("wrong.npy", np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32))
    result = cli(
        "fix", *FAULTY[:3], "--target", "recorded:wrong.npy", "--output", "fixed.onnx", "--json", "report.json"
    )
    assert result.status == 1 and not load_json_report()["fix"]["passed"] and not Path("fixed.onnx").exists()


def test_reduce(cli, model):
    assert cli("reduce", *FAULTY, "--output", "small", "--json", "report.json").status == 0
    assert load_json_report()["reproducer"] and Path("small/model.onnx").is_file()


def test_compare(cli, model):
    assert cli("compare", model, "--target", "emulate", "--target", "onnxruntime", "--json", "report.json").status == 0
    assert load_json_report()["comparison"]


def test_targets(cli):
    result = cli("targets")
    answers = dict(line.split()[:2] for line in result.out.splitlines())
    assert result.status == 0 and answers["emulate"] == answers["onnxruntime"] == "yes"
    assert all("install" in line.lower() for line in result.out.splitlines() if line.split()[1] == "no")


def test_the_runner_stands_alone(cli):
    assert cli("runner").status == cli("runner").status == 0
    result = subprocess.run([sys.executable, "-I", "tensorrt_runner.py", "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "usage" in result.stdout

import os
import subprocess
import sys

import pytest

from whydiff.errors import TargetError, UsageError
from whydiff.targets import accepts_trtexec, is_target_spec, open_target, registry, survey
from whydiff.targets.trtexec import parse_trtexec

PLUGIN_SOURCE = """
from onnx.reference import ReferenceEvaluator
from onnx_ir import to_proto

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.targets import Cost, Run, Target


class Evaluator(Target):
    def __init__(self, request):
        self.spec, self.name = request.spec, f"ONNX's evaluator {request.argument}".strip()
        self.arithmetic, self.settings, self.cost = Arithmetic(), {}, Cost()

    def run(self, model, samples, **options):
        self.cost.builds += 1
        session = ReferenceEvaluator(to_proto(model))
        return Run([dict(zip(session.output_names, session.run(None, feeds))) for feeds in samples])
"""
ENTRY_POINTS = """[whydiff.targets]
acme = acme_target:Evaluator
broken = acme_missing:Target
emulate = acme_target:Evaluator
"""


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    metadata = tmp_path / "site" / "acme_target-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-target\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (metadata.parent / "acme_target.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(metadata.parent)
    return metadata.parent


def test_an_entry_point_adds_a_target(site_directory, square):
    assert open_target("acme:v2", square).name == "ONNX's evaluator v2"
    assert is_target_spec("acme:v2") and not accepts_trtexec("acme")
    assert not open_target("emulate", square).is_real_runtime
    with pytest.raises(UsageError, match="means nothing to acme"):
        open_target("acme", square, build=parse_trtexec("--fp16"))
    with pytest.raises(TargetError, match=r"command:TEMPLATE, acme\[:ARGUMENT\]"):
        open_target("unknown", square)


def test_survey_lists_working_and_broken_entry_points(site_directory, monkeypatch):
    monkeypatch.setattr(registry, "TARGETS", {"emulate": registry.TARGETS["emulate"]})
    results = survey()
    assert {result.name: result.available for result in results} == {"emulate": True, "acme": True, "broken": False}
    assert "Cannot import acme_missing:Target" in results[-1].detail


def test_the_command_line_imports_an_entry_point_only_to_run_it(site_directory, square, tmp_path):
    def run_cli(*arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site_directory), *sys.path])}
        command = [sys.executable, "-Ximporttime", "-m", "whydiff", "diagnose", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    process = run_cli("--help")
    assert "acme[:ARGUMENT]" in process.stdout and "numpy" not in process.stderr
    assert run_cli(next(tmp_path.rglob("*.onnx")), "--target", "acme").stdout.startswith("MATCH  0.onnx on ONNX's")


@pytest.mark.parametrize("spec", ["tensorrt:", "tensorrt:cpu", "emulate:x", "engine", "recorded:", "command"])
def test_a_spec_must_match_the_syntax_of_its_row(spec, square):
    assert is_target_spec(spec)
    with pytest.raises(TargetError, match="There is no target"):
        open_target(spec, square)

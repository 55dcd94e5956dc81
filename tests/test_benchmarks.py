"""The benchmarks call internal functions, so a change to those can break them."""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from nets import Net

from whydiff.request import open_cases

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])


@pytest.fixture
def net():
    net = Net()
    net.linear("/out", net.input("x", net.normal(8, 16)), 16)
    return net


def test_the_benchmark_names_are_those_in_the_docs():
    text = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    documented = {line.removeprefix("### ") for line in text.splitlines() if line.startswith("### ")}
    assert documented and documented <= import_module("benchmarks.__main__").ALL.keys()


def test_the_accuracy_benchmark_measures_both_errors(net, tmp_path, monkeypatch):
    engines = import_module("benchmarks.engines")
    monkeypatch.setattr(engines, "open_cases", lambda model, _, request: open_cases(model, ["emulate"], request))
    model = net.save(tmp_path / "model.onnx", "/out/Add:0")
    np.savez(engines.get_inputs_path(model), **net.feeds)
    predicted, observed = engines.measure_errors(model, "fp16")
    assert 1e-5 < predicted < 1e-2 and 1e-5 < observed < 1e-2


def test_the_node_test_benchmark_runs_a_model(net):
    model = net.model("/out/Add:0").SerializeToString()
    outputs = import_module("benchmarks.node_tests").run_runtime("onnxruntime", model, net.feeds)
    assert outputs["/out/Add:0"].shape == (8, 16)

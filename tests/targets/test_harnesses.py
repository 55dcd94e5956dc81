"""Targets that are the user's own: a command, saved outputs, a function."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from whydiff.errors import TargetCrashedError, TargetError, TargetFailedError, TensorError, UsageError
from whydiff.graph import save_model
from whydiff.targets import open_target
from whydiff.targets.trtexec import parse_trtexec
from whydiff.targets.worker import RUNNERS

X, Z = {"x": np.float32([1, 2, 3])}, {"x": np.float32([5])}


def shell(script):
    return f"command:sh -c {shlex.quote(script + ' # {model} {inputs} {outputs}')}"


def has_ended(pid):
    for _ in range(100):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        if state[:1] in ("", "Z"):
            return True
        time.sleep(0.02)
    return False


def test_a_command_gets_one_file_and_paths_that_suit_a_shell(make, tmp_path, monkeypatch):
    (tmp_path / "a b;c").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b;c"))
    model = make("(float[n] x) => (float[n] y) { s = ReduceSum(W)  y = Mul(x, s) }", W=np.ones(500, np.float32))
    runner = shlex.join([sys.executable, str(RUNNERS / "onnxruntime_runner.py")])
    spec = shell(f"cp {{model}} {tmp_path}/far.onnx && {runner} {tmp_path}/far.onnx {{inputs}} {{outputs}}")
    target = open_target(spec, model, build=parse_trtexec("--fp16"))
    run = target.run(model, [X, Z])
    assert [outputs["y"].tolist() for outputs in run.outputs] == [[500, 1000, 1500], [2500]]
    assert (target.cost.builds, run.repeat, target.has_harness) == (2, None, True)
    assert not target.arithmetic.obeys_types


def test_a_changed_command_is_not_answered_from_the_cache(square, tmp_path):
    def session(answer):
        np.savez(tmp_path / "answer.npz", y=np.float32([answer]))
        target = open_target(shell(f"cp {tmp_path}/answer.npz {{outputs}}"), square)
        answers = [target.run(square, [sample]).outputs[0]["y"][0] for sample in (X, Z)]
        return answers, target.cost.builds

    assert [session(1), session(1), session(2)] == [([1, 1], 2), ([1, 1], 1), ([2, 2], 2)]


@pytest.mark.parametrize(
    ("script", "kind", "message"),
    [
        ("kill -SEGV $$", TargetCrashedError, "SIGSEGV"),
        ("exit 134", TargetCrashedError, "SIGABRT"),
        ("echo start; echo Error: no kernel; echo bye; exit 1", TargetFailedError, "failed: Error: no kernel$"),
        ("true", TargetFailedError, "wrote no outputs"),
        ("head -c 90 {inputs} > {outputs}", TargetFailedError, "cannot be used"),
        ("cp {inputs} {outputs}", TargetFailedError, "no output 'y'; it gave 'x'"),
        ("no-such-program", TargetError, "cannot run here"),
    ],
)
def test_a_command_that_fails(square, script, kind, message):
    with pytest.raises(TargetError, match=message) as raised:
        open_target(shell(script), square).run(square, [X])
    assert raised.type is kind


@pytest.mark.parametrize("template", ["run {model}", "run '{model} {inputs} {outputs}"])
def test_a_malformed_template(square, template):
    with pytest.raises(UsageError):
        open_target(f"command:{template}", square)


def test_a_hang_ends_with_all_its_children(square, tmp_path):
    with pytest.raises(TargetCrashedError, match="--timeout"):
        open_target(shell(f"sleep 60 & echo $! > {tmp_path}/pid; wait"), square, timeout=0.5).run(square, [X])
    assert has_ended((tmp_path / "pid").read_text().strip())


def test_an_interrupt_leaves_no_process_and_no_file(square, tmp_path):
    save_model(square, tmp_path / "m.onnx")
    (tmp_path / "temp").mkdir()
    code = (
        "import sys, pathlib, signal, numpy; from whydiff import graph, targets;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); m = graph.load_model(pathlib.Path('m.onnx'));"
        "targets.open_target(sys.argv[1], m).run(m, [{'x': numpy.ones(1)}])"
    )
    spec = shell("sleep 0.2; echo $$ > pid; kill -INT $PPID; sleep 60")
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    done = subprocess.run([sys.executable, "-c", code, spec], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == -signal.SIGINT
    assert has_ended((tmp_path / "pid").read_text().strip())
    assert not list((tmp_path / "temp").glob("whydiff*"))


def test_recorded_outputs(square, tmp_path):
    np.savez(tmp_path / "out.npz", y=np.float32([1, 4, 9]))
    target = open_target(f"recorded:{tmp_path / 'out.npz'}", square)
    assert target.run(square, [X]).outputs[0]["y"].tolist() == [1, 4, 9]
    assert (target.cost.builds, target.runs_new_models, target.paths) == (0, False, (Path(tmp_path / "out.npz"),))
    with pytest.raises(TensorError, match=r"is 1 in .* but 2"):
        target.run(square, [X, Z])


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: (y,), lambda y: {"y": y.astype(np.float64)}])
def test_a_function_may_mutate_its_inputs(square, wrap):
    run = open_target(lambda feeds: wrap(np.square(feeds["x"], out=feeds["x"])), square).run(square, [X, Z])
    assert [outputs["y"].tolist() for outputs in (*run.outputs, run.repeat)] == [[1, 4, 9], [25], [1, 4, 9]]
    assert run.repeat["y"].dtype == np.float32


def test_a_function_may_return_torch_tensors(square):
    torch = pytest.importorskip("torch")
    target = open_target(lambda feeds: torch.tensor(feeds["x"], requires_grad=True).bfloat16() ** 2, square)
    assert target.run(square, [X]).outputs[0]["y"].tolist() == [1, 4, 9]


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda feeds: feeds["image"], "KeyError"), (lambda feeds: None, "0 of"), (lambda feeds: feeds, "none of")],
)
def test_a_function_that_fails(square, function, message):
    with pytest.raises(TargetFailedError, match=message):
        open_target(function, square).run(square, [X])

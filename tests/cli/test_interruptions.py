"""Signals, a full disk and runs side by side. These need processes of their own."""

import os
import resource
import shlex
import signal
import subprocess
import sys

import onnx
import pytest

import whydiff
from whydiff.targets.process import execute


def shell(script):
    return f"command:sh -c {shlex.quote(script)} sh {{model}} {{inputs}} {{outputs}}"


@pytest.fixture
def start(directory):
    """Starts whydiff, with its temporary directory inside the working directory."""
    (directory / "temp").mkdir()

    def start(*arguments, max_bytes=None):
        def prepare():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if max_bytes:
                resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

        return subprocess.Popen(
            [sys.executable, "-B", "-m", "whydiff", *map(str, arguments)],
            env=os.environ | {"TMPDIR": str(directory / "temp")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=prepare,
        )

    return start


@pytest.fixture
def save_external_model(model):
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    return model


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(number, save_external_model, start, snapshot, tmp_path):
    onnx.save(onnx.load("model.onnx"), "fixed.onnx")
    before = snapshot()
    target = shell(f"echo $$ > {tmp_path}/pid; kill -{int(number)} $PPID; exec sleep 60")
    run = start("fix", save_external_model, "--output", "fixed.onnx", "--target", target, "--json", "report.json")
    assert "Traceback" not in run.communicate()[0] and run.returncode == 128 + number
    assert snapshot() == before and not os.listdir("temp")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


# Sends SIGINT during one import and, like a C extension, converts the resulting exception to ImportError.
INTERRUPTING_ENTRY_POINT = """
import signal, sys, time

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            try:
                signal.raise_signal(signal.SIGINT)
                time.sleep({import_seconds})
            except KeyboardInterrupt as error:
                raise ImportError("initialization failed") if {is_extension} else error

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
from whydiff.cli import main
main()
"""


@pytest.mark.parametrize(
    ("module", "import_seconds", "is_extension"),
    [
        ("whydiff.cli.signals", 0, False),
        ("whydiff.errors", 0, False),
        ("typer", 600, False),
        ("numpy._core._multiarray_umath", 0.05, True),
        ("onnxruntime.capi.onnxruntime_pybind11_state", 0.05, True),
    ],
)
def test_sigint_during_an_import_exits_with_130(module, import_seconds, is_extension):
    source = INTERRUPTING_ENTRY_POINT.format(module=module, import_seconds=import_seconds, is_extension=is_extension)
    process = subprocess.run([sys.executable, "-c", source, "demo"], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (130, "")


@pytest.mark.parametrize("import_seconds", [0.05, 600])
def test_sigint_is_deferred_while_a_c_extension_loads(import_seconds):
    source = f"""
import _imp, signal, sys, time, whydiff.cli

def exec_dynamic(module, original=_imp.exec_dynamic):
    if module.__name__.endswith("_multiarray_umath"):
        signal.raise_signal(signal.SIGINT)
        print("not interrupted")
        time.sleep({import_seconds})
    return original(module)

signal.signal(signal.SIGINT, signal.default_int_handler)
_imp.exec_dynamic = exec_dynamic
whydiff.cli.main()
"""
    process = subprocess.run([sys.executable, "-c", source, "demo"], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (130, "not interrupted\n", "")


def test_importing_the_entry_point_loads_no_other_module():
    source = "import sys; before = set(sys.modules); import whydiff.cli; print(*sorted(set(sys.modules) - before))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).split() == ["whydiff", "whydiff.cli"]


def test_an_interrupt_while_a_program_starts():
    class Interrupting:
        def __fspath__(self):
            signal.raise_signal(signal.SIGINT)
            return "60"

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as stop:
            execute("sleep", ["sleep", Interrupting()], 60, {})
    finally:
        signal.signal(signal.SIGINT, previous)
    (child,) = (entry.locals["child"] for entry in stop.traceback if entry.name == "execute")
    assert child.returncode == -signal.SIGKILL


@pytest.mark.parametrize("target", ["emulate", "onnxruntime"])
def test_a_full_disk_keeps_the_earlier_file(target, model, start, snapshot):
    onnx.save(onnx.load("model.onnx"), "fixed.onnx")
    before = snapshot()
    run = start("fix", model, "--output", "fixed.onnx", "--target", target, max_bytes=3000)
    (message,) = run.communicate()[0].splitlines()
    assert run.returncode == 2 and "Cannot write" in message
    assert snapshot() == before and not os.listdir("temp")


def test_a_killed_worker_is_reported_and_not_cached(save_external_model, snapshot, cache_directory):
    before = snapshot()
    report = whydiff.diagnose(save_external_model, target=shell('echo half > "$3"; kill -KILL $$'))
    assert not report.ok and "SIGKILL" in report.findings[0].detail
    assert snapshot() == before and not list(cache_directory.glob("*"))


def test_two_runs_share_the_cache(save_external_model, start, snapshot, cache_directory):
    before = snapshot()
    runs = [start("diagnose", save_external_model, "--target", "onnxruntime") for _ in range(2)]
    assert all(run.communicate()[0].startswith("MATCH") for run in runs)
    assert snapshot() == before and [path.suffix for path in cache_directory.iterdir()] == [".zip"]
    assert whydiff.diagnose(save_external_model, target="onnxruntime").verdict == "match"

import os
import signal
import sys
from types import SimpleNamespace

import pytest
from nets import Net

from whydiff.cli import main


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """An empty working directory."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process."""

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["whydiff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return SimpleNamespace(status=stop.value.code or 0, **capsys.readouterr()._asdict())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield cli
    for item in handlers.items():
        signal.signal(*item)


@pytest.fixture
def model(directory):
    """model.onnx, whose norm overflows in fp16 on model.npz and on no ordinary input."""
    net = Net()
    x = net.normal(8, 32)
    x[3, 5] = 400
    return net.save(directory / "model.onnx", net.linear("head", net.norm("norm", net.input("x", x)), 32), dynamic=True)


@pytest.fixture
def snapshot(directory):
    return lambda: {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def read_only(monkeypatch):
    """Makes a directory read-only. Root may write anywhere, so it is told what others would be."""
    directories, access = [], os.access

    def read_only(directory):
        directory.chmod(0o555)
        directories.append(directory.resolve())

    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, **rest: (
            access(path, mode, **rest) and not (mode & os.W_OK and os.path.realpath(path) in map(str, directories))
        ),
    )
    yield read_only
    for each in directories:
        each.chmod(0o755)

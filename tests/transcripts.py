"""Runs the commands in a page's ```console blocks, and checks the answers that the page shows.

A command starts with `$ ` and may go on after a backslash. Of the lines shown below it, those that start with a
verdict, a cause or `whydiff:` must appear in its output. Line breaks may differ, `...` stands for any text, and so that
pages hold on every CPU, a measured figure or a version stands for any other.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import get_args
from unittest import mock

from whydiff.cli import main
from whydiff.records import Cause

_BLOCK = re.compile(r"^```console\n(.*?)^```", re.M | re.S)
_STEP = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_CHECKED_LINE = re.compile(
    rf"[A-Z]{{3,}}(?: [A-Z]+)*  |whydiff: |(?:Observed: |Predicted: )?(?:{'|'.join(get_args(Cause))})\b"
)
_NUMBER = re.compile(r"(?<![\w/.])\d+(?:\.\d|e[-+]\d)[\w.+-]*(?<![.])|(?<=error )\d+\b|(?<=gives )\d+\b")


def check_transcripts(markdown_path, working_directory):
    """Runs the page's commands in order, in `working_directory`. Returns what each one printed."""
    text = Path(markdown_path).read_text(encoding="utf-8")
    printed = []
    for command, shown in (step for block in _BLOCK.findall(text) for step in _STEP.findall(block)):
        with _enter_directory(working_directory):
            status, output = _run_command(command.replace("\\\n", " "))
        context = f"{markdown_path}\n$ {command}\n{output}"
        allowed = (2,) if shown.startswith("whydiff: ") else (0, 1) if command.startswith("whydiff ") else (0,)
        assert status in allowed, f"Exit status {status} in {context}"
        for line in filter(_CHECKED_LINE.match, shown.splitlines()):
            assert re.search(_create_pattern(line), " ".join(output.split())), f"No line {line!r} in {context}"
        printed.append(output)
    return printed


def _create_pattern(line):
    parts = " ".join(line.split()).split("...")
    return ".*".join(r"\d[\w.+-]*".join(map(re.escape, _NUMBER.split(part.strip()))) for part in parts)


@contextmanager
def _enter_directory(directory):
    before = Path.cwd()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with mock.patch.dict(os.environ, PATH=path, COLUMNS="100"):
        os.chdir(directory)
        try:
            yield
        finally:
            os.chdir(before)


def _run_command(command):
    """A plain whydiff command runs in this process, which saves the imports. Anything else goes to a shell."""
    unquoted = re.sub(r"'[^']*'|\"[^\"$`]*\"", "", command)
    if not command.startswith("whydiff ") or re.search(r"[|&;<>$*`]", unquoted):
        program = f'whydiff() {{ {shlex.quote(sys.executable)} -m whydiff "$@"; }}; {command}'
        process = subprocess.run(
            program, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        )
        return process.returncode, process.stdout
    output, argv = StringIO(), shlex.split(command, comments=True)
    # main() would leave its signal handlers behind.
    with mock.patch.object(sys, "argv", argv), mock.patch("signal.signal"):
        try:
            with redirect_stdout(output), redirect_stderr(output):
                main()
        except SystemExit as stop:
            return stop.code or 0, output.getvalue()
    return 0, output.getvalue()

"""Running a program so that a crash, a timeout or an interrupt leaves no process or file."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from whydiff.errors import OutputError, TargetCrashedError, TargetError, TargetFailedError
from whydiff.targets.runners.runner_support import UNAVAILABLE_STATUS

# The runners' status for "not on this machine", and a shell's for a program that it cannot start.
_UNAVAILABLE = (UNAVAILABLE_STATUS, 126, 127)
# A shell or ssh reports its child's termination by SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGKILL or SIGSEGV as these.
_RELAYED_CRASHES = (132, 134, 135, 136, 137, 139)
# Windows reports an unhandled exception as an NTSTATUS from this value up.
_MIN_NTSTATUS_ERROR = 0xC0000000
# Bytes read from the end of a log, lines searched for an error, and characters quoted. Chosen to span a traceback.
_LOG_BYTES, _LOG_LINES, _MESSAGE_LENGTH = 1 << 16, 20, 400
_PENDING_TASK: ContextVar[Callable[[], object]] = ContextVar("pending_task")


@contextmanager
def run_while_waiting(task: Callable[[], object]) -> Iterator[None]:
    """Calls `task` in this thread while the first program that the block starts is running, if it starts one."""

    def run_once() -> None:
        _PENDING_TASK.set(lambda: None)
        task()

    token = _PENDING_TASK.set(run_once)
    try:
        yield
    finally:
        _PENDING_TASK.reset(token)


@contextmanager
def create_work_directory() -> Iterator[Path]:
    """A temporary directory whose path means the same to any shell."""
    plain = os.name == "nt" or re.fullmatch(r"[\w/.+-]+", tempfile.gettempdir(), re.ASCII)
    try:
        with tempfile.TemporaryDirectory(prefix="whydiff-", dir=None if plain else "/tmp") as directory:
            yield Path(directory)
    except OSError as error:
        raise OutputError(
            f"Cannot use the temporary directory: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from error


def execute(label: str, arguments: Sequence[str | Path], timeout: float, extra_environment: Mapping[str, str]) -> str:
    """Runs a program in a new process group, and returns the end of what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    environment = inherited | dict(extra_environment)
    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        try:
            with _defer_signals():
                child = subprocess.Popen(
                    arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
                )
                stack.callback(_kill_process_group, child)
        except OSError as error:
            raise TargetError(f"Cannot start {arguments[0]}: {error.strerror}. Check the command.") from error
        deadline = time.monotonic() + timeout
        _PENDING_TASK.get(lambda: None)()
        try:
            status = child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise TargetCrashedError(f"{label} ran for more than {timeout:g} s. Increase --timeout.") from None
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        output = log.read().decode(errors="replace")
    if status == 0:
        return output
    message = _extract_error_message(output)
    if status < 0 or status in _RELAYED_CRASHES or status >= _MIN_NTSTATUS_ERROR:
        raise TargetCrashedError(f"{label} crashed ({_describe_exit_status(status)}){message and ': '}{message}")
    if status in _UNAVAILABLE:
        raise TargetError(f"{label} cannot run here: {message}")
    raise TargetFailedError(f"{label} failed: {message or f'exit status {status}, and no message'}")


@contextmanager
def _defer_signals() -> Iterator[None]:
    """An interrupt while a program starts would lose the only handle on it."""
    numbers = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP") and callable(signal.getsignal(n))]
    pending: list[int] = []
    try:
        with ExitStack() as stack:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                stack.callback(signal.signal, number, signal.signal(number, lambda n, frame: pending.append(n)))
            yield
    finally:
        for caught in pending:
            signal.raise_signal(caught)


def _kill_process_group(child: subprocess.Popen[bytes]) -> None:
    if child.returncode == 0:
        return
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()


def _describe_exit_status(status: int) -> str:
    number = -status if status < 0 else status - 128
    if number == 9:
        return "SIGKILL, as when memory runs out"
    return next((known.name for known in signal.Signals if known == number), f"status {status:#x}")


def _extract_error_message(output: str) -> str:
    """A runner's `error:` line, or else the last line that mentions an error, or else the last lines."""
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output)
    lines = [" ".join(line.split()) for line in plain.splitlines() if line.strip()]
    runner_errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    error_lines = [line for line in lines[-_LOG_LINES:] if re.search(r"error|exception|\[E\]", line, re.IGNORECASE)]
    message = " ".join(runner_errors[-1:] or error_lines[-1:] or lines[-2:])
    half = _MESSAGE_LENGTH // 2
    return message if len(message) <= _MESSAGE_LENGTH else f"{message[:half]} ... {message[-half:]}"

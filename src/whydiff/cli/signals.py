"""Converts termination signals to exceptions, so that workers are stopped and temporary files are removed."""

import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Seconds between deliveries of a deferred signal. Chosen below the delay that a user perceives.
_RETRY_SECONDS = 0.01
# Seconds after which a deferred signal is raised anyway. Chosen above the time that a C extension takes to load.
_MAX_DEFERRAL_SECONDS = 3
# A shell reports termination by signal N as this exit code plus N.
_SIGNAL_EXIT_CODE_BASE = 128
# Qualified names of the importlib functions during which a signal is deferred.
_UNINTERRUPTIBLE_PREFIXES = ("ExtensionFileLoader.", "_get_module_lock.<locals>.", "_WeakValueDictionary.")


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """After SIGINT, SIGTERM or SIGHUP, raises SystemExit(128 + signal number), however the block ends.

    A signal is deferred while a C extension initialises, which would print the exception or abort the process, and
    inside the weak reference callbacks of importlib, which would print and discard it.
    """
    arrival_times: dict[int, float] = {}

    def handle_signal(number: int, frame: FrameType | None) -> None:
        elapsed_seconds = time.monotonic() - arrival_times.setdefault(number, time.monotonic())
        if elapsed_seconds < _MAX_DEFERRAL_SECONDS and _is_uninterruptible(frame):
            timer = threading.Timer(_RETRY_SECONDS, _signal_main_thread, [number])
            timer.daemon = True
            timer.start()
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(_SIGNAL_EXIT_CODE_BASE + number)

    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in signal.Signals
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
        and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            # A timer may still deliver a deferred signal while the interpreter exits.
            signal.signal(number, (lambda *_: None) if arrival_times else handler)
        if arrival_times:
            raise SystemExit(_SIGNAL_EXIT_CODE_BASE + next(iter(arrival_times)))


def _is_uninterruptible(frame: FrameType | None) -> bool:
    return any(
        caller.f_code.co_qualname.startswith(_UNINTERRUPTIBLE_PREFIXES) for caller, _ in traceback.walk_stack(frame)
    )


def _signal_main_thread(number: int) -> None:
    """Only pthread_kill interrupts a blocking system call in the main thread, and Windows does not have it."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)

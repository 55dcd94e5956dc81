"""Progress while a command works, and its report when it is done."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from whydiff.report import Report, print_report
from whydiff.report.wording import escape_unprintable

# Minimum seconds between progress lines when stderr is not a terminal. Chosen to keep CI logs short.
_LOG_INTERVAL_SECONDS = 15


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up for each record, since the progress bar redirects it.
        print(escape_unprintable(f"{record.name}: {self.format(record)}"), file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("whydiff"), _StderrHandler(logging.DEBUG)
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        yield


def run_with_progress(command: Callable[..., Report], *arguments: Any, **options: Any) -> Report:
    console, last_log_time = Console(stderr=True), time.monotonic()
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=1)

    def show_progress(stage: str, fraction: float | None) -> None:
        nonlocal last_log_time
        if console.is_terminal:
            bar.update(task, description=escape_unprintable(stage), completed=fraction or 0)
        elif time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            console.out(escape_unprintable(stage) + ("" if fraction is None else f": {fraction:.0%}"), highlight=False)

    with bar if console.is_terminal else nullcontext():
        return command(*arguments, progress=show_progress, **options)


def print_to_stdout(report: Report) -> None:
    print_report(report, Console())


def print_and_exit(report: Report) -> NoReturn:
    print_to_stdout(report)
    raise SystemExit(0 if report.ok else 1)

"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import whydiff
from whydiff.cli.options import TARGET_SPECS, Html, Model, Target, add_shared_options
from whydiff.file_types import HTML_REPORT, RUNNER_SCRIPT
from whydiff.files import check_destination, check_file_type, write_text

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"whydiff {whydiff.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Says why an ONNX model gives other numbers on TensorRT or another runtime, and repairs it.

    Exits with 0 if all is well, 1 if it is not, and 2 if whydiff could not run.
    """


def _run_command(command: str, *arguments: Any, verbose: bool, **options: Any) -> None:
    from whydiff.cli import console

    with console.log_to_stderr() if verbose else nullcontext():
        console.print_and_exit(console.run_with_progress(getattr(whydiff, command), *arguments, **options))


@app.command()
@add_shared_options
def diagnose(model: Model, target: Target = None, **options: Any) -> None:
    """Say whether the difference is real, where it arises and why."""
    _run_command("diagnose", model, target=target, **options)


@app.command()
@add_shared_options
def fix(
    model: Model,
    output: Annotated[Path, Option(metavar="FIXED.onnx", help="Where to write the repaired model.")],
    target: Target = None,
    **options: Any,
) -> None:
    """Write the smallest repair, and check it on the target."""
    _run_command("fix", model, output, target=target, **options)


@app.command()
@add_shared_options
def reduce(
    model: Model,
    output: Annotated[Path, Option(metavar="DIR", help="A new or empty directory for the reproducer.")],
    target: Target = None,
    anonymise: Annotated[
        bool, Option("--anonymise", "--anonymize", help="Replace weights, inputs and names with random ones.")
    ] = False,
    **options: Any,
) -> None:
    """Write the smallest model that still fails, with a bug report."""
    _run_command("reduce", model, output, target=target, anonymise=anonymise, **options)


@app.command()
@add_shared_options
def compare(
    model: Model, target: Annotated[list[str], Option(help=f"Two or more of {TARGET_SPECS}")], **options: Any
) -> None:
    """Run several targets on identical inputs, and compare every pair."""
    _run_command("compare", model, target, **options)


@app.command()
def demo(
    output: Annotated[Path | None, Option(metavar="DIR", help="A new or empty directory to keep the model in.")] = None,
    html: Html = None,
) -> None:
    """Diagnose a small faulty model, with no GPU and no download."""
    from whydiff.cli import console
    from whydiff.demo import run_demo

    if html:
        check_file_type(html, HTML_REPORT)
    console.print_to_stdout(console.run_with_progress(run_demo, output, html=html))


@app.command()
def report(
    file: Annotated[Path, Argument(metavar="FILE.json", help="A report saved with --json.")], html: Html = None
) -> None:
    """Show a saved report again."""
    from whydiff.cli import console

    loaded_report = whydiff.load_report(file)
    if html:
        check_destination(html, [file])
        check_file_type(html, HTML_REPORT)
        write_text(html, whydiff.to_html(loaded_report))
    console.print_and_exit(loaded_report)


@app.command()
def targets() -> None:
    """List what can run on this machine, and what to install for the rest."""
    for target in whydiff.survey():
        hint = f" Install: {target.install}" if target.install and target.install not in target.detail else ""
        print(f"{target.name:22}{'yes' if target.available else 'no':5}{target.detail}{hint}")


@app.command()
def runner(
    output: Annotated[Path, Option(metavar="FILE", help="Where to write it.")] = Path("tensorrt_runner.py"),
) -> None:
    """Write a one-file TensorRT runner, for a machine without whydiff."""
    from whydiff.targets.tensorrt import read_runner_source

    check_destination(output, [])
    check_file_type(output, RUNNER_SCRIPT)
    write_text(output, read_runner_source())
    print(f"Wrote {output}. On the device: python3 {output.name} model.onnx inputs.npz outputs.npz")


def exit_with_error(error: Exception) -> NoReturn:
    if os.environ.get("WHYDIFF_TRACEBACK"):
        raise error
    from whydiff.report.wording import escape_unprintable

    print("\n".join(map(escape_unprintable, f"whydiff: {_format_error(error)}".splitlines())), file=sys.stderr)
    sys.exit(2)


def _format_error(error: Exception) -> str:
    if isinstance(error, whydiff.WhydiffError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine ran out of memory. Use a smaller batch or shorter inputs."
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space."
    return f"{type(error).__name__}: {error}. This is a bug in whydiff: report it, run with WHYDIFF_TRACEBACK=1."

"""The options that every command on a model takes."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from whydiff.targets.registry import DEFAULT_TIMEOUT_SECONDS, format_target_specs

Model = Annotated[Path, Argument(metavar="MODEL.onnx", help="The ONNX model.", readable=False)]
TARGET_SPECS = f"{format_target_specs()}."
Target = Annotated[str | None, Option(help=f"{TARGET_SPECS} By default TensorRT where it can run, or else emulate.")]
Json = Annotated[Path | None, Option(metavar="FILE", help="Also write the report as JSON.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write the report as one HTML page.")]


def _declare_shared_options(
    inputs: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]PATH", help="Samples: a file or a directory. Repeatable. By default, seeded noise."),
    ] = None,
    shapes: Annotated[
        str | None, Option(help="Shapes of generated inputs, such as image:1x3x224x224 or audio:1x80x100..3000.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(
            help="The expected outputs: the fp32 source .onnx, saved outputs, FILE.pt2, MODULE:NAME or a target. "
            "By default, the model itself in fp32."
        ),
    ] = None,
    precision: Annotated[str | None, Option(metavar="fp16|bf16", help="Lower an fp32 model first.")] = None,
    trtexec: Annotated[str | None, Option(metavar="FLAGS", help="Your trtexec flags, or the whole command.")] = None,
    atol: Annotated[float | None, Option(help="Your tolerance, as in numpy.allclose.")] = None,
    rtol: Annotated[float | None, Option(help="Your tolerance, as in numpy.allclose.")] = None,
    cosine: Annotated[float | None, Option(help="Your tolerance: the minimum cosine similarity.")] = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help=f"For one build and run. By default {DEFAULT_TIMEOUT_SECONDS}.")
    ] = None,
    plugins: Annotated[
        list[Path] | None, Option("--plugin", metavar="FILE", help="A plugin library for the target. Repeatable.")
    ] = None,
    reference_plugins: Annotated[
        list[Path] | None,
        Option("--reference-plugin", metavar="FILE", help="An ONNX Runtime custom operator library. Repeatable."),
    ] = None,
    json: Json = None,
    html: Html = None,
    verbose: Annotated[bool, Option("--verbose", help="Log each step to stderr.")] = False,
) -> None: ...


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the shared options instead of the command's `**options`, and passes on those that were given."""
    command_parameters = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    parameters = [*command_parameters, *inspect.signature(_declare_shared_options).parameters.values()]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if value not in (None, [])})

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper

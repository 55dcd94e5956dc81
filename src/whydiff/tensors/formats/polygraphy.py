"""The JSON of Polygraphy's --save-inputs and --save-outputs."""

import base64
import io
from typing import Any

from whydiff.errors import TensorError
from whydiff.tensors.formats.npy import read_npy, read_npz
from whydiff.tensors.formats.pytorch import read_pt

_OLD_TAG = "__polygraphy_encoded_"


def decode(node: Any, runner: str | None) -> Any:
    """Replaces Polygraphy's tagged objects by arrays, dicts and lists. Plain JSON comes back as it is."""
    if isinstance(node, list):
        return [decode(item, runner) if isinstance(item, dict) else item for item in node]
    if not isinstance(node, dict):
        return node
    old_tags = (key.removeprefix(_OLD_TAG) for key in node if key.startswith(_OLD_TAG))
    match node.get("polygraphy_class") or next(old_tags, None):
        case None:
            return {name: decode(value, runner) for name, value in node.items()}
        case "RunResults":
            return decode(_select_run(node["lst"], runner), runner)
        case "IterationResult":
            return decode(node["outputs"], runner)
        case "LazyArray" | "LazyNumpyArray":
            return decode(node["values"], runner)
        case "ndarray":
            return _decode_array(node["array"])
        case "Tensor":
            data = base64.b64decode(node["tensor"], validate=True)
            return read_pt(io.BytesIO(data), len(data))
        case other:
            raise TensorError(f"it holds Polygraphy's {other}. Give a file from --save-inputs or --save-outputs.")


def _decode_array(text: str) -> Any:
    is_old = text.startswith(("\x93NUMPY", "PK\x03\x04"))
    data = text.encode("latin-1") if is_old else base64.b64decode(text, validate=True)
    if data.startswith(b"PK"):
        return next(iter(read_npz(io.BytesIO(data), len(data)).values()))
    return read_npy(io.BytesIO(data), len(data))


def _select_run(runs: list[tuple[str, Any]], runner: str | None) -> Any:
    chosen = [run for run in runs if run[0] == runner] or [run for run in runs if run[0].startswith(runner or "")]
    if len(chosen) == 1:
        return chosen[0][1]
    if runner and runner.isdecimal() and int(runner) < len(runs):
        return runs[int(runner)][1]
    names = ", ".join(repr(name) for name, _ in runs) or "none"
    raise TensorError(
        f"its runners are {names}{f', and {runner!r} picks no single one' if runner else ''}. "
        "Choose one with FILE#RUNNER, by the start of its name or its position from 0."
    )

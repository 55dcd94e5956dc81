"""JSON within stated limits, with C++'s spellings of numbers that are not finite."""

import json
import re
from pathlib import Path
from typing import Any

from whydiff.errors import TensorError

# The documented limits on file size, nesting levels, and lists plus objects. They bound the parser's memory.
MAX_BYTES, MAX_DEPTH, MAX_CONTAINERS = 2 << 30, 64, 2_000_000

# Strings are matched so that nothing inside them is taken for a bracket or a number.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]|-?nan(?:\([a-z]{1,4}\))?|inf\b')


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise TensorError(f"JSON is limited to {MAX_BYTES >> 30} GiB. Save one file for each sample, or use .npz.")
    depth = containers = 0

    def visit(match: re.Match[str]) -> str:
        nonlocal depth, containers
        token = match[0]
        if token in ("[", "{"):
            depth, containers = depth + 1, containers + 1
            if depth > MAX_DEPTH or containers > MAX_CONTAINERS:
                raise TensorError(f"JSON is limited to {MAX_DEPTH} levels and {MAX_CONTAINERS:,} containers. Use .npz.")
        elif token in ("]", "}"):
            depth -= 1
            if depth < 0:
                raise ValueError("a bracket closes nothing")
        elif token[0] != '"':
            return "Infinity" if token == "inf" else "NaN"
        return token

    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TensorError("it is not UTF-8 text. Save it as UTF-8.") from error
    return json.loads(_TOKEN.sub(visit, text))

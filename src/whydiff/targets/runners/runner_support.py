"""What the ONNX Runtime and OpenVINO runners share: the command line, the archives and timing."""

from __future__ import annotations

import argparse
import re
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# The repetitions and seconds after which timing stops. Chosen for a stable median at a small cost.
MAX_TIMED_RUNS, MAX_TIMED_SECONDS = 200, 1.0
# EX_UNAVAILABLE in sysexits.h.
UNAVAILABLE_STATUS = 69


class UnavailableError(Exception):
    """The runtime cannot run on this machine, whatever the model."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, help="an .npz keyed by input name, or a directory of them")
    parser.add_argument("outputs", type=Path, help="the .npz or the directory to write")
    parser.add_argument("--plugin", action="append", default=[], metavar="LIBRARY")
    parser.add_argument("--latency", type=Path, metavar="FILE", help="write the first sample's median latency in ms")
    return parser


def get_extension_dtype(name: str) -> Any:
    """A type that numpy lacks, such as bfloat16. Only models that have one need ml_dtypes."""
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def load_arrays(path: Path) -> dict[str, Any]:
    """A sequence is stored as NAME.sequence_0, NAME.sequence_1 and so on, or as NAME.sequence_empty."""
    arrays: dict[str, Any] = {}
    with np.load(path) as archive:
        for name in archive.files:
            array = archive[name]
            array = array.astype(object) if array.dtype.kind == "U" else array
            item = re.fullmatch(r"(.+)\.sequence_(\d+|empty)", name)
            if item:
                arrays.setdefault(item[1], []).extend([] if item[2] == "empty" else [array])
            else:
                arrays[name] = array
    return arrays


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """An optional that holds nothing is stored as an empty sequence."""
    members = {}
    for name, value in arrays.items():
        if value is None or isinstance(value, list):
            items = {f"{name}.sequence_{index}": item for index, item in enumerate(value or ())}
            members.update(items or {f"{name}.sequence_empty": np.empty(0)})
        else:
            members[name] = value
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in members.items():
            portable = np.float32 if array.dtype.type.__module__ == "ml_dtypes" else array.dtype
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                stored = array.astype(str if array.dtype.hasobject else portable, copy=False)
                np.lib.format.write_array(member, stored, allow_pickle=False)


def measure_latency_ms(execute: Callable[[dict[str, Any]], object], sample: dict[str, Any]) -> float:
    durations: list[float] = []
    while len(durations) < MAX_TIMED_RUNS and sum(durations) < MAX_TIMED_SECONDS:
        start = time.perf_counter()
        execute(sample)
        durations.append(time.perf_counter() - start)
    return 1e3 * float(np.median(durations))


def run_samples(options: argparse.Namespace, build_model: Callable[..., Callable[..., dict[str, Any]]]) -> int:
    """Builds once and runs every sample. Returns the exit status."""
    try:
        execute = build_model(options)
        jobs = {options.inputs: options.outputs}
        if options.inputs.is_dir():
            options.outputs.mkdir(exist_ok=True)
            jobs = {path: options.outputs / path.name for path in sorted(options.inputs.glob("*.npz"))}
        for index, (source, destination) in enumerate(jobs.items()):
            sample = load_arrays(source)
            save_arrays(destination, execute(sample))
            if index == 0 and options.latency:
                options.latency.write_text(str(measure_latency_ms(execute, sample)))
    except Exception as error:  # The runtimes' errors share no other base class.
        lines = [line for line in str(error).splitlines() if not re.match(r"Exception from \S+:$", line)]
        print("error:", " ".join(" ".join(lines).split()) or type(error).__name__, file=sys.stderr)
        return UNAVAILABLE_STATUS if isinstance(error, (UnavailableError, ImportError)) else 1
    return 0

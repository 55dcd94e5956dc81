"""What every generator shares: its command line, and the files that make up a model."""

import argparse
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]


def parse_arguments(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    """Read `OUTPUT_DIRECTORY [NAME...]`, leaving in `names` only the models that OUTPUT_DIRECTORY does not hold yet."""
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIRECTORY")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(known)}")
    args = parser.parse_args()
    for name in args.names:
        if name not in known:
            parser.error(f"no model is called {name}")
    args.names = [name for name in args.names or known if not (args.output_directory / f"{name}.onnx").exists()]
    return args


@contextmanager
def write_atomically(model: Path, feeds: Feeds) -> Iterator[Path]:
    """Save the inputs and yield a temporary path. The model gets its name last, so one that exists is complete."""
    model.parent.mkdir(parents=True, exist_ok=True)
    np.savez(model.with_suffix(".inputs.npz"), **feeds)
    temporary_path = model.with_suffix(".tmp")
    try:
        yield temporary_path
        temporary_path.replace(model)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_feeds(path: Path) -> Feeds:
    with np.load(path) as arrays:
        return dict(arrays)


def write_labels(model: Path, **labels: object) -> None:
    model.with_suffix(".labels.json").write_text(json.dumps(labels, indent=1) + "\n")

"""The user's inputs and saved outputs, checked against the model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from whydiff.errors import TensorError
from whydiff.tensors.fitting import Notes, fit_inputs, fit_outputs, format_name_list
from whydiff.tensors.formats.dispatch import split_samples
from whydiff.tensors.formats.record import Record
from whydiff.tensors.sources import SourceWalker
from whydiff.tensors.spec import Feeds, TensorSpec
from whydiff.tensors.spool import Spool

Sources = str | Path | Sequence[str | Path] | Mapping[str, Any] | Sequence[Mapping[str, Any]]
# Paths listed in a description. Chosen to fit one line.
_MAX_PATHS_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Feeds]):
    """Samples that have all been checked, and that load one at a time."""

    feeds: Sequence[Feeds]
    description: str
    paths: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    # The significant digits that the values were printed with, where they came as text.
    digits: int | None = None
    is_generated: bool = False

    def __len__(self) -> int:
        return len(self.feeds)

    def __getitem__(self, index: int) -> Feeds:  # type: ignore[override]
        return self.feeds[index]


def read_inputs(sources: Sources, specs: Sequence[TensorSpec], optional: Collection[str] = ()) -> Samples:
    """Every input in the model's type and shape. `optional` names the weights that the graph lists as inputs."""
    required = [spec for spec in specs if spec.name not in optional]
    return _read_samples(sources, required, "input", partial(fit_inputs, specs=required, weights=optional))


def read_outputs(sources: Sources, specs: Sequence[TensorSpec]) -> Samples:
    """Some or all of the outputs, as they were saved: a wrong type or shape is evidence, and is kept."""
    return _read_samples(sources, specs, "output", partial(fit_outputs, specs=specs))


def _read_samples(sources: Sources, specs: Sequence[TensorSpec], role: str, fit: Callable[..., Feeds]) -> Samples:
    walker = SourceWalker(specs, role)
    items = [sources] if isinstance(sources, str | os.PathLike) else sources
    records: Iterable[Record]
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | os.PathLike) for item in items):
        texts = [str(item) for item in items]
        records = walker.iterate_records(texts)
        location = ", ".join(texts) if len(texts) <= _MAX_PATHS_SHOWN else f"{texts[0]} and {len(texts) - 1} more"
    else:
        records, location = _split_in_memory(items, specs), "memory"
    spool = Spool()
    notes: Notes = {}
    digits = None
    for record in records:
        spool.append(fit(record, notes=notes))
        digits = digits or record.digits
    if not spool:
        raise TensorError(f"No {role}s were given. Give at least one sample.")
    if walker.skipped:
        notes["skipped"] = f"Did not read {format_name_list(map(str, walker.skipped))}."
    description = f"{len(spool)} sample{'s' * (len(spool) > 1)} from {location}"
    return Samples(spool, description, tuple(walker.paths), tuple(notes.values()), digits)


def _split_in_memory(content: Any, specs: Sequence[TensorSpec]) -> Iterable[Record]:
    is_lazy = isinstance(content, Sequence) and not isinstance(content, list | tuple)
    records = (record for item in (content if is_lazy else [content]) for record in split_samples(item, specs))
    return (replace(record, location=f"sample {index}") for index, record in enumerate(records))

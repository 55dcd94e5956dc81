"""From the user's paths to samples: which files to read, and which of them belong together."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from whydiff.errors import TensorError
from whydiff.tensors.formats.dispatch import SUFFIXES, read_file
from whydiff.tensors.formats.protobuf import TEST_DATA_FILE
from whydiff.tensors.formats.record import Record, wrap_read_errors
from whydiff.tensors.formats.trtexec import DUMP_FILE
from whydiff.tensors.spec import TensorSpec

# Levels of subdirectories that are read. Chosen to reach MODEL/test_data_set_N from its parent.
MAX_DIRECTORY_DEPTH = 3
# These name their tensors themselves, so that input.npz is a whole sample even if an input is called "input".
_KEYED_SUFFIXES = (".npz", ".json", ".safetensors")


class _Source(NamedTuple):
    path: Path
    name: str | None = None
    runner: str | None = None


@dataclass
class SourceWalker:
    """Reads sources one sample at a time, and records the paths that it read or skipped."""

    specs: Sequence[TensorSpec]
    role: str
    paths: dict[Path, None] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)

    def iterate_records(self, texts: Sequence[str]) -> Iterator[Record]:
        sources = [self._parse_source(text) for text in texts]
        parts = [source for source in sources if source.name or self._get_part_label(source.path, len(self.specs) > 1)]
        if len(parts) == len(sources):
            yield from self._join_parts(parts)
        elif parts and len(self.specs) > 1:
            whole = next(source.path for source in sources if source not in parts)
            raise TensorError(
                f"{parts[0].path} is one {self.role} of a sample, but {whole} is not tied to any {self.role}. "
                "Give every file as NAME=FILE, or only files that hold whole samples."
            )
        else:
            for source in sources:
                yield from self._read_source(source)

    def _parse_source(self, text: str) -> _Source:
        names = [spec.name for spec in self.specs if text.startswith(f"{spec.name}=")] or [text.partition("=")[0]]
        name = max(names, key=len)
        interpretations = [(None, text), (name, text[len(name) + 1 :])] if "=" in text else [(None, text)]
        for input_name, rest in interpretations:
            file, _, runner = rest.rpartition("#")
            for candidate, chosen in (rest, None), (file, runner):
                if os.path.exists(os.path.expanduser(candidate)):
                    return _Source(Path(candidate).expanduser(), input_name, chosen)
        raise TensorError(f"Cannot read {text}: there is no such file or directory. Give FILE, DIRECTORY or NAME=FILE.")

    def _get_part_label(self, path: Path, by_stem: bool) -> str | None:
        """A label for the one tensor that the file holds, where its name shows that it is only part of a sample."""
        if dump := DUMP_FILE.fullmatch(path.name):
            return dump["name"]
        return path.stem if (by_stem and self._has_tensor_name(path)) or TEST_DATA_FILE.fullmatch(path.name) else None

    def _has_tensor_name(self, path: Path) -> bool:
        is_named = any(spec.name == path.stem for spec in self.specs)
        return is_named and path.suffix.lower() not in _KEYED_SUFFIXES and path.is_file()

    def _join_parts(self, parts: Sequence[_Source]) -> Iterator[Record]:
        """The first value given for each tensor goes to the first sample, the second to the second, and so on."""
        columns: dict[str | None, list[_Source]] = {}
        for part in parts:
            label = part.name or self._get_part_label(part.path, by_stem=True)
            columns.setdefault(label, []).append(part)
        streams = [self._read_column(column) for column in columns.values()]
        for row in zip_longest(*streams):
            present = [record for record in row if record]
            joined = Record({}, ", ".join(record.location for record in present))
            if len(present) < len(row):
                raise TensorError(
                    f"{joined.location} has no counterpart for {list(columns)[row.index(None)]!r}. "
                    f"Give the same number of files for each {self.role}."
                )
            for record in present:
                joined.values |= record.values
                joined.locations |= dict.fromkeys(record.values, record.location)
                joined.digits = joined.digits or record.digits
            yield joined

    def _read_column(self, parts: Sequence[_Source]) -> Iterator[Record]:
        for part in parts:
            for record in self._read_source(part):
                by_stem = not part.name and self._has_tensor_name(part.path) and len(record.values) == 1
                yield _rename_record(record, part.path.stem) if by_stem else record

    def _read_source(self, source: _Source, depth: int = 0) -> Iterator[Record]:
        path, name, runner = source
        self.paths[path] = None
        if name:
            walker = SourceWalker(
                [spec for spec in self.specs if spec.name == name], self.role, self.paths, self.skipped
            )
            records = walker._read_source(source._replace(name=None), depth)
            yield from (_rename_record(record, name) for record in records)
        elif path.is_dir():
            empty = True
            for record in self._read_directory(path, runner, depth):
                empty = False
                yield record
            if empty and not depth:
                raise TensorError(f"{path} holds no {self.role}s. It needs files that end in {', '.join(SUFFIXES)}.")
        else:
            yield from read_file(path, self.specs, runner)

    def _read_directory(self, directory: Path, runner: str | None, depth: int) -> Iterator[Record]:
        with wrap_read_errors(directory):
            entries = sorted(filter(self._is_candidate, directory.iterdir()), key=_get_natural_sort_key)
        parts = [path for path in entries if self._get_part_label(path, len(self.specs) > 1 or depth > 0)]
        test_sets = [path for path in entries if path.name.startswith("test_data_set_")]
        chosen = test_sets or parts or [path for path in entries if depth < MAX_DIRECTORY_DEPTH or not path.is_dir()]
        self.skipped += sorted(set(entries) - set(chosen))
        if chosen is parts:
            yield from self._join_parts([_Source(path, runner=runner) for path in parts])
        else:
            for path in chosen:
                yield from self._read_source(_Source(path, runner=runner), depth + 1)

    def _is_candidate(self, path: Path) -> bool:
        tagged = DUMP_FILE.fullmatch(path.name) or TEST_DATA_FILE.fullmatch(path.name)
        if path.name.startswith((".", "__")) and not tagged:
            return False
        return tagged["role"] == self.role if tagged else path.suffix.lower() in SUFFIXES or path.is_dir()


def _rename_record(record: Record, name: str) -> Record:
    if name not in record.values and len(record.values) != 1:
        raise TensorError(
            f"{record.location} holds {len(record.values)} tensors, and none is named {name!r}. "
            "With NAME=FILE, give a file that holds one tensor."
        )
    return replace(record, values={name: record.values.get(name, next(iter(record.values.values())))})


def _get_natural_sort_key(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"([0-9]+)", path.name)]

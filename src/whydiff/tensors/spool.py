"""A list of samples that lives on disk once it is large."""

import json
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from whydiff.errors import OutputError
from whydiff.tensors.dtypes import DType, to_string_array
from whydiff.tensors.spec import Array, Feeds, Shape, map_arrays

# Size past which a spool moves to disk. Chosen so that dozens of spools fit in memory.
MEMORY_BYTES = 16 << 20


class _Stored(NamedTuple):
    dtype: DType
    shape: Shape
    offset: int
    size: int


class Spool(Sequence[Feeds]):
    """Keeps samples in an anonymous temporary file. Each look-up returns fresh arrays."""

    def __init__(self, samples: Iterable[Feeds] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, _close_ignoring_errors, self._file)
        self._lock = threading.Lock()
        self._samples: list[dict[str, _Stored | list[_Stored]]] = []
        for feeds in samples:
            self.append(feeds)

    def append(self, feeds: Feeds) -> None:
        sample: dict[str, _Stored | list[_Stored]] = {}
        with self._lock:
            try:
                for name, value in feeds.items():
                    sample[name] = map_arrays(self._write_array, [] if value is None else value)
                self._file.flush()
            except OSError as error:
                raise OutputError(
                    f"Cannot keep tensors in the temporary directory: {error.strerror or error}. "
                    "Free some space, or set TMPDIR to another directory."
                ) from error
            self._samples.append(sample)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Feeds:  # type: ignore[override]
        with self._lock:
            return {name: map_arrays(self._read_array, stored) for name, stored in self._samples[index].items()}

    def _write_array(self, value: Array) -> _Stored:
        array = np.asarray(value, order="C")
        if array.dtype.hasobject:
            data = memoryview(json.dumps(to_string_array(array).ravel().tolist()).encode())
        else:
            data = array.reshape(-1).view(np.uint8).data
        offset = self._file.seek(0, 2)
        if offset + data.nbytes > MEMORY_BYTES:
            self._file.rollover()
        self._file.write(data)
        return _Stored(array.dtype, array.shape, offset, data.nbytes)

    def _read_array(self, stored: _Stored) -> Array:
        self._file.seek(stored.offset)
        if stored.dtype.hasobject:
            return np.array(json.loads(self._file.read(stored.size)), dtype=stored.dtype).reshape(stored.shape)
        array = np.empty(stored.shape, stored.dtype)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array


def _close_ignoring_errors(file: IO[bytes]) -> None:
    # On a full disk, closing fails to flush bytes that nobody will read.
    with suppress(OSError):
        file.close()

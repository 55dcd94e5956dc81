"""The result type and error handling of every file format."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from whydiff.errors import MAX_QUOTE_LENGTH, TensorError, WhydiffError

# Against decompression bombs: data may expand freely to this size, and beyond it only by this ratio.
FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO = 1 << 30, 100

# A tensor's name, or its position where the file gives no names.
Key = str | int


@dataclass
class Record:
    """One sample as it was saved. A value that needs the model's help to be read is a `Deferred`."""

    values: dict[Key, Any]
    location: str = ""
    locations: dict[Key, str] = field(default_factory=dict)
    digits: int | None = None


@dataclass(frozen=True)
class Deferred:
    load: Callable[..., Any]


@contextmanager
def wrap_read_errors(location: object) -> Iterator[None]:
    """Turns any failure into a TensorError that names `location`. Decoders raise all sorts on damaged files."""
    try:
        yield
    except TensorError as error:
        raise TensorError(f"Cannot use {location}: {error}") from error
    except WhydiffError:
        raise
    except MemoryError as error:
        raise TensorError(f"Cannot use {location}: it does not fit in memory. Give a smaller sample.") from error
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise TensorError(f"Cannot read {location}: {error.strerror}. Check the path.") from error
        detail = str(error).partition("\n")[0][:MAX_QUOTE_LENGTH] or type(error).__name__
        raise TensorError(
            f"Cannot use {location}: it is truncated, damaged or in another format ({detail}). Save it again."
        ) from error


def check_expansion(expanded: int, stored: int) -> None:
    if expanded > max(FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO * stored):
        raise TensorError(
            f"its {stored:,} bytes would expand to {expanded:,}, and past {FREE_EXPANSION_BYTES >> 30} GiB "
            f"the limit is {MAX_EXPANSION_RATIO} times the stored size. Save it uncompressed."
        )


def check_archive(archive: zipfile.ZipFile, size: int) -> None:
    check_expansion(sum(member.file_size for member in archive.infolist()), size)

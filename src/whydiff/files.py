"""Atomic writes: a failure leaves neither a partial result nor a temporary file."""

import itertools
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from whydiff.errors import OutputError
from whydiff.file_types import FileType


def create_hidden_name(suffix: str = "") -> str:
    return f".whydiff-{secrets.token_hex(6)}{suffix}"


def find_unused_path(preferred_path: Path) -> Path:
    """fixed.onnx, or else fixed-2.onnx, and so on: a name that no file has, even with a further suffix."""
    numbered = (preferred_path.with_stem(f"{preferred_path.stem}-{number}") for number in itertools.count(2))
    names = itertools.chain([preferred_path], numbered)
    return next(path for path in names if not os.path.lexists(path) and not any(path.parent.glob(f"{path.name}.*")))


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path in the directory of `path`, and renames it to `path` if the block raises no exception."""
    temporary_path = path.with_name(create_hidden_name(path.suffix))
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def check_destination(path: Path, protected: Iterable[Path]) -> None:
    """Raises OutputError if `path` is not writable, is one of the `protected` paths, or is a file inside one."""
    _check_parent(path, path.parent)
    # Writing replaces the name itself, which must not happen to /dev/null or to the link /dev/stdout.
    if (path.exists() and not path.is_file()) or path.parent == Path("/dev"):
        raise OutputError(f"Cannot write {path}: it is a directory, a pipe or a device. Give a file name.")
    for protected_path in protected:
        is_linked = path.exists() and protected_path.exists() and path.samefile(protected_path)
        is_same_file = is_linked or path.resolve() == protected_path.resolve()
        is_inside = protected_path.is_dir() and protected_path.resolve() in path.resolve().parents
        if is_same_file or (path.exists() and is_inside):
            raise OutputError(
                f"Writing {path} would overwrite {protected_path}, which this run uses. Choose another name."
            )


def check_file_type(path: Path, expected_type: FileType) -> None:
    """Raises OutputError if `path` is a non-empty file that is not of `expected_type`."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return
        with path.open("rb") as file, suppress(ValueError, RecursionError):
            if expected_type.matches(file):
                return
    except OSError as error:
        raise OutputError(f"Cannot write {path}: its type cannot be checked: {error}. Choose another name.") from error
    raise OutputError(
        f"Writing {path} would overwrite a file that is not {expected_type.description}. "
        "Choose another name, or delete the file."
    )


def _check_parent(path: Path, directory: Path) -> None:
    if not directory.is_dir():
        raise OutputError(f"Cannot write {path}: the directory {directory} does not exist. Create it first.")
    if not os.access(directory, os.W_OK):
        raise OutputError(f"Cannot write {path}: the directory {directory} is read-only. Choose another path.")


def check_directory(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OutputError(f"Cannot write into {path}: it is not an empty directory. Give a new one.")
    _check_parent(path, path if path.exists() else path.parent)


@contextmanager
def fill_directory(path: Path) -> Iterator[Path]:
    """Yields a temporary directory, whose files move to the new or empty directory `path` when the block ends."""
    check_directory(path)
    is_new = not path.exists()
    try:
        with tempfile.TemporaryDirectory(prefix=".whydiff-", dir=path.parent if is_new else path) as temporary_path:
            yield Path(temporary_path)
            path.mkdir(exist_ok=True)
            for file in Path(temporary_path).iterdir():
                file.replace(path / file.name)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error

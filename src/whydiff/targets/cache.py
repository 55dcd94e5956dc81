"""A content-addressed cache of results and engines.

An entry is one zip file: it appears atomically, and its checksums expose any damage. Nothing here raises, since a cache
that fails is only an empty one.
"""

import hashlib
import json
import math
import os
import re
import shutil
import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from whydiff.files import create_hidden_name
from whydiff.tensors.spec import Feeds
from whydiff.version import __version__

# The documented default size of the cache.
DEFAULT_MB = 2048
_ENTRY = re.compile(r"[0-9a-f]{64}\.zip")
_TEMPORARY_FILE = re.compile(r"\.whydiff-[0-9a-f]+\.draft")
# Age at which a temporary file is from a killed run. Chosen far above the time to write an entry.
_STALE_FILE_SECONDS = 3600


def compute_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([__version__, *parts], sort_keys=True, default=str).encode()).hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_samples(samples: Iterable[Feeds]) -> str:
    total = hashlib.sha256()
    for feeds in samples:
        total.update(b"sample")
        for name, value in sorted(feeds.items()):
            total.update(repr((name, isinstance(value, list))).encode())
            for array in map(np.asarray, value if isinstance(value, list) else [value]):
                total.update(repr((array.dtype.name, array.shape)).encode())
                total.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return total.hexdigest()


def fetch_entry(key: str, directory: Path) -> bool:
    """Fills the empty `directory` from the entry, if there is a valid one."""
    try:
        if not get_max_bytes():
            return False
        entry = _get_cache_directory() / f"{key}.zip"
        with zipfile.ZipFile(entry) as archive:
            if archive.comment != _compute_manifest_digest(key, archive.namelist()):
                return False
            archive.extractall(directory)
    except Exception:  # A damaged archive raises nearly anything.
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
        return False
    with suppress(OSError):
        os.utime(entry)
    return True


def store_entry(key: str, directory: Path) -> None:
    with suppress(OSError, RuntimeError):
        files = {file.relative_to(directory).as_posix(): file for file in directory.rglob("*") if file.is_file()}
        if sum(file.stat().st_size for file in files.values()) >= get_max_bytes():
            return
        cache_directory = _get_cache_directory()
        temporary_path = cache_directory / create_hidden_name(".draft")
        try:
            with zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
                for name, file in files.items():
                    archive.write(file, name)
                archive.comment = _compute_manifest_digest(key, files)
            temporary_path.replace(cache_directory / f"{key}.zip")
        finally:
            temporary_path.unlink(missing_ok=True)
        _evict_entries(cache_directory)


def _compute_manifest_digest(key: str, names: Iterable[str]) -> bytes:
    return compute_key(key, sorted(names)).encode()


def get_max_bytes() -> float:
    try:
        megabytes = float(os.environ.get("WHYDIFF_CACHE_MB", DEFAULT_MB))
    except ValueError:
        megabytes = DEFAULT_MB
    return max(megabytes, 0) * 2**20 if not math.isnan(megabytes) else 0


def _get_cache_directory() -> Path:
    default_directory = user_cache_dir("whydiff", appauthor=False, opinion=False)
    cache_directory = Path(os.environ.get("WHYDIFF_CACHE_DIR") or default_directory).expanduser()
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # An engine is code, so a directory that others can write is not to be trusted.
    status = cache_directory.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o002):
        raise PermissionError(cache_directory)
    return cache_directory


def _evict_entries(cache_directory: Path) -> None:
    """Removes the least recently used entries, and the temporary files of killed runs. Other files are kept."""
    entries = []
    for file in cache_directory.iterdir():
        with suppress(FileNotFoundError):
            status = file.stat()
            if _ENTRY.fullmatch(file.name):
                entries.append((status.st_mtime_ns, status.st_size, file))
            elif _TEMPORARY_FILE.fullmatch(file.name) and time.time() - status.st_mtime > _STALE_FILE_SECONDS:
                file.unlink()
    remaining_bytes = get_max_bytes()
    for _, size, file in sorted(entries, reverse=True):
        remaining_bytes -= size
        if remaining_bytes < 0:
            file.unlink(missing_ok=True)

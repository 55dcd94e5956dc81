from __future__ import annotations

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from whydiff.targets import cache, open_target

A, B, C = map(cache.compute_key, "abc")


@pytest.fixture
def put(tmp_path):
    def put(key, content):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        (directory / "file").write_bytes(content)
        cache.store_entry(key, directory)

    return put


@pytest.fixture
def get(tmp_path):
    def get(key):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        if cache.fetch_entry(key, directory):
            return (directory / "file").read_bytes()
        assert not list(directory.iterdir())
        return None

    return get


def test_results_depend_on_weights_inputs_and_environment(make, monkeypatch):
    def builds(weight, x, **how):
        model = make("(float[1] x) => (float[1] y) { y = Mul(x, w) }", w=np.float32([weight]))
        target = open_target("onnxruntime", model)
        assert target.run(model, [{"x": np.float32([x])}], **how).outputs[0]["y"] == weight * x
        return target.cost.builds

    assert [builds(2, 3), builds(2, 3), builds(4, 3), builds(2, 5), builds(2, 3, bypass_cache=True)] == [1, 0, 1, 1, 1]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert builds(2, 3) == 1


def test_damage_at_any_byte_is_a_miss_or_harmless(put, get, cache_directory):
    put(A, b"content")
    [entry] = cache_directory.iterdir()
    sound = entry.read_bytes()
    for index in range(len(sound)):
        for damaged in (sound[:index], sound[:index] + bytes([sound[index] ^ 0x55]) + sound[index + 1 :]):
            entry.write_bytes(damaged)
            assert get(A) in (None, b"content")
    entry.write_bytes(sound)
    shutil.copy(entry, cache_directory / f"{B}.zip")
    assert get(B) is None


def test_the_least_recently_used_entry_is_evicted(put, get, cache_directory, monkeypatch):
    monkeypatch.setenv("WHYDIFF_CACHE_MB", "1")
    for age, key in enumerate((A, B)):
        put(key, bytes(400_000))
        os.utime(cache_directory / f"{key}.zip", (age, age))
    (cache_directory / "mine.zip").write_bytes(bytes(2_000_000))
    get(A)
    put(C, bytes(400_000))
    assert [get(key) is not None for key in (A, B, C)] == [True, False, True]
    assert (cache_directory / "mine.zip").exists()
    assert cache_directory.stat().st_mode & 0o777 == 0o700


def test_a_cache_that_is_off_or_unusable(put, get, cache_directory, monkeypatch):
    monkeypatch.setenv("WHYDIFF_CACHE_MB", "0")
    put(A, b"content")
    assert get(A) is None and not cache_directory.exists()
    monkeypatch.delenv("WHYDIFF_CACHE_MB")
    cache_directory.write_text("a file")
    put(A, b"content")
    assert get(A) is None


def test_a_directory_that_anyone_can_write_is_not_trusted(put, get, cache_directory):
    put(A, b"content")
    cache_directory.chmod(0o777)
    assert get(A) is None


def test_concurrent_use_under_eviction(put, get, cache_directory, monkeypatch):
    monkeypatch.setenv("WHYDIFF_CACHE_MB", "0.1")

    def use(index):
        key = (A, B, C)[index % 3]
        put(key, key.encode() * 700)
        assert get(key) in (None, key.encode() * 700)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(120)))
    assert {file.suffix for file in cache_directory.iterdir()} == {".zip"}

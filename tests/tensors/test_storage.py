import errno
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from whydiff.errors import OutputError, TensorError
from whydiff.tensors import Spool, load_npz, save_npz, spool

NAMES = ["file", "allow_pickle", "/a/b:0", "../up", "é ü", "a.npy", "x[0]"]
PORTABLE = ["float16", "float64", "int8", "uint64", "bool", "complex64", "U3"]


def random_feeds(rng, types):
    def array():
        return np.asarray(rng.integers(0, 4, rng.integers(0, 4, rng.integers(0, 4)))).astype(rng.choice(types)).T

    return {name: [array() for _ in range(rng.integers(13))] if rng.random() < 0.2 else array() for name in NAMES}


@pytest.mark.parametrize("memory", [64, 1 << 20])
def test_spool_round_trip(memory, same, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "MEMORY_BYTES", memory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rng = np.random.default_rng(0)
    samples = [random_feeds(rng, [*PORTABLE, "bfloat16", "float8_e5m2", "int4"]) for _ in range(40)]
    samples += [{}, {"": np.array([["a\0", "é"]], object), "one": np.array("s", object)}]
    held = Spool()
    for feeds in samples:
        held.append(feeds)
        same(held[0], samples[0])
    for actual, expected in zip(held, samples, strict=True):
        same(actual, expected)
    assert not list(tmp_path.iterdir())


def test_spool_is_not_changed_through_its_arrays():
    value = np.zeros(2)
    held = Spool([{"x": value}])
    value += 1
    held[0]["x"] += 1
    assert not held[0]["x"].any()


def test_spool_on_a_full_disk(monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool, "MEMORY_BYTES", 8)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OutputError, match=r"No space left.*TMPDIR"):
        Spool([{"x": np.zeros(9)}])


def test_npz_round_trip(same):
    rng = np.random.default_rng(0)
    for _ in range(30):
        feeds = random_feeds(rng, PORTABLE)
        save_npz("a.npz", feeds)
        same(load_npz("a.npz"), feeds)


def test_numpy_reads_the_written_archive(same):
    feeds = {name: np.array([1.5], ml_dtypes.bfloat16) for name in NAMES}
    save_npz("out", feeds | {"fp8": np.array(2, ml_dtypes.float8_e5m2), "text": np.array(["a"], object)})
    with np.load("out") as archive:
        expected = {name: np.float32([1.5]) for name in NAMES} | {"fp8": np.array(2, "f4"), "text": np.array(["a"])}
        same(dict(archive), expected)


def test_npz_failures():
    with pytest.raises(OutputError):
        save_npz("absent/a.npz", {})
    with pytest.raises(TensorError, match="No such file"):
        load_npz("a.npz")
    Path("a.npz").write_bytes(b"PK")
    with pytest.raises(TensorError, match="truncated"):
        load_npz("a.npz")

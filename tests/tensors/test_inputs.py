import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from whydiff.errors import TensorError
from whydiff.tensors import TensorSpec, read_inputs, read_outputs


def spec(dtype="float32", shape=None, name="x"):
    return TensorSpec(name, np.dtype(dtype), shape)


def test_whole_files_are_samples(specs, sample, same):
    np.savez("a.npz", **sample)
    np.savez_compressed("b.npz", *sample.values())
    samples = read_inputs(["a.npz", Path("b.npz")], specs)
    assert samples.description == "2 samples from a.npz, b.npz"
    assert samples.paths == (Path("a.npz"), Path("b.npz"))
    assert samples.notes == ()
    for feeds in samples:
        same(feeds, sample)


def test_named_files_pair_up_in_order(specs, sample, same):
    np.save("a.npy", sample["x"])
    np.save("b=1.npy", sample["x"] + 1)
    np.save("i.npy", sample["ids"])
    first, second = read_inputs(["x=a.npy", "x=b=1.npy", "ids=i.npy", "ids=i.npy"], specs)
    same(first, sample)
    same(second, sample | {"x": sample["x"] + 1})
    with pytest.raises(TensorError, match="no counterpart for 'ids'"):
        read_inputs(["x=a.npy", "x=a.npy", "ids=i.npy"], specs)
    with pytest.raises(TensorError, match="not tied to any input"):
        read_inputs(["x=a.npy", "i.npy"], specs)
    with pytest.raises(TensorError, match="1 unnamed tensor, but the model's inputs are 'x', 'ids'"):
        read_inputs(["a.npy"], specs)


def test_an_archive_named_like_an_input_is_still_whole(specs, sample, same):
    np.savez("x.npz", **sample)
    same(read_inputs("x.npz", specs)[0], sample)
    same(read_outputs("x.npz", specs)[0], sample)


def test_a_directory_is_read_in_natural_order():
    Path("data").mkdir()
    for index in (10, 2, 1):
        np.save(f"data/s{index}.npy", np.float32(index))
    Path("data/README.md").write_text("notes")
    Path("data/._s1.npy").write_text("resource fork")
    samples = read_inputs(["data/"], [spec(shape=())])
    assert [feeds["x"] for feeds in samples] == [1, 2, 10]
    assert samples.description == "3 samples from data/"
    assert len(samples.paths) == 4


def test_subdirectories_hold_one_file_for_each_input(specs, sample, same):
    for directory in ("data/a", "data/b"):
        Path(directory).mkdir(parents=True)
        for name, value in (sample | {"label": np.zeros(1)}).items():
            np.save(f"{directory}/{name}.npy", value)
    samples = read_inputs("data", specs)
    assert len(samples) == 2
    same(samples[-1], sample)
    assert "label.npy" in samples.notes[0]


def test_memory_does_not_grow_with_the_samples():
    np.save("a.npy", np.zeros(1 << 20, np.float32))
    tracemalloc.start()
    count = sum(1 for _ in read_inputs(["a.npy"] * 25, [spec()]))
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 25
    assert max_bytes < 50 << 20


def test_layout_and_byte_order_are_normalised(same):
    value = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save("a.npy", np.asfortranarray(value.astype(">f4")))
    same(read_inputs("a.npy", [spec()])[0], {"x": value})


@pytest.mark.parametrize("stored_dtype", [ml_dtypes.bfloat16, np.uint16])
def test_bfloat16_is_recovered_from_its_bits(stored_dtype, same):
    value = np.array([1.5, -3e30], ml_dtypes.bfloat16)
    np.save("a.npy", value.view(stored_dtype))
    for read in (read_inputs, read_outputs):
        same(read("a.npy", [spec("bfloat16")])[0], {"x": value})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([0.1, np.inf, np.nan]), "float32"),
        (np.float32([0.1, 65504]), "float16"),
        (np.float32([0.1, 1e38]), "bfloat16"),
        (np.array([2, -3], ml_dtypes.bfloat16), "int32"),
        (np.int64([-(2**31), 2**31 - 1]), "int32"),
        (np.int32([7]), "int64"),
        (np.float32([0, 1]), "bool"),
        (np.array([True, False]), "int64"),
        (np.uint8([255]), "float16"),
        (np.zeros((0, 2)), "int8"),
        (np.array(3.0), "int64"),
    ],
)
def test_conversions_that_keep_the_meaning(value, dtype, same):
    samples = read_inputs({"x": value}, [spec(dtype)])
    same(samples[0], {"x": value.astype(dtype)})
    assert samples.notes == (f"Converted 'x' from {value.dtype} to {dtype}.",)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "int64"),
        (np.nan, "int32"),
        (2**31, "int32"),
        (2.0**63, "int64"),
        (np.uint64(2**63), "int64"),
        (np.int8(-1), "uint8"),
        (np.float16("-inf"), "int32"),
        (7e4, "float16"),
        (1e300, "bfloat16"),
        (1e3, "float8_e4m3fn"),
        (2049, "float16"),
        (2, "bool"),
        (1j, "float32"),
        ("one", "float32"),
    ],
)
def test_conversions_that_change_the_meaning(value, dtype):
    with pytest.raises(TensorError, match=f"input 'x'.*{dtype}"):
        read_inputs({"x": np.array(value)}, [spec(dtype)])


def test_integers_convert_exactly_when_they_fit():
    rng = np.random.default_rng(0)
    types = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    edges = [edge + step for t in types for edge in (np.iinfo(t).min, np.iinfo(t).max) for step in (-1, 0, 1)]
    for _ in range(600):
        source, target, value = (items[rng.integers(len(items))] for items in (types, types, edges))
        if not np.iinfo(source).min <= value <= np.iinfo(source).max:
            continue
        if np.iinfo(target).min <= value <= np.iinfo(target).max:
            assert read_inputs({"x": np.array(value, source)}, [spec(target)])[0]["x"].item() == value
        else:
            with pytest.raises(TensorError):
                read_inputs({"x": np.array(value, source)}, [spec(target)])


def test_strings_become_objects():
    np.save("a.npy", np.array(["é", "bc"]))
    value = read_inputs("a.npy", [spec(object)])[0]["x"]
    assert (value.dtype, value.tolist()) == (object, ["é", "bc"])


@pytest.mark.parametrize(
    ("shape", "advice"), [((3, 4, 5), "batch axis"), ((1, 4, 5, 3), "Move the channels"), ((2,), "model's shape")]
)
def test_a_wrong_shape_comes_with_advice(shape, advice):
    with pytest.raises(TensorError, match=rf"takes \[n, 3, 4, 5\].*{advice}"):
        read_inputs({"x": np.zeros(shape)}, [spec(shape=("n", 3, 4, 5))])


def test_names(specs, sample):
    with pytest.raises(TensorError, match="lacks the model's input 'x'; it has 'image'"):
        read_inputs({"image": sample["x"]}, specs[:1])
    assert "Ignored 'label'" in read_inputs(sample | {"label": object()}, specs).notes[0]
    assert list(read_inputs({"x": sample["x"]}, specs, optional=["ids"])[0]) == ["x"]
    with pytest.raises(TensorError, match="Weights cannot be overridden"):
        read_inputs(sample, specs, optional=["ids"])


def test_axes_that_disagree_give_one_note(specs, sample):
    samples = read_inputs([sample | {"ids": sample["ids"][:1]}] * 3, specs)
    assert samples.notes == ("The axis 'batch' is 2 in 'x' but 1 in 'ids'.",)


def test_every_sample_is_checked_up_front(specs, sample):
    with pytest.raises(TensorError, match="sample 2"):
        read_inputs([sample, sample, sample | {"x": np.zeros(1)}], specs)


def test_unusable_sources():
    Path("empty").mkdir()
    Path("a.csv").write_text("1,2")
    os.mkfifo("pipe.npy")
    np.save("objects.npy", np.array([{}]))
    np.save("records.npy", np.zeros(2, "f4,i4"))
    causes = {
        "absent.npy": "no such file",
        "x=": "no such file",
        "empty": "holds no inputs",
        "a.csv": "no known format",
        "pipe.npy": "not a regular file",
        "objects.npy": "pickled",
        "records.npy": "not a tensor type",
    }
    for source, cause in causes.items():
        with pytest.raises(TensorError, match=cause):
            read_inputs([source], [spec()])
    with pytest.raises(TensorError, match="No inputs"):
        read_inputs([], [spec()])


def test_outputs_are_kept_as_stored(specs, same):
    odd = {"x": np.zeros((3, 5), np.float64)}
    samples = read_outputs(odd, specs)
    same(samples[0], odd)
    assert samples.digits is None
    assert read_outputs({"x": np.zeros(6)}, specs)[0]["x"].shape == (2, 3)
    assert read_outputs({"x": np.zeros(7)}, specs)[0]["x"].shape == (7,)
    with pytest.raises(TensorError, match="none of the model's outputs"):
        read_outputs({"z": np.zeros(1)}, specs)

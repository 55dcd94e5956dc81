import base64
import io
import json
import os
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from onnx import numpy_helper

from whydiff.errors import TensorError
from whydiff.tensors import TensorSpec, read_inputs, read_outputs
from whydiff.tensors.formats import json_text

FLOAT = np.dtype("float32")
EXPORT = """[
  { "name" : "x", "dimensions" : "2x3", "values" : [ 0.333333, nan, -nan, inf, -inf, 1e+06 ] },
  { "name" : "ids", "dimensions" : "", "values" : [ 9007199254740993 ] },
  { "name" : "inf [nan]", "dimensions" : "1", "values" : [ -nan(ind) ] }
]"""


def run_polygraphy(samples, runners=("trt-runner-01/02/03-04:05",), **paths):
    comparator = pytest.importorskip("polygraphy.comparator")
    from polygraphy.backend.base import BaseRunner
    from polygraphy.common import TensorMetadata

    class Echo(BaseRunner):
        def get_input_metadata_impl(self):
            return TensorMetadata.from_feed_dict(samples[0])

        def infer_impl(self, feed_dict):
            self.inference_time = 0.1
            return {name: value + runners.index(self.name) for name, value in feed_dict.items()}

    comparator.Comparator.run([Echo(name=name) for name in runners], data_loader=samples, **paths)


@pytest.mark.parametrize("suffix", [".json", ""])
def test_polygraphy(suffix, specs, sample, same):
    expected_samples = [sample, sample | {"x": -sample["x"] - 1}]
    run_polygraphy(
        expected_samples, save_inputs_path=f"in{suffix}", save_outputs_path=f"out{suffix}", save_input_blob_path="blob"
    )
    for samples in (read_inputs(f"in{suffix}", specs), read_inputs("blob", specs), read_outputs(f"out{suffix}", specs)):
        for actual, expected in zip(samples, expected_samples, strict=True):
            same(actual, expected)


def test_polygraphy_runners(specs, sample):
    run_polygraphy([sample], ("trt-runner-01/02/03", "onnxrt-runner-01/02/03"), save_outputs_path="out.json")
    for choice in ("onnxrt-runner-01/02/03", "onnxrt", "1"):
        assert read_outputs(f"out.json#{choice}", specs)[0]["x"][0, 0] == 1
    for source in ("out.json", "out.json#tf"):
        with pytest.raises(TensorError, match=r"'trt-runner-01/02/03', 'onnxrt-runner-01/02/03'.*FILE#RUNNER"):
            read_outputs(source, specs)


def test_old_polygraphy_arrays(specs, sample, same):
    archive, plain = io.BytesIO(), io.BytesIO()
    np.savez(archive, sample["x"])
    np.save(plain, sample["ids"])
    texts = {"x": archive.getvalue().decode("latin-1"), "ids": base64.b64encode(plain.getvalue()).decode()}
    tag = {"__polygraphy_encoded_ndarray": "polygraphy_serialized_json_type"}
    Path("old.json").write_text(json.dumps([{name: {"array": text} | tag for name, text in texts.items()}]))
    same(read_inputs("old.json", specs)[0], sample)


def test_torch(specs, sample, same):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(value) for name, value in sample.items()}
    tensors["x"] = tensors["x"].T.contiguous().T.requires_grad_()
    same(read_inputs(tensors, specs)[0], sample)
    row = tuple(tensors.values())
    for content, count in [(tensors, 1), (row, 1), (list(row), 1), ([tensors] * 2, 2), ([row] * 3, 3)]:
        torch.save(content, "a.pt")
        samples = read_inputs("a.pt", specs)
        assert len(samples) == count
        same(samples[-1], sample)
    torch.save(torch.tensor(1.5, dtype=torch.bfloat16), "a.pt")
    same(read_outputs("a.pt", specs[:1])[0], {"x": np.array(1.5, ml_dtypes.bfloat16)})
    pytest.importorskip("polygraphy.json").save_json([tensors], "a.json")
    same(read_inputs("a.json", specs)[0], sample)


def test_torch_files_run_no_code_and_have_bounded_expansion(specs):
    torch = pytest.importorskip("torch")

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(DirectoryCreator(), "a.pt")
    with pytest.raises(TensorError, match="pickled objects"):
        read_inputs("a.pt", specs)
    assert not Path("ran").exists()
    torch.save(torch.zeros(1).expand(1 << 40, 3), "a.pt")
    with pytest.raises(TensorError, match="would expand"):
        read_inputs("a.pt", specs[:1])


def test_torch_is_optional(specs, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("a.pt").touch()
    with pytest.raises(TensorError, match="pip install torch"):
        read_inputs("a.pt", specs)


def test_safetensors(specs, sample, same):
    sample["x"] = sample["x"].astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file(sample, "a.safetensors")
    same(read_outputs("a.safetensors", specs)[0], sample)


def test_onnx_test_data(specs, sample, same):
    directory = Path("case/test_data_set_0")
    directory.mkdir(parents=True)
    items = [np.ones(2, FLOAT), np.zeros(1, FLOAT)]
    protos = {
        "input_0": numpy_helper.from_array(sample["x"], "stale"),
        "input_1": numpy_helper.from_array(sample["ids"]),
        "input_2": numpy_helper.from_list(items, "items"),
        "output_1": numpy_helper.from_array(sample["ids"] + 1),
    }
    for stem, proto in protos.items():
        (directory / f"{stem}.pb").write_bytes(proto.SerializeToString())
    inputs = [*specs, TensorSpec("items", FLOAT, (None,), is_sequence=True)]
    same(read_inputs("case", inputs)[0], sample | {"items": items})
    same(read_outputs(directory, specs)[0], {"ids": sample["ids"] + 1})
    same(read_inputs(directory / "input_0.pb", specs[:1])[0], {"x": sample["x"]})


def test_a_protobuf_cannot_point_at_other_files(specs, sample):
    proto = numpy_helper.from_array(sample["x"])
    proto.data_location = proto.EXTERNAL
    Path("a.pb").write_bytes(proto.SerializeToString())
    with pytest.raises(TensorError, match="another file"):
        read_inputs("a.pb", specs[:1])


@pytest.mark.parametrize("text", [EXPORT, "\ufeff" + EXPORT.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_trtexec_export(text, specs):
    Path("out.json").write_bytes(text.encode())
    samples = read_outputs("out.json", [*specs, TensorSpec("inf [nan]", FLOAT, None)])
    expected = np.float32([[0.333333, np.nan, np.nan], [np.inf, -np.inf, 1e6]])
    np.testing.assert_array_equal(samples[0]["x"], expected, strict=True)
    np.testing.assert_array_equal(samples[0]["ids"], np.array(9007199254740993), strict=True)
    assert np.isnan(samples[0]["inf [nan]"]).all()
    assert samples.digits == 6


def test_trtexec_dumps(sample, same):
    long = "n" * 200
    outputs = {"/head/out.1:0": sample["x"].astype(np.float16), "count": np.array(3, np.int32), long: sample["ids"]}
    Path("run").mkdir()
    long_file = f"{long}.output.2.2.int64.raw"
    files = ["_head_out.1_0.output.2.3.fp16.raw", "count.output..int32.raw", f"{long_file[:73]}...{long_file[-73:]}"]
    for file, value in zip(files, outputs.values(), strict=True):
        value.tofile(f"run/{file}")
    sample["x"].tofile("run/x.input.2.3.fp32.raw")
    same(read_outputs("run", [TensorSpec(name, FLOAT, None) for name in outputs])[0], outputs)
    same(read_inputs("run", [TensorSpec("x", FLOAT, (None, None))])[0], {"x": sample["x"]})
    twins = [TensorSpec(name, FLOAT, None) for name in ("/head/out.1:0", "/head/out.1/0")]
    with pytest.raises(TensorError, match="to both"):
        read_outputs(f"run/{files[0]}", twins)
    assert list(read_outputs(f"/head/out.1/0=run/{files[0]}", twins)[0]) == ["/head/out.1/0"]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((1, 3), "exactly twice"), (("a", "b"), "2 dynamic axes"), (("a", 4), "multiple of 16"), (None, "declares none")],
)
def test_ambiguous_raw_files(shape, cause, sample):
    sample["x"].tofile("a.bin")
    for read in (read_inputs, read_outputs):
        with pytest.raises(TensorError, match=cause):
            read("a.bin", [TensorSpec("x", FLOAT, shape)])


def test_npy_disguised_as_raw(specs, sample):
    np.save("a.npy", sample["x"])
    with pytest.raises(TensorError, match="npy header"):
        read_inputs(Path("a.npy").rename("a.dat"), specs[:1])


def test_files_that_declare_excessive_sizes(specs, monkeypatch):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 3)})
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy", "x.npy")
        archive.infolist()[0].file_size = 1 << 44
    Path("deep.json").write_text("[" * 100_000)
    Path("wide.json").write_text("[" + "[]," * 2000 + "[]]")
    monkeypatch.setattr(json_text, "MAX_CONTAINERS", 1000)
    Path("big.json").touch()
    os.truncate("big.json", json_text.MAX_BYTES + 1)
    causes = {
        "a.npy": "data bytes are present",
        "a.npz": "expand",
        "deep.json": "levels",
        "wide.json": "containers",
        "big.json": "2 GiB",
    }
    for source, cause in causes.items():
        with pytest.raises(TensorError, match=cause):
            read_inputs(source, specs[:1])


WRITERS = {
    "a.npy": lambda path, feeds: np.save(path, feeds["x"]),
    "a.npz": lambda path, feeds: np.savez(path, **feeds),
    "packed.npz": lambda path, feeds: np.savez_compressed(path, **feeds),
    "a.safetensors": lambda path, feeds: safetensors.numpy.save_file(feeds, path),
    "a.pt": lambda path, feeds: (torch := pytest.importorskip("torch")).save(torch.from_numpy(feeds["x"]), path),
    "a.pb": lambda path, feeds: Path(path).write_bytes(numpy_helper.from_array(feeds["x"], "x").SerializeToString()),
    "inputs.json": lambda path, feeds: run_polygraphy([feeds], save_inputs_path=path),
    "results.json": lambda path, feeds: run_polygraphy([feeds], save_outputs_path=path),
    "export.json": lambda path, feeds: Path(path).write_text(EXPORT),
    "a.bin": lambda path, feeds: feeds["x"].tofile(path),
    "x.input.2.3.fp32.raw": lambda path, feeds: feeds["x"].tofile(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_files_raise_only_tensor_errors(name, specs, sample):
    WRITERS[name](name, sample)
    original = Path(name).read_bytes()
    assert len(read_inputs(name, specs[:1])) == 1
    rng = np.random.default_rng(0)
    refused = 0
    for round_ in range(200):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            start, other = rng.integers(len(original), size=2)
            length = rng.choice([1, 1, 1, 4, len(original)])
            data[start : start + length] = [rng.bytes(1), b"", original[other : other + length]][rng.integers(3)]
        Path(name).write_bytes(data)
        try:
            (read_inputs, read_outputs)[round_ % 2](name, specs[:1])[0]
        except TensorError as error:
            assert name in str(error)
            refused += 1
    assert refused

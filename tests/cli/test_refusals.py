import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

BAD_INPUT = {
    "diagnose absent.onnx": "Cannot read the model absent.onnx",
    "diagnose .": "is a directory",
    "diagnose empty.onnx": "empty",
    "diagnose truncated.onnx": "truncated",
    "diagnose model.npz": "not an ONNX model",
    "diagnose pointer.onnx": "git lfs pull",
    "diagnose bare.onnx": "gone.bin, which is missing",
    "diagnose custom.onnx": "custom operator acme::Warp",
    "diagnose custom.onnx --precision bf16": "custom operator acme::Warp",
    "diagnose unlisted.onnx": "Warp",
    "diagnose model.onnx --inputs absent.npz": "no such file",
    "diagnose model.onnx --inputs name.npz": "lacks the model's input 'x'",
    "diagnose model.onnx --inputs shape.npy": "shape is [8, 31]",
    "diagnose model.onnx --inputs pickled.npy": "pickled",
    "diagnose model.onnx --shapes y:1x32": "'y'",
    "diagnose model.onnx --reference absent.onnx": "absent.onnx",
    "diagnose model.onnx --reference name.npz": "none of the model's outputs",
    "diagnose model.onnx --reference-plugin empty.onnx": "cannot load empty.onnx",
    "diagnose model.onnx --precision fp8": "fp16 or bf16",
    "diagnose model.onnx --atol -1": "--atol",
    "diagnose model.onnx --timeout 0": "--timeout",
    "diagnose model.onnx --target tensorflow": "no target 'tensorflow'",
    "diagnose model.onnx --target onnxruntime:nonesuch": "nonesuch",
    "diagnose model.onnx --target engine:absent.plan": "absent.plan",
    "diagnose model.onnx --target recorded:absent.npz": "absent.npz",
    "diagnose model.onnx --target 'command:./absent {model} {inputs} {outputs}'": "absent",
    "compare model.onnx --target emulate": "two targets",
    "report model.onnx": "model.onnx",
    "report absent.json": "absent.json",
}
BAD_DESTINATION = [
    "fix model.onnx --output model.onnx",
    "fix model.onnx --output link.onnx",
    "fix model.onnx --output model.npz --inputs model.npz",
    "fix model.onnx --output split.onnx --reference split.onnx",
    "fix model.onnx --output fixed.onnx --reference split.onnx",
    "fix model.onnx --output out.npy --target recorded:out.npy --inputs model.npz",
    "fix model.onnx --output absent/fixed.onnx",
    "fix model.onnx --output .",
    "fix model.onnx --output both --json both",
    "fix split.onnx --output fixed.onnx",
    "fix split.onnx --output fixed.onnx.data",
    "fix scattered.onnx --output w3",
    "diagnose model.onnx --json model.onnx",
    "diagnose model.onnx --html model.npz",
    "diagnose model.onnx --json pipe",
    "diagnose split.onnx --html fixed.onnx.data",
    "diagnose model.onnx --inputs model.npz --reference out.npy --json out.npy",
    "reduce model.onnx --output .",
    "reduce model.onnx --output both --json both",
    "demo --output .",
    "demo --html model.onnx",
    "runner --output model.onnx",
    "runner --output script.py",
]


@pytest.fixture
def refusal(cli, snapshot):
    def refusal(line):
        argv, before = shlex.split(line), snapshot()
        emulated = argv[0] in ("diagnose", "fix", "reduce") and "--target" not in argv
        result = cli(*argv, *["--target", "emulate"] * emulated)
        assert (result.status, result.out) == (2, "") and snapshot() == before
        # One line: the cause, and then the next step.
        assert re.fullmatch(r"whydiff: .+[.;] .+\n", result.err) and "bug in whydiff" not in result.err
        return result.err

    return refusal


def split(model, name, **options):
    onnx.save(onnx.load(model), name, save_as_external_data=True, **options)


@pytest.mark.parametrize(("line", "cause"), BAD_INPUT.items())
def test_bad_input(line, cause, model, refusal):
    Path("empty.onnx").touch()
    Path("truncated.onnx").write_bytes(model.read_bytes()[:2000])
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    split(model, "bare.onnx", location="gone.bin")
    os.remove("gone.bin")
    custom = onnx.load(model)
    custom.graph.node[2].op_type, custom.graph.node[2].domain = "Warp", "acme"
    onnx.save(custom, "unlisted.onnx")
    custom.opset_import.append(helper.make_opsetid("acme", 1))
    onnx.save(custom, "custom.onnx")
    np.savez("name.npz", image=np.zeros((8, 32)))
    np.save("shape.npy", np.zeros((8, 31)))
    np.save("pickled.npy", {"x": np.zeros((8, 32))})
    assert cause in refusal(line)


@pytest.mark.parametrize("line", BAD_DESTINATION)
def test_nothing_of_the_users_is_overwritten(line, model, refusal):
    split(model, "split.onnx", location="fixed.onnx.data")
    split(model, "scattered.onnx", all_tensors_to_one_file=False, size_threshold=0)
    np.save("out.npy", np.zeros((8, 32), np.float32))
    Path("link.onnx").symlink_to(model)
    Path("script.py").write_text('#!/usr/bin/env python3\n"""My own."""\n')
    os.mkfifo("pipe")
    assert re.search("overwrite|Cannot write", refusal(line))


def test_a_read_only_destination(model, directory, refusal, read_only):
    read_only(directory)
    assert "read-only" in refusal("fix model.onnx --output fixed.onnx")


def test_tensorrt_without_a_gpu_is_not_replaced(model, refusal, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "TensorRT" in refusal("diagnose model.onnx --target tensorrt")
    result = cli("diagnose", model)
    assert result.status == 0 and "TensorRT cannot run here" in result.out

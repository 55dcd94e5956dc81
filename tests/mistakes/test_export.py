import fractions
import io
import runpy
import zipfile

import pytest

import whydiff

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

SOURCE = """
from collections import OrderedDict

import torch
from torch import nn

def build():
    torch.manual_seed(0)
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(0.3), nn.Dropout())
    return nn.Sequential(OrderedDict(first=block(), second=block(), head=nn.Linear(8, 8)))
"""
X = torch.linspace(-9, 9, 512).sin().reshape(2, 4, 8, 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # The file is named like a module that is imported already.
    (folder := tmp_path_factory.mktemp("export")).joinpath("io.py").write_text(SOURCE)
    torch.export.save(torch.export.export(build(folder).eval(), (X,)), folder / "model.pt2")
    return folder


def build(folder):
    return runpy.run_path(str(folder / "io.py"))["build"]()


def diagnose(folder, exported, reference):
    torch.onnx.export(exported.eval(), (X,), folder / "model.onnx", input_names=["x"], dynamo=False)
    return whydiff.diagnose(folder / "model.onnx", inputs={"x": X.numpy()}, target="emulate", reference=reference)


@pytest.mark.parametrize("kind", ["model.pt2", "io.py:build", "module"])
def test_a_departure_is_localised_to_its_module(folder, kind):
    reference = build(folder) if kind == "module" else str(folder / kind)
    exported = build(folder)
    assert not diagnose(folder, exported, reference).findings
    exported.second[2].negative_slope = 0.01
    (found,) = diagnose(folder, exported, reference).findings
    assert (found.cause, found.nodes) == ("export", ("/second/second.2/LeakyRelu",))
    assert "in second.2 " in found.headline


def test_modules_that_were_folded_together_are_both_named(folder):
    (exported := build(folder)).second[1].running_mean += 1
    (found,) = diagnose(folder, exported, build(folder)).findings
    assert "in second.0 or second.1 " in found.headline and found.nodes == ("/second/second.0/Conv",)


@pytest.mark.parametrize("entry", ["data/sample_inputs/model.pt", "data/constants/Opaque_obj_0", "data/aotinductor/a"])
def test_a_pt2_file_with_other_objects_than_tensors_is_refused(folder, tmp_path, entry):
    torch.save(((X, fractions.Fraction(1, 2)), {}), pickled := io.BytesIO())
    with zipfile.ZipFile(folder / "model.pt2") as given, zipfile.ZipFile(tmp_path / "other.pt2", "w") as other:
        entries = {name: given.read(name) for name in given.namelist()}
        for name, data in (entries | {f"{min(entries).partition('/')[0]}/{entry}": pickled.getvalue()}).items():
            other.writestr(name, data)
    with pytest.raises(whydiff.WhydiffError, match=r"Weights only load failed|pickled objects"):
        diagnose(folder, build(folder), str(tmp_path / "other.pt2"))

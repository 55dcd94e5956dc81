from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

from whydiff.graph import load_model
from whydiff.tensors import Array

Make = Callable[..., ir.Model]


@pytest.fixture
def make(tmp_path: Path) -> Make:
    """Saves and loads a graph given as text. Nodes are named after their outputs, and weights lie in another file."""

    def make(graph: str, **weights: Array) -> ir.Model:
        proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20, "acme": 1]> g {graph}')
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
        for node in proto.graph.node:
            node.name = f"/{node.output[0]}[0]"
        path = tmp_path / "my $models" / f"{len(list(tmp_path.rglob('*.onnx')))}.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(proto, path, save_as_external_data=True, location=f"{path.stem}.data")
        return load_model(path)

    return make


@pytest.fixture
def square(make: Make) -> ir.Model:
    return make("(float[n] x) => (float[n] y) { y = Mul(x, x) }")

"""A small model with a real fault: a few tokens carry values near 400, whose squares overflow in an fp16 norm."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from whydiff.api import diagnose
from whydiff.files import fill_directory, find_unused_path
from whydiff.report import Report
from whydiff.tensors import save_npz

_TOKENS, _WIDTH, _BLOCKS = 32, 64, 4


def _create_model(rng: np.random.Generator) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add_node(name: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else f"{name}.{index}" for index, value in enumerate(inputs)]
        arrays = [
            (np.asarray(value, np.float32), key) for value, key in zip(inputs, names, strict=True) if value is not key
        ]
        weights.extend(numpy_helper.from_array(*pair) for pair in arrays)
        nodes.append(helper.make_node(name.rpartition("/")[2], names, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def add_norm(scope: str, x: str) -> str:
        mean = add_node(f"{scope}/ReduceMean", add_node(f"{scope}/Pow", x, 2), axes=[-1])
        return add_node(f"{scope}/Div", x, add_node(f"{scope}/Sqrt", add_node(f"{scope}/Add", mean, 1e-5)))

    x = "tokens"
    for index in range(_BLOCKS):
        scope = f"/blocks.{index}"
        up, down = rng.normal(0, _WIDTH**-0.5, (2, _WIDTH, _WIDTH))
        hidden = add_node(f"{scope}/up/Relu", add_node(f"{scope}/up/MatMul", add_norm(f"{scope}/norm", x), up))
        if index == 1:
            down[5, 7] = 220
        x = add_node(f"{scope}/Add", x, add_node(f"{scope}/down/MatMul", hidden, down))
    names = "tokens", add_norm("/norm", x)
    value_infos = [[helper.make_tensor_value_info(name, 1, [1, _TOKENS, _WIDTH])] for name in names]
    graph = helper.make_graph(nodes, "demo", value_infos[0], value_infos[1], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def run_demo(directory: Path | None, **options: Any) -> Report:
    """Keeps the model and its inputs in `directory`, if one is given."""
    if directory is None:
        with tempfile.TemporaryDirectory(prefix="whydiff-") as work_directory:
            report = run_demo(Path(work_directory), **options)
        return replace(report, next_step=f"whydiff demo --output {find_unused_path(Path('demo'))}", inputs="1 sample")
    rng = np.random.default_rng(0)
    with fill_directory(directory) as temporary_path:
        onnx.save(_create_model(rng), temporary_path / "model.onnx")
        save_npz(temporary_path / "inputs.npz", {"tokens": rng.normal(size=(1, _TOKENS, _WIDTH)).astype(np.float32)})
    return diagnose(
        directory / "model.onnx", inputs=directory / "inputs.npz", precision="fp16", target="emulate", **options
    )

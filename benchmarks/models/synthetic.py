"""Build fp16 transformers of any size from random weights, with numpy and onnx alone.

From a third of the way in, a few tokens carry a massive activation. Its square overflows in every later norm of the
residual stream, and nothing else in the model is wrong.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.models.files import parse_arguments, write_atomically, write_labels

MASSIVE, MASSIVE_CHANNEL = 1200, 7
PATCH = 3 * 14 * 14
POOL = 8_388_593  # A prime, so that no row of a tiled matrix repeats another.
PAGE = 4096


class Transformer:
    """InternViT's layers as they are exported. Matrices go straight to `weight_file`, if there is one."""

    def __init__(self, width: int, mlp: int, heads: int, tokens: int, weight_file: BinaryIO | None = None):
        self.width, self.hidden, self.heads, self.tokens, self.weight_file = width, mlp, heads, tokens, weight_file
        self.rng = np.random.default_rng(0)
        self.graph = onnx.GraphProto(name="transformer")
        self.pools: dict[int, np.ndarray] = {}
        self.faults: list[dict] = []

    def add_constant(self, name: str, value, dtype=np.float16) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_matrix(self, name: str, rows: int, columns: int) -> str:
        if self.weight_file is None:
            return self.add_constant(name, self.rng.normal(0, rows**-0.5, (rows, columns)))
        if rows not in self.pools:
            self.pools[rows] = self.rng.normal(0, rows**-0.5, POOL).astype(np.float16)
        self.weight_file.write(bytes(-self.weight_file.tell() % PAGE))
        location = {"location": Path(self.weight_file.name).name, "offset": self.weight_file.tell()}
        start, remaining_count = self.rng.integers(POOL), rows * columns
        while remaining_count:
            tile = self.pools[rows][start : start + remaining_count]
            self.weight_file.write(tile.data)
            start, remaining_count = 0, remaining_count - tile.size
        tensor = self.graph.initializer.add(
            name=name, dims=[rows, columns], data_type=TensorProto.FLOAT16, data_location=TensorProto.EXTERNAL
        )
        for key, value in {**location, "length": 2 * rows * columns}.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def add_node(self, scope: str, kind: str, *inputs, **attributes) -> str:
        """Add the node `scope/kind`. An input that is not a tensor's name becomes an fp16 constant."""
        name = f"{scope}/{kind}"
        names = [x if isinstance(x, str) else self.add_constant(f"{name}.constant", x) for x in inputs]
        self.graph.node.append(helper.make_node(kind, names, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def add_reshape(self, scope: str, x: str, *tail: int) -> str:
        return self.add_node(
            scope, "Reshape", x, self.add_constant(f"{scope}.shape", [-1, self.tokens, *tail], np.int64)
        )

    def add_linear(self, scope: str, x: str, rows: int, columns: int) -> str:
        product = self.add_node(scope, "MatMul", x, self.add_matrix(f"{scope}.weight", rows, columns))
        return self.add_node(scope, "Add", product, self.rng.normal(0, 0.02, columns))

    def add_norm(self, scope: str, x: str, overflows: bool = False) -> str:
        first = len(self.graph.node)
        mean_square = self.add_node(scope, "ReduceMean", self.add_node(scope, "Pow", x, 2), axes=[-1])
        unit = self.add_node(
            scope, "Div", x, self.add_node(scope, "Sqrt", self.add_node(scope, "Add", mean_square, 1e-6))
        )
        result = self.add_node(scope, "Mul", unit, self.rng.normal(1, 0.1, self.width))
        if overflows:
            self.faults.append({"nodes": [node.name for node in self.graph.node[first:]], "causes": ["overflow"]})
        return result

    def add_attention(self, scope: str, x: str) -> str:
        depth = self.width // self.heads
        q, k, v = (self.add_linear(f"{scope}/{part}", x, self.width, self.width) for part in "qkv")
        q = self.add_node(f"{scope}/q", "Mul", self.add_norm(f"{scope}/q_norm", q), depth**-0.5)
        k = self.add_norm(f"{scope}/k_norm", k)
        q, k, v = (
            self.add_node(
                f"{scope}/{part}", "Transpose", self.add_reshape(f"{scope}/{part}", y, self.heads, depth), perm=perm
            )
            for part, y, perm in [("q", q, [0, 2, 1, 3]), ("k", k, [0, 2, 3, 1]), ("v", v, [0, 2, 1, 3])]
        )
        weights = self.add_node(scope, "Softmax", self.add_node(f"{scope}/scores", "MatMul", q, k), axis=-1)
        mixed = self.add_node(scope, "Transpose", self.add_node(scope, "MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.add_linear(f"{scope}/proj", self.add_reshape(scope, mixed, self.width), self.width, self.width)

    def add_mlp(self, scope: str, x: str) -> str:
        x = self.add_linear(f"{scope}/fc1", x, self.width, self.hidden)
        gate = self.add_node(scope, "Add", self.add_node(scope, "Erf", self.add_node(scope, "Div", x, math.sqrt(2))), 1)
        gelu = self.add_node(f"{scope}/half", "Mul", self.add_node(scope, "Mul", x, gate), 0.5)
        return self.add_linear(f"{scope}/fc2", gelu, self.hidden, self.width)

    def add_block(self, scope: str, x: str, gain: float, overflows: bool) -> str:
        for index, (name, layer) in enumerate([("attn", self.add_attention), ("mlp", self.add_mlp)], 1):
            update = layer(f"{scope}/{name}", self.add_norm(f"{scope}/norm{index}", x, overflows))
            update = self.add_node(f"{scope}/ls{index}", "Mul", update, gain * self.rng.normal(1, 0.1, self.width))
            x = self.add_node(f"{scope}/residual{index}", "Add", x, update)
        return x

    def save(self, path: Path, blocks: int, faulty: bool) -> None:
        patch, onset = min(PATCH, self.width), blocks // 3 if faulty else blocks
        spike, damping = np.zeros((self.tokens, self.width), np.float16), np.ones(self.width)
        spike[:: max(16, self.tokens // 8), MASSIVE_CHANNEL] = MASSIVE
        damping[MASSIVE_CHANNEL] = 1 / MASSIVE

        x = self.add_linear("/embed", "patches", patch, self.width)
        for index in range(blocks):
            if index == onset:
                x = self.add_node("/spike", "Add", x, spike)
            x = self.add_block(f"/blocks.{index}", x, min(1, 2 / math.sqrt(blocks)), overflows=index >= onset)
        # Left in the output, the massive channel would dwarf the error in all the others.
        self.add_node("/head", "Mul", x, damping)
        self.graph.node[-1].output[0] = "features"

        for values, name, size in [(self.graph.input, "patches", patch), (self.graph.output, "features", self.width)]:
            values.append(helper.make_tensor_value_info(name, TensorProto.FLOAT16, ["batch", self.tokens, size]))
        if self.weight_file:
            self.weight_file.flush()
        with write_atomically(
            path, {"patches": self.rng.normal(size=(1, self.tokens, patch)).astype(np.float16)}
        ) as temporary_path:
            model = helper.make_model(self.graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
            temporary_path.write_bytes(model.SerializeToString())
            write_labels(path, faults=self.faults, tolerated=["/spike/Add"] if faulty else [])


def build_internvit(output_directory: Path, blocks=45, width=3200, mlp=12800, heads=25, tokens=1025) -> Path:
    """A model with external weights: at the defaults InternViT-6B's shape, and 11 GB."""
    path = Path(output_directory, f"internvit-{blocks}x{tokens}x{width}.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".weights").open("wb") as weight_file:
            Transformer(width, mlp, heads, tokens, weight_file).save(path, blocks, faulty=True)
    return path


def build_chain(output_directory: Path, blocks: int, tokens: int = 32, width: int = 64, faulty: bool = True) -> Path:
    """A narrow model with inline weights and 57 nodes to a block. `width` is a multiple of 4, from 8 up."""
    path = Path(output_directory, f"chain-{blocks}x{tokens}x{width}-{'faulty' if faulty else 'healthy'}.onnx")
    if not path.exists():
        Transformer(width, 4 * width, 4, tokens).save(path, blocks, faulty)
    return path


BUILDERS = {
    "chain-500": partial(build_chain, blocks=9),
    "chain-5000": partial(build_chain, blocks=90),
    "chain-50000": partial(build_chain, blocks=900),
    "internvit-4": partial(build_internvit, blocks=4),
    "internvit": build_internvit,
}

if __name__ == "__main__":
    args = parse_arguments(argparse.ArgumentParser(description=__doc__), BUILDERS)
    for name in args.names:
        print(BUILDERS[name](args.output_directory), flush=True)

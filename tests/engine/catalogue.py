"""Small models with known answers, whose outputs on a real engine are kept in recorded.npz.

`python tests/engine/catalogue.py FILE.npz`, with tests/ on the path, records them on a machine with TensorRT.
"""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nets import Net

from whydiff.request import Request, open_cases

WIDTH = 32


class Entry(NamedTuple):
    build: Callable
    precision: str | None
    # The fault's cause, and the scopes in which its nodes lie.
    cause: str | None = None
    scopes: tuple[str, ...] = ("/fault",)

    def save(self, directory):
        net = Net(seed=1)
        return net.save(directory / "model.onnx", self.build(net))

    def options(self, model):
        return {"inputs": model.with_suffix(".npz"), "precision": self.precision}


def stem(net):
    return net.block("/first", net.input("x", net.normal(1, 16, WIDTH)), WIDTH)


def blocks(net, x=None, count=3):
    x = x or stem(net)
    for index in range(count):
        x = net.block(f"/blocks.{index}", x, WIDTH)
    return x


def add_attention(net, x, gain=1.0, bias=None, scope="/attention"):
    q, k, v = (net.linear(f"/{part}", x, WIDTH, gain=g) for part, g in zip("qkv", (gain, gain, 1), strict=True))
    scores = net.op(f"{scope}/MatMul", q, net.op("/k/Transpose", k, perm=[0, 2, 1]))
    scores = net.op(f"{scope}/Mul", scores, WIDTH**-0.5 / gain**2)
    scores = net.op(f"{scope}/Add", scores, bias) if bias else scores
    return net.op("/mix/MatMul", net.op("/mix/Softmax", scores), v)


def build_convolutions(net):
    x, channels = net.input("x", net.normal(1, 3, 16, 16)), 3
    for index in range(6):
        weight = net.normal(16, channels, 3, 3, std=(2 / 9 / channels) ** 0.5)
        x, channels = net.op("/Relu", net.op("/Conv", x, weight, pads=[1] * 4, strides=[1 + (index == 2)] * 2)), 16
    return x


def build_large_norm(net):
    spike = np.zeros((16, WIDTH))
    spike[::4, 3] = 500
    return blocks(net, net.norm("/fault", net.op("/Add", stem(net), spike)))


def build_large_stream(net):
    x = net.linear("/fault/gain", net.norm("/norm", stem(net)), WIDTH, gain=4e4)
    return blocks(net, net.norm("/fault/norm", net.op("/fault/Add", x, net.linear("/fault/more", x, WIDTH))))


def build_exponential(net):
    powers = net.op("/fault/Exp", net.op("/Mul", stem(net), 5.0))
    return net.op("/fault/Div", powers, net.op("/fault/ReduceSum", powers, [-1]))


def build_masked_attention(net):
    keep = net.input("keep", (np.arange(16) < 12).astype(np.float32))
    return add_attention(net, stem(net), bias=net.op("/mask/Mul", net.op("/mask/Sub", 1.0, keep), -1e9))


def build_small_norm(net):
    return blocks(net, net.norm("/fault", net.op("/Mul", stem(net), 1e-4), epsilon=1e-12))


def build_large_positions(net):
    positions = net.input("positions", np.arange(5000, 5016, dtype=np.int32).reshape(16, 1))
    angles = net.op("/fault/Mul", net.op("/fault/Cast", positions, to=1), 0.7 ** np.linspace(0.3, 9, WIDTH))
    return blocks(net, net.op("/Mul", stem(net), net.op("/fault/Sin", angles)))


def build_variance(net):
    x = net.op("/fault/Add", stem(net), 60.0)
    mean = net.op("/fault/ReduceMean", x, [-1])
    squares = net.op("/fault/ReduceMean", net.op("/fault/Mul", x, x), [-1])
    return net.op("/fault/Sub", squares, net.op("/fault/Mul", mean, mean))


def build_long_sum(net):
    half = np.abs(net.normal(4096, WIDTH, std=0.01))
    return net.op("/fault/MatMul", net.input("x", np.abs(net.normal(64, 8192))), np.concatenate([half, -half]))


ENTRIES = {
    **{f"blocks-{p or 'tf32'}": Entry(blocks, p) for p in ("fp16", "bf16", None)},
    **{f"convolutions-{p or 'tf32'}": Entry(build_convolutions, p) for p in ("fp16", "bf16", None)},
    "attention": Entry(lambda net: add_attention(net, stem(net)), "fp16"),
    "masked": Entry(build_masked_attention, "fp16"),
    "large-norm": Entry(build_large_norm, "fp16", "overflow"),
    "large-stream": Entry(build_large_stream, "fp16", "overflow"),
    "large-scores": Entry(lambda net: add_attention(net, stem(net), 90, scope="/fault"), "fp16", "overflow"),
    "exponential": Entry(build_exponential, "fp16", "overflow"),
    "small-norm": Entry(build_small_norm, "fp16", "underflow"),
    "late-positions": Entry(build_large_positions, "fp16", "precision-loss"),
    "variance": Entry(build_variance, "fp16", "cancellation"),
    "long-sum": Entry(build_long_sum, "fp16", "accumulation"),
}


def record_output(entry):
    with tempfile.TemporaryDirectory() as directory:
        model = entry.save(Path(directory))
        [case] = open_cases(model, ["tensorrt"], Request(**entry.options(model)))
        [output] = case.target.run(case.model, case.samples).outputs[0].values()
        return output


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as pool:
        np.savez_compressed(sys.argv[1], **dict(zip(ENTRIES, pool.map(record_output, ENTRIES.values()), strict=True)))

"""Fixing a saved net, and running a file exactly and in the emulator."""

import numpy as np
import onnx

import whydiff
from whydiff.emulator.arithmetic import TENSORRT
from whydiff.emulator.emulation import EXACT
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph import load_model
from whydiff.targets.emulate import emulate_model

WIDTH = 64


def run_exact(path, feeds):
    return next(iter(Interpreter(ExecutionPlan(load_model(path)), feeds, EXACT).run().values()))


def run_emulated(path, feeds, arithmetic=TENSORRT):
    return next(iter(emulate_model(load_model(path), [feeds], arithmetic)[0].values()))


def fix_and_check(model, **options):
    output = model.with_name("fixed.onnx")
    options = {"inputs": model.with_suffix(".npz"), "precision": "fp16", "target": "emulate", **options}
    report = whydiff.fix(model, output, **options)
    assert report.ok, whydiff.to_text(report)
    onnx.checker.check_model(output, full_check=True)
    return report, output


def add_large_region(net):
    """Random operators that scale with their input, between a large gain and the way back."""
    x = net.linear("/in", net.input("x", net.normal(8, WIDTH)), WIDTH, gain=net.rng.uniform(4e4, 1e5))
    steps = [
        lambda x: net.op("/Relu", x),
        lambda x: net.op("/Add", x, net.linear("/branch", x, WIDTH)),
        lambda x: net.op("/Gemm", x, net.normal(WIDTH, WIDTH, std=0.12), net.normal(WIDTH, std=3e3)),
        lambda x: net.op("/Mul", x, net.op("/Sigmoid", "x")),
        lambda x: net.op("/Div", x, 0.7),
        lambda x: net.op("/Sub", x, net.op("/ReduceMean", x, [-1])),
        lambda x: net.op("/Concat", *net.op("/Split", x, outputs=2, num_outputs=2, axis=1)[::-1], axis=1),
        lambda x: net.op("/Max", x, -2e4),
    ]
    for index in net.rng.integers(len(steps), size=4):
        x = steps[index](x)
    ends = [
        lambda x: net.op("/Tanh", net.op("/Mul", x, 2.0**-14)),
        lambda x: net.norm("/out", x),
        lambda x: net.op("/LayerNormalization", x, np.ones(WIDTH)),
        lambda x: net.op("/Div", x, net.op("/ReduceMax", net.op("/Abs", x), [-1])),
    ]
    return ends[net.rng.integers(len(ends))](x)

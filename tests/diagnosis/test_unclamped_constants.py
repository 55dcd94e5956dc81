"""Outputs of a runtime whose conversion to fp16 makes constants infinite or zero."""

import shlex
import sys

import numpy as np
import pytest
from nets import Net

import whydiff

KEEP = np.float32([[1] * 8, [1] * 5 + [0] * 3, [0] * 8, [1] * 8])


def build_mask(net, x):
    """The third row is wholly masked, so an infinite mask makes it NaN."""
    keep = net.op("/Cast", net.input("keep", KEEP), to=9)
    output = net.op("/Softmax", net.op("/fault/Where", keep, x, -1e9))
    powers = np.exp(np.where(KEEP, net.feeds[x], -np.inf))
    return output, powers / powers.sum(-1, keepdims=True)


def build_epsilon(net, x):
    rows = net.feeds[x] * KEEP
    masked = net.op("/Mul", x, net.input("keep", KEEP))
    output = net.op("/Div", masked, net.op("/fault/Add", net.op("/ReduceL1", masked, [-1]), 1e-12))
    return output, rows / np.abs(rows).sum(-1, keepdims=True)


def diagnose_recorded(build, tmp_path, edit_outputs=lambda outputs: outputs):
    net = Net()
    with np.errstate(invalid="ignore"):
        output, recorded = build(net, net.input("x", net.normal(4, 8)))
    np.save(tmp_path / "outputs.npy", np.float32(np.float16(edit_outputs(recorded))))
    model = net.save(tmp_path / "model.onnx", output)
    return whydiff.diagnose(model, target=f"recorded:{tmp_path / 'outputs.npy'}", inputs=net.feeds, precision="fp16")


@pytest.mark.parametrize(("build", "cause"), [(build_mask, "overflow"), (build_epsilon, "underflow")])
def test_constant_that_reproduces_the_nan_values_is_named(build, cause, tmp_path):
    [finding] = diagnose_recorded(build, tmp_path).findings
    assert (finding.cause, finding.evidence, len(finding.constants)) == (cause, "observed", 1)
    assert finding.nodes[0].startswith("/fault")


@pytest.mark.parametrize("build", [build_mask, build_epsilon])
def test_nan_values_in_other_rows_are_not_attributed_to_the_constant(build, tmp_path):
    def move_nan_values(outputs):
        return np.where(np.arange(4)[:, None] == 0, np.nan, np.nan_to_num(outputs))

    assert not any(finding.constants for finding in diagnose_recorded(build, tmp_path, move_nan_values).findings)


# Converts the constants to fp16 without clamping, and multiplies the outputs by FACTOR.
RUNTIME = """
import sys
import numpy as np, onnx, onnxruntime
model = onnx.load(sys.argv[1])
for tensor in model.graph.initializer:
    if tensor.data_type == onnx.TensorProto.FLOAT:
        array = onnx.numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
session = onnxruntime.InferenceSession(model.SerializeToString())
outputs = session.run(None, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **{info.name: value * FACTOR for info, value in zip(session.get_outputs(), outputs)})
"""


@pytest.mark.parametrize("factor", ["1", "np.nan"])
def test_outputs_that_are_all_nan_need_a_build_with_the_constant_clamped(factor, tmp_path):
    net = Net()
    bias = net.op("/fault/Mul", net.input("is_padding", 1 - KEEP[1]), -1e9)
    model = net.save(
        tmp_path / "model.onnx", net.op("/Softmax", net.op("/Add", net.input("x", net.normal(4, 8)), bias))
    )
    (runtime := tmp_path / "runtime.py").write_text(RUNTIME.replace("FACTOR", factor))
    target = f"command:{shlex.join([sys.executable, str(runtime)])} {{model}} {{inputs}} {{outputs}}"
    findings = whydiff.diagnose(model, target=target, inputs=net.feeds, trtexec="--fp16").findings
    assert [(f.cause, f.evidence) for f in findings if f.constants] == [("overflow", "observed")] * (factor == "1")

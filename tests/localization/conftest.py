import shlex
import sys
import textwrap

import pytest

_RUNTIME = """
import os, sys, time
import numpy as np, onnx, onnxruntime
model = onnx.load(sys.argv[1])
feeds = dict(np.load(sys.argv[2]))
nodes, outputs = model.graph.node, [value.name for value in model.graph.output]
producers = {{name: node.op_type for node in nodes for name in node.output}}
{before}
results = onnxruntime.InferenceSession(model.SerializeToString()).run(outputs, feeds)
{after}
np.savez(sys.argv[3], **dict(zip(outputs, results)))
"""


@pytest.fixture
def command(tmp_path):
    """Creates a command target from ONNX Runtime, with some Python before and after the run."""

    def create_target(name, before="", after=""):
        script = tmp_path / f"{name}.py"
        script.write_text(_RUNTIME.format(before=textwrap.dedent(before), after=textwrap.dedent(after)))
        return f"command:{shlex.join([sys.executable, str(script)])} {{model}} {{inputs}} {{outputs}}"

    return create_target


@pytest.fixture
def buggy(command):
    """A Gemm is wrong after a Tanh, unless the tensor between them is an output."""
    fusion = """
    for node in nodes:
        if node.op_type == "Gemm" and producers.get(node.input[0]) == "Tanh" and node.input[0] not in outputs:
            node.attribute.append(onnx.helper.make_attribute("alpha", 0.5))
    """
    return command("buggy", fusion)

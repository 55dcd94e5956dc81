"""A simulated runtime with a compiler bug: runtime.py MODEL.onnx INPUTS.npz OUTPUTS.npz.

It fuses a Sqrt into the Gemm that consumes it, and the fused kernel transposes the weights. A tensor that is an output
cannot be fused away, so exposing it hides the bug.
"""

import sys

import numpy as np
import onnx
import onnxruntime

model = onnx.load(sys.argv[1])
names = [output.name for output in model.graph.output]
roots = {node.output[0] for node in model.graph.node if node.op_type == "Sqrt"} - set(names)
for node in model.graph.node:
    if node.op_type == "Gemm" and node.input[0] in roots:
        node.attribute.append(onnx.helper.make_attribute("transB", 1))
outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(names, dict(np.load(sys.argv[2])))
np.savez(sys.argv[3], **dict(zip(names, outputs, strict=True)))

"""Tells a harness from the runtime inside it, by giving it a model that computes nothing."""

import numpy as np
import onnx_ir as ir

from whydiff.diagnosis.detectors.harness.buffers import select_numeric
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.diagnosis.state import Diagnosis, run_trial
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import measure_error

ECHO_PREFIX = "whydiff_echo_"


def probe_harness(diagnosis: Diagnosis, mistake: Mistake, sample: int) -> bool | None:
    """Whether the mistake persists without the model's nodes. None where the target cannot run such a model."""
    case, expected = diagnosis.case, diagnosis.baseline.fp32_outputs[sample]
    if not case.target.runs_new_models or select_numeric(expected).keys() != expected.keys():
        return None
    inputs = {get_name(v): ir.Value(name=v.name, type=v.type, shape=v.shape) for v in case.model.graph.inputs}
    inputs = {name: value for name, value in inputs.items() if name in case.samples[sample]}
    nodes: list[ir.Node] = []
    for value in case.model.graph.outputs:
        array = expected[get_name(value)]
        tensor = ir.tensor(array.astype(value.dtype.numpy()) if value.dtype else array)
        output = ir.val(get_name(value), tensor.dtype, array.shape)
        nodes.append(ir.node("Constant", [], {"value": tensor}, outputs=[output], name=f"constant_{len(nodes)}"))
    for name in inputs if mistake.role == "input" else ():
        output = ir.Value(name=ECHO_PREFIX + name, type=inputs[name].type, shape=inputs[name].shape)
        nodes.append(ir.node("Identity", [inputs[name]], outputs=[output], name=ECHO_PREFIX + name))
    outputs = [node.outputs[0] for node in nodes]
    graph = ir.Graph(list(inputs.values()), outputs, nodes=nodes, opset_imports=case.model.opset_imports, name="probe")
    trial = run_trial(case, "Probing the harness", ir.Model(graph, ir_version=case.model.ir_version), case.target)
    if trial.failure is not None:
        return None
    if mistake.role == "input":
        prefix, correct, mistaken = ECHO_PREFIX, case.samples[sample], mistake.tensors
    else:
        prefix, correct, mistaken = "", expected, diagnosis.initial.outputs[sample]
    returned = trial.outputs[sample]
    with np.errstate(all="ignore"):
        return any(
            measure_error(returned[prefix + name], correct[name])
            > min(measure_error(mistaken[name], correct[name]), 1) / 2
            for name in mistake.tensors
        )

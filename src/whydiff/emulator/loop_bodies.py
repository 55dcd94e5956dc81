"""Looking inside a Loop or a Scan, which a plan runs as one step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper

from whydiff.emulator import kernels
from whydiff.emulator.plan import ExecutionPlan, Step


def measure_max_abs(
    plan: ExecutionPlan, step: Step, operands: Sequence[Any], names: Collection[str]
) -> dict[str, float]:
    """The largest magnitude that each of these inner tensors reaches in fp32, over all iterations."""
    description = onnx.GraphProto.FromString(step.description)
    exposed = _expose_max_abs(description.node[0], names)
    results = kernels.run_node(description.SerializeToString(), operands, step.inputs, plan.opsets, False, plan.plugins)
    return {
        name: float(max_abs.max(initial=0)) for name, max_abs in zip(exposed, results[len(step.outputs) :], strict=True)
    }


def run_with_exact(plan: ExecutionPlan, step: Step, operands: Sequence[Any], names: Collection[str]) -> list[Any]:
    """The step's outputs where every inner tensor is rounded to its type, except these."""
    description = onnx.GraphProto.FromString(step.description)
    for graph in kernels.iterate_subgraphs(description.node[0]):
        for info in (*graph.value_info, *graph.output):
            if info.name in names:
                info.type.tensor_type.elem_type = TensorProto.FLOAT
    return kernels.run_node(description.SerializeToString(), operands, step.inputs, plan.opsets, True, plan.plugins)


def _get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _expose_max_abs(node: onnx.NodeProto, names: Collection[str]) -> list[str]:
    """Gives the node one more output for each named tensor inside it, and returns those names in order."""
    graphs = _get_subgraphs(node)
    found: list[dict[str, str]] = [{} for _ in graphs]
    for graph, sources in zip(graphs, found, strict=True):
        for inner in graph.node:
            sources.update((name, name) for name in inner.output if name in names)
            deeper = _expose_max_abs(inner, names)
            sources.update(zip(deeper, inner.output[len(inner.output) - len(deeper) :], strict=True))
    exposed = [name for sources in found for name in sources]
    for index, (graph, sources) in enumerate(zip(graphs, found, strict=True)):
        for name in exposed:
            max_abs = f"{name}:max_abs:{node.name}:{index}"
            if name in sources:
                graph.node.append(helper.make_node("Abs", [sources[name]], [f"{max_abs}:abs"]))
                graph.node.append(helper.make_node("ReduceMax", [f"{max_abs}:abs"], [max_abs], keepdims=0))
            else:
                # The other branch of an If makes this one.
                zero = helper.make_tensor("", TensorProto.FLOAT, [], [0])
                graph.node.append(helper.make_node("Constant", [], [max_abs], value=zero))
            graph.output.append(helper.make_tensor_value_info(max_abs, TensorProto.FLOAT, []))
    node.output.extend(f"{name}:max_abs:{node.name}" for name in exposed)
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.extend([0] * len(exposed))
    return exposed

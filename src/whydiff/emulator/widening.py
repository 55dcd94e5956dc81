"""The emulator's rewrite of one node: fp32 in place of every 16-bit type, and rounding made explicit."""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from whydiff.graph.ops import TYPE_ATTRIBUTES

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def widen_node(node: onnx.NodeProto, rounding: bool) -> None:
    """Rewrites the node in place. With `rounding`, its subgraphs round each tensor to the type that it had."""
    for attribute in node.attribute:
        if attribute.name in (*TYPE_ATTRIBUTES, "precision", "stash_type") and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
        elif attribute.type == AttributeProto.TENSOR:
            _widen_tensor(attribute.t)
        elif attribute.type == AttributeProto.TYPE_PROTO:
            _widen_type(attribute.tp)
        elif attribute.type == AttributeProto.GRAPH:
            _widen_graph(attribute.g, rounding)


def create_rounding_nodes(source: str, result: str, dtype: int) -> list[onnx.NodeProto]:
    narrow = f"{result}:narrow"
    return [
        helper.make_node("Cast", [source], [narrow], to=dtype),
        helper.make_node("Cast", [narrow], [result], to=TensorProto.FLOAT),
    ]


def _widen_graph(graph: onnx.GraphProto, rounding: bool) -> None:
    infos = [*graph.input, *graph.value_info, *graph.output]
    narrow = {info.name: kind for info in infos if (kind := info.type.tensor_type.elem_type) in _HALVES}
    for info in infos:
        _widen_type(info.type)
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    nodes = []
    for node in graph.node:
        widen_node(node, rounding)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if rounding and name in narrow:
                node.output[index] = f"{name}:exact"
                nodes += create_rounding_nodes(node.output[index], name, narrow[name])
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _HALVES:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def _widen_type(kind: onnx.TypeProto) -> None:
    if kind.tensor_type.elem_type in _HALVES:
        kind.tensor_type.elem_type = TensorProto.FLOAT
    for container in ("sequence_type", "optional_type"):
        if kind.HasField(container):
            _widen_type(getattr(kind, container).elem_type)

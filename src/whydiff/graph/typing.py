"""Type inference through ONNX's C++ API, on a copy of the model without its weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime

from whydiff.errors import MAX_QUOTE_LENGTH, ModelError
from whydiff.graph.external import create_external_tensor, iterate_tensors
from whydiff.graph.ops import get_name, iterate_nodes, iterate_values

_PLACEHOLDER_FILE = "weights left out"
# Elements. Chosen above the size of the shapes, axes and pads that shape inference reads.
_MAX_RETAINED_SIZE = 256


def strip_weights(model: ir.Model) -> onnx.ModelProto:
    """The model with every large tensor replaced by a reference to a file that does not exist."""
    stripped = [entry for entry in iterate_tensors(model) if entry[0].size > _MAX_RETAINED_SIZE]
    try:
        for tensor, replace_tensor in stripped:
            replace_tensor(create_external_tensor(Path(_PLACEHOLDER_FILE), 0, tensor))
        return ir.to_proto(model)
    finally:
        for tensor, replace_tensor in stripped:
            replace_tensor(tensor)


def infer_types(model: ir.Model, plugins: Sequence[Path] = ()) -> None:
    """Types every value. What the file says of inner values is often stale, so it counts only as a last resort."""
    produced = [value for node in iterate_nodes(model.graph) for value in node.outputs if value.name]
    declared_types = {v: v.type for v in produced if not v.is_graph_output() and v.const_value is None}
    for value in declared_types:
        value.type = value.shape = None
    proto = strip_weights(model)
    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
        inferred = {info.name: info.type for info in _iterate_value_infos(graph)}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"The model is not valid ONNX: {str(error)[:MAX_QUOTE_LENGTH]}. Export it again.") from error
    for value in iterate_values(model.graph):
        if value.type is None and (kind := inferred.get(get_name(value))) is not None:
            value.type = _deserialize_type(kind)
    if untyped := [value for value in produced if value.type is None and value.graph is model.graph]:
        _infer_with_onnxruntime(proto, untyped, plugins)
    for value, declared_type in declared_types.items():
        value.type = value.type or declared_type


def _deserialize_type(kind: onnx.TypeProto) -> ir.TypeProtocol | None:
    undefined = kind.HasField("tensor_type") and not kind.tensor_type.elem_type
    return None if undefined or kind.HasField("map_type") else ir.serde.deserialize_type_proto_for_type(kind)


def _iterate_value_infos(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.input, *graph.value_info, *graph.output)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _iterate_value_infos(attribute.g)


def create_session_options(plugins: Sequence[Path]) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    for plugin in plugins:
        options.register_custom_ops_library(str(plugin.absolute()))
    return options


def _infer_with_onnxruntime(proto: onnx.ModelProto, untyped: list[ir.Value], plugins: Sequence[Path]) -> None:
    """ONNX knows nothing of contrib and custom operators. ONNX Runtime types their outputs when it opens a graph."""
    graph = proto.graph
    stripped = [t for t in graph.initializer if t.external_data]
    for node in [n for n in graph.node if n.op_type == "Constant" and n.attribute[0].t.external_data]:
        node.attribute[0].t.name = node.output[0]
        stripped.append(node.attribute[0].t)
        graph.node.remove(node)
    graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in stripped)
    kept = [t for t in graph.initializer if not t.external_data]
    del graph.initializer[:]
    graph.initializer.extend(kept)
    named = {info.name for info in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in untyped if value.name not in named)
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), create_session_options(plugins), providers=["CPUExecutionProvider"]
        )
    except Exception:
        # The reference run meets the same node, and reports it by name.
        return
    kinds = {output.name: output.type for output in session.get_outputs()}
    for value in untyped:
        if kinds[value.name].startswith("tensor("):
            value.dtype = ir.DataType[kinds[value.name][len("tensor(") : -1].upper()]

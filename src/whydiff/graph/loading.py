"""Opening a user's ONNX file, and bringing it into the one form that the rest of whydiff expects.

In that form there are no local functions, nodes are sorted, names are unique, weights are not inputs, every constant
has `const_value` and lives in the main graph, and values are typed.
"""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx_ir.passes.common import InlinePass

from whydiff.errors import MAX_QUOTE_LENGTH, ModelError, UsageError, WhydiffError
from whydiff.graph import constants
from whydiff.graph.editing import NameGenerator
from whydiff.graph.external import bind_external_data
from whydiff.graph.interface import mark_listed_weight
from whydiff.graph.ops import get_name, iterate_nodes, iterate_values, list_graphs
from whydiff.graph.opsets import convert_opset
from whydiff.graph.typing import infer_types
from whydiff.graph.validity import check_interface, check_nodes, check_tensors

# The documented limits: protobuf's message size in bytes, then node count and nesting levels, far above real models.
MAX_MODEL_BYTES, MAX_NODES, MAX_NESTING = 2**31, 1_000_000, 16
# ONNX Runtime has no kernels below MIN_OPSET, so such a model is converted. One with no opset gets a current one.
MIN_OPSET, _CONVERTED_OPSET, _DEFAULT_OPSET = 7, 9, 18

# onnx-ir warns of defects that ModelError reports. With no handler, Python would print its warnings too.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(source: str | os.PathLike[str] | onnx.ModelProto, plugins: Sequence[Path] = ()) -> ir.Model:
    """A model in memory finds its external weights in the working directory."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise UsageError(f"The model is a {type(source).__name__}. Give the path of an ONNX file, or a ModelProto.")
    path = Path("the model" if isinstance(source, onnx.ModelProto) else source)
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else _read_model_bytes(path)
    proto = _parse_model(data, path)
    try:
        return _normalize_model(proto, path, plugins)
    except (WhydiffError, MemoryError, OSError):
        raise
    except Exception as error:  # A damaged file makes onnx-ir raise nearly anything.
        raise ModelError(f"{path} is not a valid ONNX model: {_format_root_cause(error)}. Export it again.") from error


def _normalize_model(proto: onnx.ModelProto, path: Path, plugins: Sequence[Path]) -> ir.Model:
    _name_and_count_nodes(proto, path)
    _densify_graph(proto.graph)
    model = ir.from_proto(proto)
    if model.functions:
        InlinePass()(model)
        # Those that nothing calls remain.
        model.functions.clear()
    if not _is_sorted(model.graph):
        model.graph.sort()
    # A model with no standard operator still needs an opset for the Casts that it may get.
    opset = model.opset_imports.setdefault("", 1 if proto.ir_version < 3 else _DEFAULT_OPSET)
    model.ir_version = max(model.ir_version, 4)
    check_nodes(model)
    check_tensors(model)
    bind_external_data(model, path)
    _deduplicate_names(model.graph)
    _gather_constants(model.graph)
    if opset < MIN_OPSET:
        model = convert_opset(model, _CONVERTED_OPSET)
    infer_types(model, plugins)
    check_interface(model)
    return model


def _read_model_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a directory. Give the .onnx file in it.")
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ModelError(f"{path} is larger than the 2 GB of an ONNX file. Give the .onnx file, not its weights.")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error


def _parse_model(data: bytes, path: Path) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    advice = "Copy or export it again; for a TensorRT engine, give its ONNX model and --target engine:FILE."
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{path} is truncated or is not an ONNX model. {advice}") from error
    if not proto.graph.output or not (proto.opset_import or proto.ir_version < 3):
        raise ModelError(f"{path} is empty, truncated or not an ONNX model: it has no outputs or no opset. {advice}")
    for info in (*proto.graph.input, *proto.graph.output):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            raise ModelError(f"In {path}, {info.name} is a map, not a tensor. Export the model with zipmap=False.")
    for entry in proto.opset_import:
        if entry.domain == "ai.onnx":
            entry.domain = ""
    return proto


def _name_and_count_nodes(proto: onnx.ModelProto, path: Path) -> None:
    """Names unnamed nodes after their outputs, and counts nodes as they will be once functions are inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def count_nodes(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise ModelError(f"{path} nests subgraphs or functions more than {MAX_NESTING} deep. Flatten the model.")
        total = len(nodes)
        for node in nodes:
            if not node.name:
                node.name = next(filter(None, node.output), node.op_type)
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = count_nodes(functions[key].node, depth + 1)
                total += sizes[key]
            total += sum(count_nodes(a.g.node, depth + 1) for a in node.attribute if a.type == a.GRAPH)
        return total

    if count_nodes(proto.graph.node, 0) > MAX_NODES:
        raise ModelError(f"{path} has more than {MAX_NODES:,} nodes. Diagnose it in parts.")


def _densify_graph(graph: onnx.GraphProto) -> None:
    """onnx-ir has no sparse tensors."""
    graph.initializer.extend(map(_densify_tensor, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == onnx.AttributeProto.GRAPH:
            _densify_graph(attribute.g)
        elif attribute.name == "sparse_value":
            attribute.CopyFrom(onnx.helper.make_attribute("value", _densify_tensor(attribute.sparse_tensor)))


def _densify_tensor(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    parts = sparse.values, sparse.indices
    if math.prod(sparse.dims) * 8 >= MAX_MODEL_BYTES or any(map(onnx.external_data_helper.uses_external_data, parts)):
        raise ModelError(f"The sparse tensor {sparse.values.name} is too large or is external. Export it as dense.")
    values, indices = map(numpy_helper.to_array, parts)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _format_root_cause(error: BaseException) -> str:
    first_line = str(error).partition("\n")[0][:MAX_QUOTE_LENGTH].rstrip(".")
    return _format_root_cause(error.__cause__) if error.__cause__ else first_line


def _is_sorted(graph: ir.Graph) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in iterate_nodes(graph):
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        seen.add(node)
    return True


def _deduplicate_names(graph: ir.Graph) -> None:
    """A repeated name gets a number: Add, Add#2."""
    nodes, values = list(iterate_nodes(graph)), list(dict.fromkeys(iterate_values(graph)))
    for items in (nodes, [value for value in values if value.name]):
        names, seen = NameGenerator(item.name for item in items), set()
        for item in items:
            if item.name in seen:
                item.name = names.create_name(get_name(item))
            seen.add(item.name)


def _gather_constants(main: ir.Graph) -> None:
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)
        mark_listed_weight(value)
    for node in list(iterate_nodes(main)):
        if node.op_type == "Constant":
            value = node.outputs[0]
            tensor = ir.convenience.get_const_tensor(value)
            assert tensor is not None and node.graph is not None
            constants.assign_tensor(value, tensor)
            if node.graph is not main and not value.is_graph_output():
                node.graph.remove(node)
                main.insert_before(main[0], node)
    for graph in list_graphs(main)[1:]:
        for name, value in list(graph.initializers.items()):
            if not (value.is_graph_output() or value.is_graph_input()):
                main.initializers.add(graph.initializers.pop(name))

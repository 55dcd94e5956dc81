"""One-node graphs on ONNX Runtime. Nodes that look alike share a session, and weights arrive as inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import TensorProto, helper

from whydiff.emulator.widening import create_rounding_nodes, widen_node
from whydiff.graph.constants import read_tensor
from whydiff.graph.random_ops import freeze_random_ops, is_random
from whydiff.graph.typing import create_session_options
from whydiff.tensors.spec import Array

Kernel = Callable[[Sequence[Any]], list[Any]]
Opsets = tuple[tuple[str, int], ...]
# Below this many elements, threads cost more than they give.
MIN_PARALLEL_SIZE = 1 << 17
# Below this many elements, numpy converts faster than a session starts to.
MIN_SESSION_CAST_SIZE = 1024


@functools.cache
def _register_global_arena() -> None:
    """Otherwise each session keeps its own peak, or each large tensor is paged in afresh."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    try:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 0}))
    except Exception as error:
        if "already" not in str(error):
            raise


def _create_session(
    model: onnx.ModelProto, parallel: bool, plugins: Sequence[Path] = ()
) -> onnxruntime.InferenceSession:
    _register_global_arena()
    options = create_session_options(plugins)
    options.intra_op_num_threads = 0 if parallel else 1
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _create_graph_model(
    nodes: Sequence[onnx.NodeProto], inputs: dict[str, onnx.TypeProto], opsets: Opsets
) -> onnx.ModelProto:
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output if name]
    graph = helper.make_graph(nodes, "kernel", [helper.make_value_info(*item) for item in inputs.items()], outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in opsets], ir_version=10)


def _create_tensor_type(dtype: int) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(dtype, None)


@functools.cache
def _get_converter(source: int, through: int | None, parallel: bool) -> onnxruntime.InferenceSession:
    nodes = create_rounding_nodes("x", "y", through) if through else [helper.make_node("Cast", ["x"], ["y"], to=1)]
    return _create_session(_create_graph_model(nodes, {"x": _create_tensor_type(source)}, (("", 18),)), parallel)


def round_to_dtype(array: Array, dtype: ir.DataType) -> Array:
    """fp32 values, each moved to the nearest one that `dtype` holds."""
    if array.size < MIN_SESSION_CAST_SIZE or dtype != ir.DataType.FLOAT16:
        return array.astype(dtype.numpy()).astype(np.float32)
    return _get_converter(TensorProto.FLOAT, dtype.value, array.size > MIN_PARALLEL_SIZE).run(None, {"x": array})[0]


def upcast_to_fp32(value: Any) -> Any:
    """16-bit values as fp32; anything else as it is."""
    if isinstance(value, list):
        return [upcast_to_fp32(item) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.name not in ("float16", "bfloat16"):
        return value
    if value.size < MIN_SESSION_CAST_SIZE or value.dtype != np.float16:
        return value.astype(np.float32)
    return _get_converter(TensorProto.FLOAT16, None, value.size > MIN_PARALLEL_SIZE).run(None, {"x": value})[0]


def serialize_node(node: ir.Node, captures: Sequence[ir.Value]) -> bytes:
    """The node without its names, followed by the outer values that it reads."""
    # The name of a random operator seeds its noise.
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, name=node.name if is_random(node) else "")
    proto.input.extend("" if value is None else f"whydiff:in{index}" for index, value in enumerate(node.inputs))
    proto.output.extend(f"whydiff:out{index}" if value.name else "" for index, value in enumerate(node.outputs))
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    names = [*proto.input, *(value.name or "" for value in captures)]
    return onnx.GraphProto(node=[proto], input=[onnx.ValueInfoProto(name=name) for name in names]).SerializeToString()


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for graph in (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH):
        yield graph
        for inner in graph.node:
            yield from iterate_subgraphs(inner)


def replace_inner_constants(description: bytes, tensors: Mapping[str, ir.TensorProtocol]) -> bytes:
    """The description with `tensors` as the values of the constants of those names in its subgraphs."""
    described = onnx.GraphProto.FromString(description)
    for graph in iterate_subgraphs(described.node[0]):
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for name in stored.keys() & tensors.keys():
            stored[name].CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensors[name]).astype(np.float32), name))
    return described.SerializeToString()


def run_node(
    description: bytes,
    operands: Sequence[Any],
    declared: Sequence[ir.Value | None],
    opsets: Opsets,
    rounding: bool = False,
    plugins: tuple[Path, ...] = (),
    use_evaluator: bool = False,
    random_seed: int = 0,
) -> list[Any]:
    """Runs a described node in fp32. `use_evaluator` asks ONNX's own evaluator instead."""
    types = tuple(_get_type_key(operand, value) for operand, value in zip(operands, declared, strict=True))
    size = sum(operand.size for operand in operands if isinstance(operand, np.ndarray))
    settings = opsets, rounding, size > MIN_PARALLEL_SIZE, plugins, use_evaluator, random_seed
    try:
        return _get_kernel(description, types, *settings)(operands)
    except Exception as error:
        if "must have the shape set" not in str(error):
            raise
    # A Scan, also one inside an operator's definition, infers the shapes of its results from those of its operands
    # and from the axes that it reads.
    graph = onnx.GraphProto.FromString(description)
    for info, operand, value in zip(graph.input, operands, declared, strict=True):
        if value is not None and value.const_value is not None and value.dtype == ir.DataType.INT64:
            graph.initializer.append(onnx.numpy_helper.from_array(operand, info.name))
    shaped = tuple(
        helper.make_tensor_type_proto(ir.DataType.from_numpy(key), operand.shape).SerializeToString()
        if isinstance(key, np.dtype)
        else key
        for key, operand in zip(types, operands, strict=True)
    )
    return _get_kernel(graph.SerializeToString(), shaped, *settings)(operands)


def _get_type_key(operand: Any, value: ir.Value | None) -> Any:
    if value is None or (isinstance(operand, np.ndarray) and not isinstance(value.type, ir.OptionalType)):
        return None if value is None else operand.dtype
    if value.type is None:
        return helper.make_sequence_type_proto(
            _create_tensor_type(ir.DataType.from_numpy(operand[0].dtype))
        ).SerializeToString()
    type_carrier = helper.make_node("", [], [], type=ir.serde.serialize_value(ir.Value(name="", type=value.type)).type)
    widen_node(type_carrier, rounding=False)
    return type_carrier.attribute[0].tp.SerializeToString()


def create_model(description: bytes, types: Sequence[Any], opsets: Opsets, rounding: bool = False) -> onnx.ModelProto:
    """The described node in fp32. `types` has a numpy dtype or a serialized TypeProto for each operand."""
    graph = onnx.GraphProto.FromString(description)
    widen_node(graph.node[0], rounding)
    inputs = {
        name: onnx.TypeProto.FromString(key)
        if isinstance(key, bytes)
        else _create_tensor_type(ir.DataType.from_numpy(key))
        for name, key in zip(get_input_names(description), types, strict=True)
        if name
    }
    model = _create_graph_model(graph.node, inputs, opsets)
    model.graph.initializer.extend(graph.initializer)
    return model


def get_input_names(description: bytes) -> list[str]:
    """One name per operand. It is empty for an operand that is absent, or stored in the description."""
    graph = onnx.GraphProto.FromString(description)
    stored = {tensor.name for tensor in graph.initializer}
    return ["" if info.name in stored else info.name for info in graph.input]


@functools.lru_cache(maxsize=1024)
def _get_kernel(
    description: bytes,
    types: tuple[Any, ...],
    opsets: Opsets,
    rounding: bool,
    parallel: bool,
    plugins: tuple[Path, ...],
    use_evaluator: bool,
    random_seed: int,
) -> Kernel:
    model, names = create_model(description, types, opsets, rounding), get_input_names(description)
    node = model.graph.node[0]
    slots = [bool(name) for name in node.output]
    if node.name or any(attribute.type == onnx.AttributeProto.GRAPH for attribute in node.attribute):
        parsed = ir.from_proto(model)
        if (frozen := freeze_random_ops(parsed, random_seed)) is not parsed:
            model = ir.to_proto(frozen)
    runner = (
        None if use_evaluator or _has_unsupported_type(node, types) else _try_create_session(model, parallel, plugins)
    )
    runner = runner or _create_evaluator(model)

    def run_kernel(operands: Sequence[Any]) -> list[Any]:
        results = iter(runner.run(None, {name: a for name, a in zip(names, operands, strict=True) if name}))
        values = [next(results) if used else None for used in slots]
        return [np.asarray(a) if isinstance(a, np.generic) else a for a in values]

    return run_kernel


def _has_unsupported_type(node: onnx.NodeProto, types: tuple[Any, ...]) -> bool:
    """ONNX Runtime's Python binding cannot pass floats of 8 bits or anything narrower."""
    dtypes = [ir.DataType.from_numpy(key) for key in types if isinstance(key, np.dtype)]
    dtypes += [ir.DataType(a.i) for a in node.attribute if a.name in ("to", "output_dtype") and a.i]
    return not node.domain and any(dtype > ir.DataType.BFLOAT16 for dtype in dtypes)


def _try_create_session(model: onnx.ModelProto, parallel: bool, plugins: Sequence[Path]) -> Any:
    try:
        return _create_session(model, parallel, plugins)
    except Exception:
        if model.graph.node[0].domain or not onnx.defs.has(model.graph.node[0].op_type):
            raise
        # A standard operator for which ONNX Runtime has no kernel of this type or opset.
        return None


def _create_evaluator(model: onnx.ModelProto) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)

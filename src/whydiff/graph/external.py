"""Weights that live in files beside the model."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from whydiff.errors import MAX_QUOTE_LENGTH, ModelError
from whydiff.graph import constants
from whydiff.graph.ops import list_graphs

_FILES_KEY = "whydiff.files"
# Bytes up to which a tensor stays in the graph, where shape inference reads it. The default of onnx.save.
MAX_SMALL_TENSOR_BYTES = 1024


def iterate_tensors(model: ir.Model) -> Iterator[tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]]:
    """Every tensor in the model, with a function that replaces it."""

    def create_value_setter(value: ir.Value) -> Callable[[ir.TensorProtocol], None]:
        return lambda tensor: constants.assign_tensor(value, tensor)

    def create_attribute_setter(node: ir.Node, name: str) -> Callable[[ir.TensorProtocol], None]:
        return lambda tensor: node.attributes.add(ir.AttrTensor(name, tensor))

    for graph in list_graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value, create_value_setter(value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    is_constant = node.op_type == "Constant"
                    setter = (
                        create_value_setter(node.outputs[0]) if is_constant else create_attribute_setter(node, name)
                    )
                    yield attribute.as_tensor(), setter


def create_external_tensor(file: Path, offset: int, template: ir.TensorProtocol) -> ir.ExternalTensor:
    shape = ir.Shape(template.shape.numpy())
    return ir.ExternalTensor(
        file.name, offset, template.nbytes, template.dtype, shape=shape, name=template.name or "", base_dir=file.parent
    )


def get_weight_files(model: ir.Model) -> set[Path]:
    return {Path(tensor.path) for tensor, _ in iterate_tensors(model) if isinstance(tensor, ir.ExternalTensor)}


def get_loaded_files(model: ir.Model) -> set[Path]:
    """Every weight file that loading opened, also those whose tensors are now in memory or unused."""
    return model.graph.meta.get(_FILES_KEY, set())


def bind_external_data(model: ir.Model, path: Path) -> None:
    """Points each external tensor at its real file, which must lie in the model's directory and be long enough."""
    files: dict[str, tuple[Path, int]] = {}
    for tensor, replace_tensor in iterate_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            location = os.fspath(tensor.location)
            if location not in files:
                files[location] = _resolve_weight_file(location, path)
            (file, size), offset = files[location], tensor.offset or 0
            if offset < 0 or offset + tensor.nbytes > size:
                raise ModelError(f"The weight file {file} is truncated: it ends before {tensor.name}. Copy it again.")
            bound = create_external_tensor(file, offset, tensor)
            if tensor.nbytes > MAX_SMALL_TENSOR_BYTES:
                replace_tensor(bound)
            else:
                replace_tensor(ir.Tensor(constants.read_tensor(bound).copy(), tensor.dtype, name=tensor.name))
    model.graph.meta[_FILES_KEY] = {file for file, _ in files.values()}


def _resolve_weight_file(location: str, model: Path) -> tuple[Path, int]:
    file = Path(os.path.realpath(model.parent / location.replace("\0", "")))
    # In a Hugging Face cache the model and its weights are both links, into one other directory.
    has_same_link_directory = file.parent == model.resolve().parent and ".." not in Path(location).parts
    if Path(location).is_absolute() or not (file.is_relative_to(model.parent.resolve()) or has_same_link_directory):
        raise ModelError(f"{model} takes weights from {location}, which is outside its directory. Move them into it.")
    if not os.path.isfile(file):
        raise ModelError(
            f"{model} needs the weight file {location[:MAX_QUOTE_LENGTH]}, which is missing. Put it in {model.parent}."
        )
    return file, file.stat().st_size

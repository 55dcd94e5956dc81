"""Writing models: for a runtime to open, and for the user to keep."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx_ir as ir

from whydiff.errors import OutputError
from whydiff.files import create_hidden_name, replace_atomically
from whydiff.graph import constants
from whydiff.graph.external import MAX_SMALL_TENSOR_BYTES, create_external_tensor, get_weight_files, iterate_tensors
from whydiff.graph.interface import get_listed_weights
from whydiff.graph.typing import strip_weights

# Protocol buffers end at 2 GiB, of which 128 MiB are reserved for the nodes.
MAX_INLINE_BYTES = 2**31 - 2**27
# Weights that were external stay so past this size, since inlining takes four times their size in memory.
_MAX_REINLINED_BYTES = 1 << 27
# Past this size, a runtime gets its weights in a separate file, which is quicker to write and to open.
_MAX_STAGED_INLINE_BYTES = 1 << 25
# The alignment of external tensors that ONNX recommends for memory mapping.
_PAGE_BYTES = 4096


def get_data_path(path: Path) -> Path:
    return path.parent / f"{path.name}.data"


def save_model(model: ir.Model, path: Path, max_inline_bytes: int | None = None) -> None:
    """Writes a model that needs none of the user's files: one file, and for large weights a second one."""
    if max_inline_bytes is None:
        max_inline_bytes = min(MAX_INLINE_BYTES, _MAX_REINLINED_BYTES) if get_weight_files(model) else MAX_INLINE_BYTES
    model = model.clone()
    model.graph.inputs.extend(get_listed_weights(model))
    with ExitStack() as stack:
        temporary_path = stack.enter_context(replace_atomically(path))
        if sum(tensor.nbytes for tensor, _ in iterate_tensors(model)) > max_inline_bytes:
            data_path = get_data_path(path)
            _write_weights(model, stack.enter_context(replace_atomically(data_path)), data_path, shared=set())
        else:
            for tensor, replace_tensor in iterate_tensors(model):
                if isinstance(tensor, ir.ExternalTensor):
                    replace_tensor(constants.derive_tensor(tensor, tensor.dtype))
        temporary_path.write_bytes(ir.to_proto(model).SerializeToString())


@contextmanager
def stage_model(model: ir.Model) -> Iterator[Path]:
    """A temporary ONNX file for this model.

    Runtimes refuse weights outside a model's directory, links included. A model with external weights is staged beside
    them, under a hidden name, and they are copied only where that directory cannot be written.
    """
    files = get_weight_files(model)
    directories = {file.parent for file in files}
    with ExitStack() as stack:
        if len(directories) == 1 and os.access(min(directories), os.W_OK):
            path, shared = directories.pop() / create_hidden_name(".onnx"), files
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(get_data_path(path).unlink, missing_ok=True)
        else:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="whydiff-"))
            path, shared = Path(directory, "model.onnx"), set()
        unshared_bytes = sum(tensor.nbytes for tensor, _ in iterate_tensors(model) if not _is_stored_in(tensor, shared))
        try:
            if unshared_bytes > _MAX_STAGED_INLINE_BYTES or files != shared:
                model = model.clone()
                _write_weights(model, get_data_path(path), get_data_path(path), shared)
            path.write_bytes(ir.to_proto(model).SerializeToString())
        except OSError as error:
            raise OutputError(f"Cannot write a model in {path.parent}: {error.strerror}. Free space.") from error
        yield path


def _is_stored_in(tensor: ir.TensorProtocol, files: set[Path]) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and Path(tensor.path) in files


def _write_weights(model: ir.Model, temporary_path: Path, final_path: Path, shared: set[Path]) -> None:
    with temporary_path.open("wb") as file:
        for tensor, replace_tensor in iterate_tensors(model):
            is_large = tensor.nbytes > MAX_SMALL_TENSOR_BYTES and tensor.dtype != ir.DataType.STRING
            if is_large and not _is_stored_in(tensor, shared):
                file.write(bytes(-file.tell() % _PAGE_BYTES))
                replace_tensor(create_external_tensor(final_path, file.tell(), tensor))
                file.write(_serialize_tensor(tensor))


def _serialize_tensor(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return ir.Tensor(constants.read_tensor(tensor), tensor.dtype).tobytes()
    return constants.read_tensor(tensor).reshape(-1).view("u1").data


def digest_model(model: ir.Model) -> str:
    """A hash of everything that a runtime can see of the model."""
    total = hashlib.sha256(strip_weights(model).SerializeToString(deterministic=True))
    for tensor, _ in iterate_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            status = os.stat(tensor.path)
            digest = _digest_weight_file(tensor.path, status.st_size, status.st_ctime_ns)
            total.update(digest + b"%d" % (tensor.offset or 0))
        elif tensor.dtype == ir.DataType.STRING:
            total.update(repr(tensor.numpy().tolist()).encode())
        else:
            total.update(_serialize_tensor(tensor))
    return total.hexdigest()


@functools.lru_cache(maxsize=4096)
def _digest_weight_file(path: str, size: int, ctime_ns: int) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()

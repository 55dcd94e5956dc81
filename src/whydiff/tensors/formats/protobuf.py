"""The tensors and sequences of ONNX test-data directories."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from whydiff.errors import TensorError
from whydiff.tensors.spec import Array, TensorSpec

TEST_DATA_FILE = re.compile(r"(?P<role>input|output)_(?P<position>[0-9]+)\.pb")


def read_pb(path: Path, specs: Sequence[TensorSpec]) -> tuple[str, Array | list[Array]]:
    """The name and the value. A file does not say which message it holds, so `specs` tell whether to expect a list."""
    import onnx
    from google.protobuf.message import DecodeError

    data = path.read_bytes()
    if sequences := [spec.name for spec in specs if spec.is_sequence]:
        with suppress(DecodeError):
            sequence = onnx.SequenceProto.FromString(data)
            if sequence.tensor_values or sequence.name in sequences:
                return sequence.name, [_to_array(tensor) for tensor in sequence.tensor_values]
    tensor = onnx.TensorProto.FromString(data)
    return tensor.name, _to_array(tensor)


def _to_array(tensor: Any) -> Array:
    from onnx import numpy_helper

    if tensor.data_location == tensor.EXTERNAL:
        raise TensorError("it keeps its values in another file. Save the tensor with its data inside.")
    if not tensor.data_type or tensor.HasField("segment"):
        raise TensorError("it holds no ONNX tensor. Give a file such as test_data_set_0/input_0.pb.")
    return numpy_helper.to_array(tensor)

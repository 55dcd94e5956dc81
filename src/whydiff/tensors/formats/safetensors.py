"""safetensors files, including the types that its numpy loader lacks."""

from typing import IO

import numpy as np
import safetensors

from whydiff.errors import TensorError
from whydiff.tensors.spec import Feeds

_TYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_TYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


def read_safetensors(file: IO[bytes], size: int) -> Feeds:
    feeds = {}
    for name, tensor in safetensors.deserialize(file.read(size)):
        if tensor["dtype"] not in _TYPES:
            raise TensorError(f"{name!r} has the unsupported type {tensor['dtype']}. Save it in a wider type.")
        feeds[name] = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
    return feeds

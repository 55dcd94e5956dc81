"""PyTorch's tensors, and files of them read by its weights-only loader."""

import pickle
import sys
import warnings
import zipfile
from typing import IO, Any

import numpy as np

from whydiff.errors import TensorError
from whydiff.tensors.formats.record import check_archive, check_expansion
from whydiff.tensors.spec import Array


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(tensor: Any) -> Array:
    import torch

    check_expansion(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat16", "float8")):
        return tensor.view(torch.int16 if name == "bfloat16" else torch.uint8).numpy().view(np.dtype(name))
    return tensor.numpy()


def read_pt(file: IO[bytes], size: int) -> Any:
    try:
        import torch
    except ImportError as error:
        raise TensorError("it needs PyTorch. Run `pip install torch`, or save the tensors as .npz.") from error
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_archive(archive, size)
    file.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TensorError(
            "it is damaged, or holds pickled objects other than tensors, which could run code when loaded. "
            "Save a tensor, or a plain dict or list of tensors."
        ) from error

"""Reading, writing and generating samples."""

from whydiff.tensors.formats.npy import load_npz, save_npz
from whydiff.tensors.samples import Samples, Sources, read_inputs, read_outputs
from whydiff.tensors.shapes import parse_shapes
from whydiff.tensors.spec import Array, Feeds, Shape, TensorSpec
from whydiff.tensors.spool import Spool
from whydiff.tensors.synthetic import generate_sample

__all__ = [
    "Array",
    "Feeds",
    "Samples",
    "Shape",
    "Sources",
    "Spool",
    "TensorSpec",
    "generate_sample",
    "load_npz",
    "parse_shapes",
    "read_inputs",
    "read_outputs",
    "save_npz",
]

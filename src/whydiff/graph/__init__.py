"""Loading, typing, cutting and casting ONNX graphs."""

from whydiff.graph.interface import get_input_specs, get_output_specs
from whydiff.graph.loading import load_model
from whydiff.graph.saving import digest_model, save_model, stage_model

__all__ = ["digest_model", "get_input_specs", "get_output_specs", "load_model", "save_model", "stage_model"]

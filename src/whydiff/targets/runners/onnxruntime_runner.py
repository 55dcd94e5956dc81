#!/usr/bin/env python3
"""Runs an ONNX model on one of ONNX Runtime's providers. Needs runner_support.py beside it."""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from runner_support import UnavailableError, create_parser, get_extension_dtype, run_samples

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
# The types that numpy lacks, with their names in ml_dtypes and their numbers in ONNX.
EXTENSIONS = {
    "tensor(bfloat16)": ("bfloat16", 16),
    "tensor(float8e4m3fn)": ("float8_e4m3fn", 17),
    "tensor(float8e5m2)": ("float8_e5m2", 19),
}


def open_session(ort: Any, options: argparse.Namespace) -> Any:
    provider = options.provider
    if provider in (CUDA, TENSORRT) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    settings = ort.SessionOptions()
    if options.no_optimisers:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in options.plugin:
        settings.register_custom_ops_library(library)
    tracked = provider != CPU and hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
    if tracked:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [provider, CUDA] if provider == TENSORRT else [provider]
    session = ort.InferenceSession(
        str(options.model),
        settings,
        [(name, {"use_tf32": "0"} if name == CUDA and options.no_tf32 else {}) for name in providers],
        disabled_optimizers=options.disable,
        enable_fallback=0,
    )
    if provider not in session.get_providers():
        raise UnavailableError(f"{provider} did not load, so the CPU would run the model. Install its libraries.")
    if tracked and all(part.ep_name != provider for part in session.get_provider_graph_assignment_info()):
        raise RuntimeError(f"{provider} took none of the model's nodes, and would leave them to another provider.")
    return session


def build_model(options: argparse.Namespace) -> Callable[[dict[str, Any]], dict[str, Any]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    session = open_session(ort, options)
    inputs = {value.name: value.type for value in session.get_inputs()}
    outputs = {value.name: value.type for value in session.get_outputs()}

    def to_runtime_tensor(array: Any, kind: str) -> Any:
        if kind not in EXTENSIONS:
            return ort.OrtValue.ortvalue_from_numpy(array)
        name, number = EXTENSIONS[kind]
        narrow = array.astype(get_extension_dtype(name))
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(narrow.view(f"u{narrow.itemsize}"), number)

    def to_numpy(value: Any, kind: str) -> Any:
        if kind not in EXTENSIONS:
            return value.numpy()
        array = np.empty(value.shape(), get_extension_dtype(EXTENSIONS[kind][0]))
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        return array

    def execute(sample: dict[str, Any]) -> dict[str, Any]:
        names = list(outputs)
        if EXTENSIONS.keys().isdisjoint([*inputs.values(), *outputs.values()]):
            return dict(zip(names, session.run(names, {name: sample[name] for name in inputs if name in sample})))
        feeds = {name: to_runtime_tensor(sample[name], inputs[name]) for name in inputs}
        values = session.run_with_ort_values(names, feeds)
        return {name: to_numpy(value, outputs[name]) for name, value in zip(names, values)}

    return execute


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--provider", default=CPU)
    parser.add_argument("--no-tf32", action="store_true", help="set the CUDA provider's use_tf32 to 0")
    parser.add_argument("--no-optimisers", action="store_true")
    parser.add_argument("--disable", action="append", default=[], metavar="OPTIMISER")
    sys.exit(run_samples(parser.parse_args(), build_model))

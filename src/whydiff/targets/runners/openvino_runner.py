#!/usr/bin/env python3
"""Runs an ONNX model on OpenVINO. Needs runner_support.py beside it."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from runner_support import UNAVAILABLE_STATUS, create_parser, get_extension_dtype, run_samples

RESULT_SUFFIX = "/sink_port_0"


def import_openvino() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    # Older releases ignore that variable, but fall back to a stub where their telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def describe_device(device: str) -> int:
    core = import_openvino().Core()
    try:
        name = core.get_property(device, "FULL_DEVICE_NAME")
        precision = core.get_property(device, "INFERENCE_PRECISION_HINT").get_type_name()
    except RuntimeError:
        print(f"error: it has no device {device}. Choose one of: {', '.join(core.available_devices)}.", file=sys.stderr)
        return UNAVAILABLE_STATUS
    print(json.dumps({"device": " ".join(name.split()), "precision": precision}))
    return 0


def build_model(options: argparse.Namespace) -> Callable[[dict[str, Any]], dict[str, Any]]:
    ov = import_openvino()
    core = ov.Core()
    for library in options.plugin:
        core.add_extension(library)
    model = core.read_model(str(options.model))
    # Tensor names merge and move when nodes are dropped. Parameters and results keep the ONNX names.
    inputs = [parameter.get_friendly_name() for parameter in model.get_parameters()]
    aliases = [port.get_names() for port in model.inputs]
    outputs = [result.get_friendly_name().rsplit(RESULT_SUFFIX, 1)[0] for result in model.get_results()]
    full_precision_config = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(model, options.device, full_precision_config if options.full_precision else {})
    request = compiled.create_infer_request()

    def to_runtime_tensor(array: Any, kind: Any) -> Any:
        if kind != ov.Type.bf16:
            return ov.Tensor(array)
        tensor = ov.Tensor(kind, array.shape)
        tensor.data.view(np.uint16)[...] = array.astype(get_extension_dtype("bfloat16")).view(np.uint16)
        return tensor

    def to_numpy(tensor: Any) -> Any:
        array = np.array(tensor.data)
        return array.view(get_extension_dtype("bfloat16")) if tensor.element_type == ov.Type.bf16 else array

    def execute(sample: dict[str, Any]) -> dict[str, Any]:
        for index, port in enumerate(compiled.inputs):
            name = next((name for name in (inputs[index], *aliases[index]) if name in sample), None)
            if name is None:
                raise ValueError(f"The input {inputs[index]} is not given.")
            request.set_input_tensor(index, to_runtime_tensor(sample[name], port.get_element_type()))
        request.infer()
        return {name: to_numpy(request.get_output_tensor(index)) for index, name in enumerate(outputs)}

    return execute


if __name__ == "__main__":
    if sys.argv[1:2] == ["--describe"]:
        sys.exit(describe_device(sys.argv[2]))
    parser = create_parser(__doc__)
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--full-precision", action="store_true", help="compute in fp32")
    sys.exit(run_samples(parser.parse_args(), build_model))

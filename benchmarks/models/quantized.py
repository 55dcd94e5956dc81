"""Quantize pretrained models to int8 Q/DQ with ONNX Runtime's own tool, and inject a bad scale in a copy of each.

NAME.labels.json holds the path of the fp32 source, and the faulty nodes.
"""

import argparse
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from benchmarks.models import pretrained
from benchmarks.models.files import Feeds, parse_arguments, read_feeds, write_atomically, write_labels
from benchmarks.models.samples import generate_image

CALIBRATION_SAMPLES = 16
SCALE_DIVISOR = 8
FAULTY_SUFFIX = "-bad-scale"
SOURCES = {
    f"{source}-int8{scheme}{fault}": source
    for source in ("resnet18", "minilm")
    for scheme in ("", "-symmetric")
    for fault in ("", FAULTY_SUFFIX)
}


class Calibration(CalibrationDataReader):
    """Samples of the kind that the model is tested on, without the tested one."""

    def __init__(self, source: Path):
        if sentences := sorted(source.with_suffix(".sentences").glob("*.npz")):
            self.samples = map(read_feeds, sentences[:CALIBRATION_SAMPLES])
        else:
            self.samples = ({"pixel_values": generate_image(224, 1 + seed)} for seed in range(CALIBRATION_SAMPLES))

    def get_next(self) -> Feeds | None:
        return next(self.samples, None)


def quantize_model(source: Path, target: Path, symmetric: bool) -> None:
    """Quantize a convolutional network whole, and a transformer at the inputs of its projections."""
    graph = onnx.load(source).graph
    settings = {"extra_options": {"ActivationSymmetric": symmetric}}
    if not any(node.op_type == "Conv" for node in graph.node):
        weights = {tensor.name for tensor in graph.initializer}
        projections = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
        # The feed-forward layers see outliers that one scale for a whole tensor cannot hold.
        settings["nodes_to_quantize"] = [name for name in projections if "/attention/" in name]
        settings["op_types_to_quantize"] = ["MatMul"]
        settings["extra_options"]["OpTypesToExcludeOutputQuantization"] = ["MatMul"]
    quantize_static(source, target, Calibration(source), per_channel=True, **settings)


def inject_bad_scale(source: Path, target: Path) -> list[str]:
    """Shrink the scale of the middle activation that feeds a Conv or MatMul. Return the nodes that use that scale."""
    model = onnx.load(source)
    nodes, constants = model.graph.node, {tensor.name: tensor for tensor in model.graph.initializer}
    activations = {node.input[0] for node in nodes if node.op_type in ("Conv", "MatMul")}
    scales = [node.input[1] for node in nodes if node.op_type == "DequantizeLinear" and node.output[0] in activations]
    scale = constants[scales[len(scales) // 2]]
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / SCALE_DIVISOR, scale.name))
    onnx.save(model, target)
    return [node.name for node in nodes if scale.name in node.input]


def export_model(output_directory: Path, name: str, sources: Path) -> Path:
    model = output_directory / f"{name}.onnx"
    if not model.exists():
        source, faults = pretrained.export_model(sources, SOURCES[name]), []
        with write_atomically(model, read_feeds(source.with_suffix(".inputs.npz"))) as temporary_path:
            if name.endswith(FAULTY_SUFFIX):
                nodes = inject_bad_scale(
                    export_model(output_directory, name.removesuffix(FAULTY_SUFFIX), sources), temporary_path
                )
                faults.append({"nodes": nodes, "causes": ["quantization"]})
            else:
                quantize_model(source, temporary_path, symmetric="-symmetric" in name)
            write_labels(model, source=str(source.resolve()), faults=faults)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sources", type=Path, help="where the fp32 models are, or will be put (default: OUTPUT_DIRECTORY)"
    )
    args = parse_arguments(parser, SOURCES)
    for name in args.names:
        print(export_model(args.output_directory, name, args.sources or args.output_directory), flush=True)

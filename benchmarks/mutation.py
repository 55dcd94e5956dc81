"""How many planted faults get a failing verdict, and whether the same outputs pass without them."""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import whydiff
from benchmarks.bench import BenchmarkContext, format_table, get_inputs_path
from benchmarks.mutants import compute_rms, generate_faults, skip_harness_search
from whydiff.emulator.widening import create_rounding_nodes
from whydiff.metrics.limits import MAX_USABLE_ERROR
from whydiff.request import Request, open_cases

MODELS = ("resnet", "vit", "detector", "bert", "gpt2", "whisper", "wav2vec2")
SEEDS = range(1)
# Relative error. Rows of healthy fp32 models differ by this much between runtimes, so it counts as their noise.
MIN_FP32_NOISE = 1e-4


def run_onnxruntime(model: onnx.ModelProto, feeds: dict, optimize: bool = False) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def quantize_model(source: Path, destination: Path, feeds: dict) -> None:
    """7-bit weights, whose products do not saturate on any CPU."""
    samples = iter([feeds])
    quantization.quantize_static(
        source,
        destination,
        SimpleNamespace(get_next=lambda: next(samples, None)),
        op_types_to_quantize=["Conv", "MatMul", "Gemm"],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def simulate_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rounds every float tensor to fp16. Sums stay in fp32, so this is more precise than an engine."""
    simulated = onnx.shape_inference.infer_shapes(model)
    graph, nodes = simulated.graph, []
    floats = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = onnx.numpy_helper.to_array(tensor).clip(-6e4, 6e4).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in floats and node.op_type not in ("Constant", "Where"):
            node.output[0] = f"{name}:fp32"
            nodes += create_rounding_nodes(node.output[0], name, onnx.TensorProto.FLOAT16)
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
    return simulated


def count_detections(path: Path, precision: str, seed: int) -> Counter:
    """Faults are added to the output of a real runtime: TensorRT for TF32 and fp16, and otherwise ONNX Runtime."""
    source, feeds = onnx.load(path), dict(np.load(get_inputs_path(path)))
    expected, options = run_onnxruntime(source, feeds), {"inputs": feeds}
    with tempfile.TemporaryDirectory() as directory:
        if precision == "int8":
            options["reference"], path = path, Path(directory, "int8.onnx")
            quantize_model(options["reference"], path, feeds)
        if precision in ("fp32", "int8"):
            options["trtexec"] = "--noTF32"
            healthy = run_onnxruntime(onnx.load(path), feeds, optimize=True)
        elif precision == "simulated fp16":
            options["precision"], healthy = "fp16", run_onnxruntime(simulate_fp16(source), feeds)
        else:
            options["precision"] = "fp16" if precision == "fp16" else None
            [case] = open_cases(path, ["tensorrt"], Request(**options))
            [healthy] = case.target.run(case.model, case.samples).outputs[0].values()

        def is_reported(output: np.ndarray) -> bool:
            with skip_harness_search():
                return not whydiff.diagnose(path, target=lambda _: output.astype(np.float32), **options).ok

        rng, noise = (
            np.random.default_rng([seed, MODELS.index(Path(options.get("reference", path)).stem)]),
            healthy - expected,
        )
        if compute_rms(noise) > MAX_USABLE_ERROR * compute_rms(expected):
            print("Skipped, since it is unusable without a fault:", path.stem, precision, file=sys.stderr)
            return Counter()
        if precision == "fp32":
            scale = np.maximum(np.abs(expected), compute_rms(expected))
            noise = noise + MIN_FP32_NOISE * scale * rng.normal(size=noise.shape)
        counts = Counter({("healthy", "planted"): 1, ("healthy", "reported"): is_reported(healthy)})
        for kind, fault in generate_faults(source, lambda model: run_onnxruntime(model, feeds), expected, noise, rng):
            counts[kind, "planted"] += 1
            counts[kind, "reported"] += (is_detected := is_reported(healthy + fault))
            if not is_detected:
                print("Missed:", options.get("reference", path).stem, precision, seed, kind, file=sys.stderr)
    return counts


def measure_mutations(context: BenchmarkContext) -> str:
    precisions = ("fp32", "int8", *(("TF32", "fp16") if whydiff.survey()[0].available else ("simulated fp16",)))
    with ProcessPoolExecutor(context.jobs) as pool:
        models = context.export_models("healthy", *MODELS)
        jobs = {p: [pool.submit(count_detections, m, p, seed) for m in models for seed in SEEDS] for p in precisions}
        counts = [sum((job.result() for job in group), Counter()) for group in jobs.values()]

    def create_row(label: str, kinds: list[str]) -> list[str]:
        totals = ([sum(count[kind, key] for kind in kinds) for key in ("reported", "planted")] for count in counts)
        return [label, *(f"{reported} of {planted}" for reported, planted in totals)]

    kinds = list(dict.fromkeys(kind for count in counts for kind, _ in count if kind != "healthy"))
    summary = [create_row("**All faults**", kinds), create_row("**No fault**", ["healthy"])]
    return format_table(["Reported", *precisions], [*(create_row(kind, [kind]) for kind in kinds), *summary])

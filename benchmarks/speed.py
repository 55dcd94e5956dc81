"""Time and memory on the CPU: against Polygraphy, against plain runs, and as the job grows."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.bench import (
    TRANSFORMER_MODELS,
    BenchmarkContext,
    format_table,
    format_usage,
    get_inputs_path,
    run_whydiff,
)
from benchmarks.models import synthetic
from benchmarks.peers import Usage, measure_command, run_polygraphy_layerwise

EMULATE = ("--target", "emulate")
ONNXRUNTIME_SCRIPT = (
    "import sys, numpy, onnxruntime as o; s = o.SessionOptions(); s.graph_optimization_level = "
    "getattr(o.GraphOptimizationLevel, sys.argv[3]); "
    "o.InferenceSession(sys.argv[1], s).run(None, dict(numpy.load(sys.argv[2])))"
)
API_SCRIPT = (
    "import sys, time; from whydiff import diagnose; start = time.perf_counter(); "
    "diagnose(sys.argv[1], inputs=sys.argv[2], precision='fp16', target='emulate'); print(time.perf_counter() - start)"
)


def measure_median(action: Callable[[], Usage], rounds: int = 3) -> Usage:
    return sorted((action() for _ in range(rounds)), key=lambda usage: usage.seconds)[rounds // 2]


def measure_startup(context: BenchmarkContext) -> str:
    seconds = statistics.median(measure_command([sys.executable, "-m", "whydiff", "--help"]).seconds for _ in range(9))
    return f"`whydiff --help`: {seconds:.2f} s"


def measure_layerwise(context: BenchmarkContext) -> str:
    [model] = context.export_models("pretrained", "whisper-tiny-encoder")
    whydiff_usage = measure_median(lambda: run_whydiff("diagnose", model, "--precision", "fp16", *EMULATE)[0])
    api = float(subprocess.check_output([sys.executable, "-c", API_SCRIPT, model, get_inputs_path(model)]))
    peer_usage = run_polygraphy_layerwise(model, get_inputs_path(model), context.peers)
    ratios = (
        f"{peer_usage.seconds / whydiff_usage.seconds:.1f}x, {peer_usage.max_rss_mb / whydiff_usage.max_rss_mb:.1f}x"
    )
    header = ["Model", "Command line", "API, once imported", "Polygraphy", "Faster, leaner"]
    return format_table(
        header, [[model.stem, format_usage(whydiff_usage), f"{api:.1f} s", format_usage(peer_usage), ratios]]
    )


def measure_healthy(context: BenchmarkContext) -> str:
    def create_row(model: Path) -> list[str]:
        def run_onnxruntime(level: str) -> Usage:
            return measure_command([sys.executable, "-c", ONNXRUNTIME_SCRIPT, model, get_inputs_path(model), level])

        def measure_pair() -> tuple[float, float]:
            whydiff_usage = run_whydiff("diagnose", model, "--target", "onnxruntime")[0]
            return whydiff_usage.seconds, run_onnxruntime("ORT_DISABLE_ALL").add_usage(
                run_onnxruntime("ORT_ENABLE_ALL")
            ).seconds

        whydiff_seconds, peer_seconds = map(statistics.median, zip(*(measure_pair() for _ in range(7)), strict=True))
        return [
            model.stem,
            f"{whydiff_seconds:.2f} s",
            f"{peer_seconds:.2f} s",
            f"{whydiff_seconds / peer_seconds:.1f}x",
        ]

    models = context.export_models("pretrained", *TRANSFORMER_MODELS, "resnet50", "wav2vec2-base")
    return format_table(["Model", "Verdict", "Two plain runs", "Ratio"], map(create_row, models))


def measure_growth(context: BenchmarkContext) -> str:
    def create_row(label: str, blocks: int, tokens: int = 32, width: int = 64, samples: int = 1) -> list[str]:
        model = synthetic.build_chain(context.directory / "synthetic", blocks, tokens, width)
        with tempfile.TemporaryDirectory() as directory:
            rng, [(name, template)] = np.random.default_rng(0), np.load(get_inputs_path(model)).items()
            for index in range(samples):
                np.savez(
                    Path(directory, f"{index}.npz"), **{name: rng.normal(size=template.shape).astype(template.dtype)}
                )
            diagnosis = run_whydiff("diagnose", model, *EMULATE, inputs=Path(directory))[0]
            fix = run_whydiff(
                "fix", model, *EMULATE, "--output", context.directory / "fixed.onnx", inputs=Path(directory)
            )[0]
        return [label, format_usage(diagnosis), format_usage(fix)]

    rows = [create_row(f"{blocks * 57:,} nodes", blocks) for blocks in (9, 90, 900)]
    rows += [create_row(f"513 nodes, {samples} samples", 9, samples=samples) for samples in (10, 100)]
    rows += [
        create_row(f"513 nodes, {size} values in a score matrix", 9, t)
        for t, size in ((320, "410,000"), (1012, "4.1 million"))
    ]
    return format_table(["Job", "`diagnose`", "`fix`"], rows)


def measure_large(context: BenchmarkContext) -> str:
    model = synthetic.build_internvit(context.directory / "synthetic")
    with tempfile.TemporaryDirectory(dir=context.directory) as directory:
        diagnosis, report = run_whydiff("diagnose", model, *EMULATE)
        fix, fixed = run_whydiff("fix", model, *EMULATE, "--output", Path(directory, "fixed.onnx"))
    headlines = "; ".join(finding["headline"] for finding in report["findings"])
    result = f"error {fixed['fix']['error_before']:.2g} to {fixed['fix']['error_after']:.2g}"
    return format_table(
        ["Command", "Cost", "Result"],
        [["`diagnose`", format_usage(diagnosis), headlines], ["`fix`", format_usage(fix), result]],
    )

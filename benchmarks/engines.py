"""What needs a real TensorRT engine: the emulator's accuracy, the latency of fixes, and the cost of a diagnosis."""

import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import whydiff
from benchmarks.bench import BenchmarkContext, format_table, get_inputs_path, run_whydiff
from benchmarks.peers import run_polygraphy_reduce
from whydiff.analysis.prediction import predict
from whydiff.request import Request, open_cases
from whydiff.targets.tensorrt import RUNNER
from whydiff.targets.worker import RUNNERS

PRECISIONS = {"fp16": "fp16", "bf16": "bf16", "TF32": None}


def measure_errors(model: Path, precision: str | None) -> tuple[float, float] | None:
    """None where TensorRT refuses the model."""
    [case] = open_cases(model, ["tensorrt"], Request(inputs=get_inputs_path(model), precision=precision))
    prediction, baseline = predict(case)
    try:
        outputs = case.target.run(case.model, case.samples).outputs
    except whydiff.TargetFailedError as error:
        print(model.stem, precision, error, file=sys.stderr)
        return None
    return prediction.error, baseline.score(outputs).error


def measure_accuracy(context: BenchmarkContext) -> str:
    with ProcessPoolExecutor(context.jobs) as pool:
        models = context.export_models("healthy")
        pending = {m.stem: [pool.submit(measure_errors, m, p) for p in PRECISIONS.values()] for m in models}
        results = {name: [job.result() for job in jobs] for name, jobs in pending.items()}
    rows = [
        [name, *(f"{1e3 * r[0]:.3g} / {1e3 * r[1]:.3g}" if r else "not built" for r in row)]
        for name, row in results.items()
    ]
    columns = [list(filter(None, column)) for column in zip(*results.values(), strict=True)]
    within_2x = (f"{sum(p / 2 <= o <= 2 * p for p, o in column)} of {len(column)}" for column in columns)
    return format_table(["Model", *PRECISIONS], [*rows, ["**Within 2x**", *within_2x]])


def measure_latency(context: BenchmarkContext) -> str:
    """Of the files that the lowering benchmark wrote. All engines are built first, and then timed one at a time."""
    names = [path.name for path in sorted(context.directory.glob("autocast/*.onnx"))]
    files = [context.directory / tool / name for name in names for tool in ("whydiff", "autocast")]

    def run_engine(file: Path, *options: str | Path) -> None:
        inputs = get_inputs_path(context.directory / "pretrained" / file.name)
        subprocess.run([sys.executable, RUNNERS / RUNNER, file, inputs, file.with_suffix(".npz"), *options], check=True)

    def time_engine(file: Path) -> float:
        run_engine(file.with_suffix(".plan"), "--engine", "--latency", file.with_suffix(".ms"))
        return float(file.with_suffix(".ms").read_text())

    with ThreadPoolExecutor(context.jobs) as pool:
        list(pool.map(lambda file: run_engine(file, "--saveEngine", file.with_suffix(".plan")), files))
    times = list(map(time_engine, files))
    rows = zip(names, times[::2], times[1::2], strict=True)
    return format_table(
        ["Model", "ms", "AutoCast's", "Ratio"],
        ([Path(n).stem, f"{a:.3f}", f"{b:.3f}", f"{a / b:.2f}"] for n, a, b in rows),
    )


def measure_localising(context: BenchmarkContext) -> str:
    """Each directory in --cases has a model.onnx that fails, its inputs.npz, and perhaps a source.onnx."""

    def run_diagnosis(case: Path) -> tuple[float, int]:
        source = ("--reference", case / "source.onnx") * (case / "source.onnx").exists()
        usage, report = run_whydiff(
            "diagnose", case / "model.onnx", "--target", "tensorrt", *source, inputs=case / "inputs.npz"
        )
        return usage.seconds, report["cost"]["target_builds"]

    def run_peer(case: Path) -> tuple[float, int]:
        reduction = run_polygraphy_reduce(case / "model.onnx", case / "inputs.npz", context.peers)
        return reduction.usage.seconds, reduction.builds

    cases = sorted(path.parent for path in context.cases.glob("*/model.onnx"))
    with ThreadPoolExecutor(context.jobs) as pool:
        whydiff_results, peer_results = list(pool.map(run_diagnosis, cases)), list(pool.map(run_peer, cases))
    measurements = [(*a, *b, a[0] / b[0]) for a, b in zip(whydiff_results, peer_results, strict=True)]
    measurements.append(tuple(map(statistics.median, zip(*measurements, strict=True))))
    names = [*(case.name for case in cases), "**Median**"]
    rows = [
        [n, f"{f[1]:g}", f"{f[0]:.0f} s", f"{f[3]:g}", f"{f[2]:.0f} s", f"{f[4]:.2f}"]
        for n, f in zip(names, measurements, strict=True)
    ]
    return format_table(["Case", "Builds", "Time", "Polygraphy's builds", "Its time", "Ratio"], rows)

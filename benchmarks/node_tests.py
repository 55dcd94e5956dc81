"""Verdicts on ONNX's node tests: a runtime's incorrect results must be reported, and its correct ones must not."""

import multiprocessing
import sys
import tempfile
import warnings
from argparse import Namespace
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import whydiff
from benchmarks.bench import BenchmarkContext, format_table
from whydiff.targets.worker import RUNNERS

RUNNER_OPTIONS = {
    "onnxruntime": {"provider": "CPUExecutionProvider", "no_optimisers": False, "no_tf32": False, "disable": []},
    "openvino": {"device": "CPU", "full_precision": True},
}
OUTCOMES = ("right, passed", "right, reported", "wrong, reported", "wrong, named in a note", "wrong, passed", "not run")


def run_runtime(runtime: str, model: bytes, feeds: dict) -> dict | None:
    """Runs whydiff's own runner in a warm process. None where the runtime refuses the model."""
    sys.path.append(str(RUNNERS))
    build_model = import_module(f"{runtime}_runner").build_model
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "model.onnx")).write_bytes(model)
        options = Namespace(model=path, plugin=[], **RUNNER_OPTIONS[runtime])
        try:
            return build_model(options)(feeds)
        except Exception:
            return None


def to_numpy(value):
    if isinstance(value, list):
        return list(map(to_numpy, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_close(actual, expected, case) -> bool:
    """ONNX's own criterion, widened to two units in the last place for 16-bit outputs."""
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(is_close(a, e, case) for a, e in zip(actual, expected, strict=True))
    if np.shape(actual) != expected.shape or "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    epsilon = {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0)
    actual, expected = actual.astype(float), expected.astype(float)
    atol = max(case.atol, epsilon, 1e-6) * max(np.abs(expected[np.isfinite(expected)]).max(initial=0), case.atol)
    return np.allclose(actual, expected, max(case.rtol, epsilon), max(atol, case.atol), equal_nan=True)


def classify_outcome(case, feeds: dict, outputs: dict | None) -> str:
    if outputs is None or any(value is None for value in outputs.values()):
        return "not run"
    expected = zip(case.model.graph.output, map(to_numpy, case.data_sets[0][1]), strict=True)
    is_correct = all(is_close(outputs[info.name], value, case) for info, value in expected)
    try:
        report = whydiff.diagnose(case.model, inputs=feeds or None, target=lambda _: outputs, trtexec="--noTF32")
    except whydiff.WhydiffError as error:
        print(case.name, error, file=sys.stderr)
        return "not run"
    is_named = any(" differ by " in note for note in report.notes)
    result = "reported" if not report.ok else "named in a note" if is_named and not is_correct else "passed"
    outcome = f"{'right' if is_correct else 'wrong'}, {result}"
    if outcome not in ("right, passed", "wrong, reported"):
        print(case.name, outcome, report.error, [f.headline for f in report.findings], report.notes, file=sys.stderr)
    return outcome


def count_outcomes(runtime: str, cases: list) -> Counter:
    counts, pool = Counter(), None
    for case in cases:
        feeds = {i.name: to_numpy(v) for i, v in zip(case.model.graph.input, case.data_sets[0][0], strict=False)}
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            outputs = pool.submit(run_runtime, runtime, case.model.SerializeToString(), feeds).result()
        except BrokenExecutor:
            outputs = pool = None
        counts[classify_outcome(case, feeds, outputs)] += 1
    return counts


def measure_node_tests(context: BenchmarkContext) -> str:
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    # A test of a random operator expects the numbers of one particular generator.
    cases = [case for case in cases if not any(map(case.name.__contains__, ("bernoulli", "training_dropout")))]
    counts = {runtime: count_outcomes(runtime, cases) for runtime in RUNNER_OPTIONS}
    return format_table(
        ["Runtime", *OUTCOMES], [[name, *(count[key] for key in OUTCOMES)] for name, count in counts.items()]
    )

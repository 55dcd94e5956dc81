"""Run the tools that whydiff is compared with, and measure any command in the same way. Needs Linux's /proc."""

import mmap
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx

SAMPLING_SECONDS = 0.05

# A child's ru_maxrss starts at its parent's, so commands are started from this small process and not from ours.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ,
                                            file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)]), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024, os.waitstatus_to_exitcode(status))
"""
POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"
NPZ_LOADER = "import numpy\ndef load_data():\n    yield dict(numpy.load({!r}))\n"

DATA_MOVEMENT_OPS = {
    *("Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "Dropout", "Shape", "Size"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
    *("Concat", "Split", "Slice", "Pad", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    *("If", "Loop", "Scan"),
}


@dataclass(frozen=True)
class Usage:
    """What a command cost. A megabyte is 10^6 bytes; `output` is stdout and stderr together."""

    seconds: float
    max_rss_mb: float
    returncode: int
    output: str

    def add_usage(self, later: "Usage") -> "Usage":
        """The cost of this command followed by another. The first failure's status is kept."""
        max_tree_rss, status = max(self.max_rss_mb, later.max_rss_mb), self.returncode or later.returncode
        return Usage(self.seconds + later.seconds, max_tree_rss, status, self.output + later.output)


@dataclass(frozen=True)
class Reduction:
    usage: Usage
    builds: int
    nodes: list[str]


def measure_descendants_rss(root: int) -> int:
    """The resident bytes of every process below `root`."""
    children: dict[int, list[tuple[int, int]]] = {}
    for stat in Path("/proc").iterdir():
        if stat.name.isdigit():
            with suppress(OSError, IndexError):
                fields = (stat / "stat").read_bytes().rpartition(b")")[2].split()
                children.setdefault(int(fields[1]), []).append((int(stat.name), int(fields[21])))

    def count_descendant_pages(parent: int) -> int:
        return sum(pages + count_descendant_pages(child) for child, pages in children.get(parent, []))

    return count_descendant_pages(root) * mmap.PAGESIZE


def measure_command(argv: Sequence[str | Path], cwd: str | Path | None = None) -> Usage:
    """Run a command. Its memory is the sampled maximum of its whole process tree, and at least its ru_maxrss."""
    command = [sys.executable, "-I", "-S", "-c", LAUNCHER, *argv]
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            command, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as launcher:
            max_tree_rss = 0
            while launcher.returncode is None:
                max_tree_rss = max(max_tree_rss, measure_descendants_rss(launcher.pid))
                with suppress(subprocess.TimeoutExpired):
                    launcher.wait(SAMPLING_SECONDS)
            fields = launcher.stdout.read().split()
        log.seek(0)
        output = log.read().decode(errors="replace")
    if not fields:
        raise OSError(f"could not run {argv[0]}:\n{output}")
    seconds, max_rss, returncode = fields
    return Usage(float(seconds), max(max_tree_rss, int(max_rss)) / 1e6, int(returncode), output)


def run_autocast(python: str | Path, model: Path, inputs: Path, output: Path) -> Usage:
    """Lower a model to fp16 with ModelOpt AutoCast's defaults. `python` is an interpreter that has ModelOpt."""
    paths = ["--onnx_path", model, "--calibration_data", inputs, "--output_path", output]
    return measure_command([python, "-m", "modelopt.onnx.autocast", *paths])


def get_polygraphy_command(python: str | Path) -> list[str | Path]:
    return [python, "-c", POLYGRAPHY]


def save_all_tensors(python: str | Path, model: Path, inputs: Path, directory: str, *flags: str) -> Usage:
    """Write the value of every tensor on ONNX Runtime to `directory`/tensors.json, and a loader of the inputs."""
    Path(directory, "loader.py").write_text(NPZ_LOADER.format(str(Path(inputs).resolve())))
    return run_all_tensors(python, model, directory, "--save-outputs", "tensors.json", *flags)


def run_all_tensors(python: str | Path, model: Path, directory: str, *flags: str) -> Usage:
    run = ["run", Path(model).resolve(), "--onnxrt", "--onnx-outputs", "mark", "all"]
    return measure_command(
        [*get_polygraphy_command(python), *run, "--data-loader-script", "loader.py", *flags], directory
    )


def run_polygraphy_layerwise(model: Path, inputs: Path, python: str | Path = sys.executable) -> Usage:
    """Save every tensor on ONNX Runtime, then run again and compare with what was saved."""
    with tempfile.TemporaryDirectory() as directory:
        saving = save_all_tensors(python, model, inputs, directory)
        return saving.add_usage(run_all_tensors(python, model, directory, "--load-outputs", "tensors.json"))


def run_polygraphy_reduce(
    model: Path,
    inputs: Path,
    python: str | Path = sys.executable,
    tolerance: float = 2e-2,
    runner: Sequence[str] = ("--trt",),
) -> Reduction:
    """Bisect a model on TensorRT-RTX against ONNX Runtime's tensors, which also feed the pieces that are cut out.

    The cost includes saving those tensors. `python` needs polygraphy, onnx-graphsurgeon and tensorrt_rtx.
    """
    polygraphy = ["env", "POLYGRAPHY_USE_TENSORRT_RTX=1", *get_polygraphy_command(python)]
    feed = ["--load-inputs", "feeds.json"]
    check = [*polygraphy, "run", "polygraphy_debug.onnx", *runner, *feed, "--load-outputs", "tensors.json"]
    check += ["--atol", str(tolerance), "--rtol", str(tolerance)]
    steps = [
        ["data", "merge", "inputs.json", "tensors.json", "-o", "feeds.json"],
        ["debug", "reduce", Path(model).resolve(), "--mode=bisect", "-o", "reduced.onnx", *feed, "--check", *check],
    ]
    with tempfile.TemporaryDirectory() as directory:
        usage = save_all_tensors(python, model, inputs, directory, "--save-inputs", "inputs.json")
        for step in steps:
            if usage.returncode == 0:
                usage = usage.add_usage(measure_command([*polygraphy, *step], directory))
        reduced = Path(directory, "reduced.onnx")
        nodes = [node.name for node in onnx.load(reduced).graph.node] if reduced.exists() else []
    return Reduction(usage, len(re.findall(r"RUNNING \| Iteration", usage.output)), nodes)


def count_fp32_nodes(path: Path) -> int:
    """Count the nodes, subgraphs included, that compute an fp32 output rather than cast, hold or move one."""
    model = onnx.load(path, load_external_data=False)
    graphs, count = [onnx.shape_inference.infer_shapes(model).graph], 0
    while graphs:
        graph = graphs.pop()
        values = (*graph.value_info, *graph.output)
        fp32_tensors = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
        count += sum(
            node.op_type not in DATA_MOVEMENT_OPS and not fp32_tensors.isdisjoint(node.output) for node in graph.node
        )
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return count

"""What the benchmarks share: their models, running whydiff with a cold cache, and tables."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import Usage, measure_command

TRANSFORMER_MODELS = ("t5-small-encoder", "distilgpt2-trunk", "whisper-tiny-encoder", "minilm")


@dataclass(frozen=True)
class BenchmarkContext:
    directory: Path
    # An interpreter that has torch, transformers, timm, Polygraphy and ModelOpt.
    peers: str
    cases: Path | None
    jobs: int

    def export_models(self, generator: str, *names: str) -> list[Path]:
        """Exports what is not there yet."""
        directory = self.directory / generator
        if not (names and all((directory / f"{name}.onnx").exists() for name in names)):
            command = [self.peers, "-m", f"benchmarks.models.{generator}", directory, *names]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return [directory / f"{name}.onnx" for name in names] or sorted(directory.glob("*.onnx"))


def get_inputs_path(model: Path) -> Path:
    return model.with_suffix(".inputs.npz")


def run_whydiff(command: str, model: Path, *options: str | Path, inputs: Path | None = None) -> tuple[Usage, dict]:
    """The cost of a whole whydiff process, and its JSON report."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        start = ["env", f"WHYDIFF_CACHE_DIR={directory}/cache", sys.executable, "-m", "whydiff"]
        usage = measure_command(
            [*start, command, model, "--inputs", inputs or get_inputs_path(model), "--json", report, *options]
        )
        if not report.exists():
            raise RuntimeError(usage.output)
        return usage, json.loads(report.read_text())


def format_usage(usage: Usage) -> str:
    return f"{usage.seconds:.1f} s, {usage.max_rss_mb:.0f} MB"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *rows))

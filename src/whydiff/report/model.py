"""The one report value that every command returns."""

from dataclasses import dataclass, field
from typing import Literal

from whydiff.metrics.summaries import ProfilePoint
from whydiff.records import Evidence, Verdict
from whydiff.report.results import Comparison, Finding, Fix, OutputResult, Reproducer
from whydiff.version import __version__

FORMAT_VERSION = 2


@dataclass(frozen=True)
class BuildCost:
    target_builds: int
    cached_builds: int
    seconds: float


@dataclass(frozen=True)
class Report:
    command: Literal["diagnose", "fix", "reduce", "compare"]
    # Of the model as it was given. In a comparison, of the pair with the largest error.
    verdict: Verdict
    # Whether `error` was observed on a runtime or predicted by the emulator. The floor is always predicted.
    evidence: Evidence
    model: str
    target: str
    reference: str
    inputs: str
    error: float
    # The expected rounding error, and the formats that do that rounding: "fp16", "TF32", "int8 and fp16".
    floor: float
    formats: str
    cost: BuildCost
    findings: tuple[Finding, ...] = ()
    # Harmless oddities and limits of this run, the most important first.
    notes: tuple[str, ...] = ()
    outputs: tuple[OutputResult, ...] = ()
    # The emulator's error for the model as it was given.
    predicted_error: float | None = None
    # The user's tolerance, as text: "atol 1e-05, rtol 0".
    pass_mark: str | None = None
    # At most a thousand points; each is the node with the largest error in its interval.
    profile: tuple[ProfilePoint, ...] = ()
    fix: Fix | None = None
    comparison: Comparison | None = None
    reproducer: Reproducer | None = None
    # A command to run next, quoted for a shell.
    next_step: str | None = None
    # The model's outputs that were not compared on every sample.
    unchecked_outputs: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=lambda: {"whydiff": __version__})
    format_version: int = FORMAT_VERSION

    @property
    def ok(self) -> bool:
        """Whether the command line exits with status 0."""
        if self.command == "fix":
            return self.fix is not None and self.fix.passed
        if self.command == "reduce":
            return self.reproducer is not None
        return self.verdict != "diverges"

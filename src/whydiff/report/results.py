"""The parts of a report, as released. Their field names are those of the JSON format."""

from dataclasses import dataclass

from whydiff.metrics.summaries import ValueRange
from whydiff.records import Cause, Evidence, MistakeKind, RepairKind, Verdict


@dataclass(frozen=True)
class Neighbour:
    """A node near a finding's first culprit. A neighbourhood lists them in execution order."""

    name: str
    op: str
    # The nodes of the same neighbourhood that feed this one.
    inputs: tuple[str, ...]
    culprit: bool


@dataclass(frozen=True)
class Finding:
    cause: Cause
    # Where the error originates, in execution order, under the user's own names.
    nodes: tuple[str, ...]
    # One line: "overflow in 4 norms, first at /blocks.4/norm1/Pow".
    headline: str
    # The values that explain the fault.
    detail: str
    evidence: Evidence = "predicted"
    # The experiment behind `evidence`: "with these 8 nodes in fp32, the error is 0.004".
    proof: str = ""
    # How many times the pattern occurs.
    repeats: int = 1
    # Constants that the file has lost.
    constants: tuple[str, ...] = ()
    # Only for the cause "harness".
    mistake: MistakeKind | None = None
    values: ValueRange | None = None
    neighbourhood: tuple[Neighbour, ...] = ()


@dataclass(frozen=True)
class OutputResult:
    """One output, on the sample where it is furthest off."""

    name: str
    verdict: Verdict
    sample: int
    # Relative L2 error, or the share of differing elements for integers. Infinite where the output is not finite.
    error: float
    floor: float
    worst_row_error: float
    max_abs_error: float
    cosine: float
    # What `error` does not express: both shapes, a count of NaN values, or the local limit that was exceeded.
    mismatch: str | None = None


@dataclass(frozen=True)
class Pair:
    """Two targets of a comparison, on the sample where they differ most."""

    first: str
    second: str
    verdict: Verdict
    evidence: Evidence
    error: float
    floor: float
    max_abs_error: float
    # The input shapes of that sample.
    shapes: str


@dataclass(frozen=True)
class Comparison:
    targets: tuple[str, ...]
    pairs: tuple[Pair, ...]
    # The settings in which the targets differ: for each, one value per target.
    settings: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Reproducer:
    path: str
    nodes_before: int
    nodes_after: int
    error: float
    anonymised: bool
    files: tuple[str, ...]


@dataclass(frozen=True)
class Change:
    kind: RepairKind
    nodes: tuple[str, ...]
    # What changed and why, in one sentence.
    summary: str


@dataclass(frozen=True)
class ConstantChange:
    """For a tensor, the values are those of the element that changed most."""

    name: str
    before: float
    after: float


@dataclass(frozen=True)
class LengthRange:
    # The name of a dynamic axis, or "input[1]" where it has none.
    axis: str
    min: int
    max: int


@dataclass(frozen=True)
class DerivedCheck:
    """The emulation of a fix on inputs derived from one sample. The ranges cover it and the inputs that passed."""

    passed: int
    failed: int
    inconclusive: int
    # Times the sample's float inputs.
    min_amplitude: float
    max_amplitude: float
    lengths: tuple[LengthRange, ...] = ()


@dataclass(frozen=True)
class Fix:
    path: str
    passed: bool
    evidence: Evidence
    changes: tuple[Change, ...]
    error_before: float
    error_after: float
    floor: float
    # Nodes that compute in fp32 and did not before, casts and data movement aside.
    widened_nodes: int
    # How many samples the check ran, and how many were held out from the search.
    samples: int
    unseen_samples: int
    latency_before_ms: float | None = None
    latency_after_ms: float | None = None
    # How to build the file so that the repair binds.
    build_command: str = ""
    # Where the check failed: what is left.
    remaining: tuple[str, ...] = ()
    # Every constant whose value the written file changes by more than rounding.
    constants: tuple[ConstantChange, ...] = ()
    derived_check: DerivedCheck | None = None

"""The immutable base of the core types, and the enumerations that reports share with them."""

from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

Verdict = Literal["match", "expected", "diverges"]
Evidence = Literal["observed", "predicted"]
Cause = Literal[
    "overflow",
    "underflow",
    "precision-loss",
    "cancellation",
    "accumulation",
    "tf32",
    "quantization",
    "discontinuity",
    "runtime-bug",
    "reference-bug",
    "export",
    "harness",
    "ill-conditioned",
    "nondeterminism",
    "unexplained",
]
MistakeKind = Literal[
    "layout",
    "channel-order",
    "dtype",
    "swapped-inputs",
    "swapped-outputs",
    "batch",
    "stale-buffer",
    "zeroed-buffer",
    "input-scale",
    "truncated-buffer",
    "row-pitch",
    "padding",
    "extra-activation",
]
RepairKind = Literal[
    "setting", "constant", "rescale", "accumulator", "island", "scale", "dequantize", "rewrite", "barrier"
]


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
@dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """Each subclass is a frozen, keyword-only dataclass that compares by identity."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False)(cls)


class Measurements(Record):
    """The numbers behind a fault, an experiment or a repair. Only `whydiff.report` calls the `format_` methods."""

    # The plural noun for repeats of a fault, as in "overflow in 3 norms".
    repeat_noun: ClassVar[str] = "locations"

    def format_title(self) -> str:
        """What follows the cause in a headline, if anything."""
        return ""

    def format_detail(self) -> str:
        raise NotImplementedError

    def format_proof(self) -> str:
        """The observation behind a fault that had no separate experiment."""
        return ""

"""One hypothesis about a harness, and how well it fits the outputs."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from whydiff.records import MistakeKind
from whydiff.tensors.spec import Feeds


class Mistake(NamedTuple):
    kind: MistakeKind
    detail: str
    # For inputs, the tensors as the model receives them. For outputs, the tensors as the model produced them.
    tensors: Feeds
    role: Literal["input", "output"] = "input"
    # How many real numbers were fitted to the outputs.
    parameter_count: int = 0
    # Makes the same mistake on another sample, whose outputs must then be reproduced too.
    transform: Callable[[Feeds], Feeds] | None = None
    # A plausible runtime bug with the same outputs. Only a probe of the harness can rule it out.
    alternative: str | None = None


class Fit(NamedTuple):
    mistake: Mistake
    # The largest relative L2 error of an output that the mistake leaves.
    error: float

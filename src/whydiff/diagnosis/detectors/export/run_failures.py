"""Explains why the file cannot run on inputs that PyTorch accepts."""

from __future__ import annotations

import itertools
import time

from whydiff.analysis.case import Case
from whydiff.diagnosis.detectors.export.derived_inputs import (
    MAX_ENUMERATED_SIZE,
    get_sizes,
    list_dynamic_axes,
    resize_inputs,
)
from whydiff.diagnosis.detectors.export.faults import EXPERIMENT_TIMEOUT
from whydiff.emulator.interpreter import Interpreter, find_failure
from whydiff.errors import ModelError
from whydiff.tensors import Feeds


def explain_run_failure(case: Case, error: ModelError) -> ModelError:
    """Adds the size at which the file runs, if the reference is PyTorch and resizing one dynamic axis finds one."""

    def can_run(feeds: Feeds) -> bool:
        return find_failure(Interpreter(case.plan, feeds).run()) is None

    if case.reference.program is None or (feeds := next(itertools.filterfalse(can_run, case.samples), None)) is None:
        return error
    deadline, dynamic_axes = time.monotonic() + EXPERIMENT_TIMEOUT, list_dynamic_axes(case.model)
    for size, (axis, axes) in itertools.product(range(1, MAX_ENUMERATED_SIZE + 1), dynamic_axes.items()):
        sizes = get_sizes(feeds, axes)
        if all(sizes) and time.monotonic() < deadline and can_run(resize_inputs(feeds, axes, size)):
            return ModelError(
                f"{error} PyTorch runs these inputs, in which {axis} has size {' x '.join(map(str, sizes))}. "
                f"The file runs at size {size}, so tracing probably froze a size. "
                "Use Tensor.shape without len(), int() or a Python loop."
            )
    return ModelError(f"{error} PyTorch runs these inputs, so tracing may have frozen a size in the export.")

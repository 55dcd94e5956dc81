"""Passes over the model with changed inputs, within a budget."""

import math

import numpy as np

from whydiff.analysis.case import Case
from whydiff.emulator.interpreter import Interpreter, find_failure, run_lockstep
from whydiff.tensors.spec import Array, Feeds

# Elements that all passes may read and write together: about a hundred passes over ResNet-50.
MAX_TOTAL_WORK = 1e10
# Elements that take as long as the interpreter's overhead for one node.
NODE_OVERHEAD = 100_000
MIN_PASSES, MAX_PASSES = 36, 600
# Elements of each output that enter a fit.
MAX_RESIDUAL_SIZE = 1 << 14


class Simulator:
    def __init__(self, case: Case, feeds: Feeds, actual: Feeds) -> None:
        self.case, self.feeds, self.actual = case, feeds, actual
        reference, work = Interpreter(case.plan, feeds), 1
        for step in run_lockstep(reference):
            values = [value for value in (*step.inputs, *step.outputs) if value is not None]
            tensors = (reference.values.get(value, value.const_value) for value in values)
            work += NODE_OVERHEAD + sum(getattr(tensor, "size", 0) for tensor in tensors)
        self.remaining_passes = min(max(MIN_PASSES, int(MAX_TOTAL_WORK / work)), MAX_PASSES)

    def run(self, changes: Feeds) -> Feeds | None:
        """The outputs in fp32. None where the model fails or the budget is spent."""
        if self.remaining_passes <= 0:
            return None
        self.remaining_passes -= 1
        self.case.start_stage("Trying harness mistakes")
        outputs = Interpreter(self.case.plan, self.create_feeds(changes)).run()
        return None if find_failure(outputs) else outputs

    def create_feeds(self, changes: Feeds) -> Feeds:
        return self.feeds | {name: np.array(array, order="C") for name, array in changes.items()}

    def compute_residual(self, outputs: Feeds | None) -> Array | None:
        """`outputs` minus the actual ones as one vector, on a scale that is logarithmic above each output's median.

        That gives small probabilities, and outputs that are orders of magnitude off, a usable gradient.
        """
        parts = []
        for name, actual in self.actual.items():
            if outputs is None or np.shape(outputs[name]) != actual.shape:
                return None
            stride = actual.size // MAX_RESIDUAL_SIZE | 1
            simulated, target = (np.ravel(array)[::stride].astype(np.float64) for array in (outputs[name], actual))
            magnitudes = np.abs(target[np.isfinite(target) & (target != 0)])
            scale = np.median(magnitudes) if magnitudes.size else 1.0
            difference = np.where(np.isfinite(target), np.arcsinh(simulated / scale) - np.arcsinh(target / scale), 0)
            parts.append(difference / math.sqrt(difference.size))
        residual = np.concatenate(parts)
        return residual if np.isfinite(residual).all() else None

    def measure_distance(self, outputs: Feeds | None) -> float:
        residual = self.compute_residual(outputs)
        return math.inf if residual is None else float(np.linalg.norm(residual))

"""Replay around one node: which of the roundings just before it make up its error?"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.emulator.emulation import EXACT, Mode, get_format
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import Step
from whydiff.graph.ops import DATA_MOVEMENT_OPS, PRODUCT_OPS, get_subgraphs, is_arithmetic
from whydiff.metrics.formats import FP32

MAX_CACHED_BYTES = 128 << 20
MAX_CACHED_TENSORS = 2048
MAX_SLICE_STEPS = 96
# The search continues past this many nodes that contribute nothing, since a rounding may happen to be exact.
MAX_IDLE_STEPS = 2
# Of the largest contribution. A node that contributes less is not named.
MIN_NAMED_FRACTION = 0.1

# Returns the error at a slice's root, given a function that looks its tensors up.
Metric = Callable[[Callable[[ir.Value], Any]], float]


class ActivationCache:
    """The reference's live tensors, and as many recent ones as a fixed amount of memory holds."""

    def __init__(self, reference: Interpreter) -> None:
        self.reference = reference
        self._recent: OrderedDict[ir.Value | None, Any] = OrderedDict()
        self._byte_count = 0

    def retain(self, step: Step) -> None:
        for value in step.last_used:
            array = self.reference.values.get(value)
            if (size := getattr(array, "nbytes", 0)) < MAX_CACHED_BYTES // 4:
                self._recent[value] = array
                self._byte_count += size
        while self._byte_count > MAX_CACHED_BYTES or len(self._recent) > MAX_CACHED_TENSORS:
            self._byte_count -= getattr(self._recent.popitem(last=False)[1], "nbytes", 0)

    def pin(self, step: Step) -> None:
        """Keeps the step's operands and results whatever their size, in a cache that does not use `retain`."""
        live = self.reference.values
        self._recent.update((value, live[value]) for value in (*step.inputs, *step.outputs) if value in live)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value is None or value.const_value is not None or value in self.reference.values or value in self._recent

    def __getitem__(self, value: ir.Value | None) -> Any:
        return self._recent[value] if value in self._recent else self.reference.get_operand(value)


class BackwardSlice:
    """The steps that lead to `root`, with the error at `root` when each one alone rounds.

    `steps` lists them. Without it, they are found by following the producers for as long as these contribute.
    """

    def __init__(
        self, cache: ActivationCache, root: Step, mode: Mode, metric: Metric, steps: Sequence[Step] = ()
    ) -> None:
        self.cache, self.root, self.mode, self._metric = cache, root, mode, metric
        self.plan = cache.reference.plan
        self._interpreter = Interpreter(self.plan, {})
        self.contributions = dict.fromkeys(steps, 0.0)
        self._copies: set[Step] = set()
        for step in steps:
            self._measure_contribution(step)
        if not steps:
            self._explore_producers()

    def list_contributors(self) -> list[Step]:
        """The steps whose rounding leaves more at the root than a whole healthy model has, the largest first."""
        return sorted(filter(self._contributes_error, self.contributions), key=lambda step: -self.contributions[step])

    def list_path(self, starts: Sequence[Step]) -> list[Step]:
        """These steps and all that lie between them and the root, in order."""
        produced: set[ir.Value] = set()
        path = []
        for step in sorted(dict.fromkeys((*self.contributions, *self._copies)), key=lambda step: step.position):
            if step in starts or not produced.isdisjoint(step.inputs):
                produced.update(step.outputs)
                path.append(step)
        return path

    def emulate_step(self, step: Step, mode: Mode) -> list[Any]:
        operands = [
            self.plan.get_constant(value, False) if value and value.const_value is not None else self.cache[value]
            for value in step.inputs
        ]
        return self._interpreter.try_compute(step, operands, mode)

    def measure_effect(self, start: Step, results: Sequence[Any]) -> float:
        """The error at the root if `start` gave these results and every other step were exact."""
        changed = dict(zip(start.outputs, results, strict=True))

        def get_value(value: ir.Value | None) -> Any:
            return changed[value] if value in changed else self.cache[value]

        for step in self.list_path([start])[1:]:
            results = self._interpreter.try_compute(step, list(map(get_value, step.inputs)), EXACT)
            changed.update(zip(step.outputs, results, strict=True))
        self.plan.step_cache.clear()
        return self._metric(get_value)

    def _contributes_error(self, step: Step) -> bool:
        return self.contributions[step] > get_format(step, self.mode).min_noise_floor

    def _measure_contribution(self, step: Step) -> None:
        self.contributions[step] = 0.0
        rounds = is_arithmetic(step.node) or step.op == "Cast" or step.quantizes
        if rounds and get_format(step, self.mode) is not FP32:
            effect = self.measure_effect(step, self.emulate_step(step, self.mode))
            self.contributions[step] = np.inf if np.isnan(effect) else effect

    def _explore_producers(self) -> None:
        pending = deque([(self.root, MAX_IDLE_STEPS)])
        while pending and len(self.contributions) < MAX_SLICE_STEPS:
            step, budget = pending.popleft()
            if step in self.contributions:
                continue
            self._measure_contribution(step)
            budget = MAX_IDLE_STEPS if self._contributes_error(step) else budget - is_arithmetic(step.node)
            if budget > 0 and (step is self.root or step.op not in PRODUCT_OPS):
                pending.extend((producer, budget) for producer in self._list_producers(step))
            else:
                # A copy may carry an earlier rounding here by a second path, on which it cancels.
                self._include_copies(self._list_producers(step))

    def _include_copies(self, steps: list[Step]) -> None:
        for step in steps:
            if step.op in DATA_MOVEMENT_OPS and step not in self._copies:
                self._copies.add(step)
                steps += self._list_producers(step)

    def _list_producers(self, step: Step) -> list[Step]:
        """Those that can be replayed."""
        producers = (self.plan.producers.get(value) for value in step.inputs if value is not None)
        return [
            producer
            for producer in producers
            if producer and not get_subgraphs(producer.node)
            if all(value in self.cache for value in (*producer.inputs, *producer.outputs))
        ]

"""Finding on the target what the emulator cannot predict.

Some tensors become outputs, and the subgraph before each is replayed from the target's own values. Every subgraph that
is wrong is then split, all in the same builds, until it is one node or exposing any of its tensors removes the fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from whydiff.diagnosis.localization.instrumentation import choose_exposed_tensors
from whydiff.diagnosis.localization.replay import Replay, replay_tensors
from whydiff.diagnosis.state import Diagnosis, Trial, run_trial
from whydiff.emulator.plan import ExecutionPlan
from whydiff.graph.cutting import expose_tensors, find_ancestors
from whydiff.graph.ops import get_name, get_operands, is_float, is_tensor, iterate_values
from whydiff.graph.sizes import find_shape_values
from whydiff.metrics.deviation import get_max_error, get_max_error_ratio
from whydiff.records import Record
from whydiff.targets.emulate import apply_weak_typing
from whydiff.tensors.spec import Feeds

# Nodes. A larger subgraph holds too many sound ones to name them all.
MAX_NAMED_SUBGRAPH = 16
# Each search may take this many builds. Another follows only where the faults found may have masked more.
MAX_PROBES = 13
MAX_SEARCHES = 3
MAX_EXPOSED_BYTES = 1 << 30
# A subgraph can be a little off, as with an approximate Tanh, and not be what moves the outputs. It is dropped if its
# error is below this fraction of the largest, and below either this fraction of the output's or this value.
MIN_RELATIVE_ERROR, MIN_OUTPUT_FRACTION, MIN_ABSOLUTE_ERROR = 0.1, 1 / 300, 1e-3
DISCRETE_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


class FaultySubgraph(Record):
    """Nodes that the target computes wrongly."""

    nodes: tuple[str, ...]
    error: float
    # False where the fault is only known to lie somewhere among the nodes.
    is_minimal: bool
    # Tensors between the nodes. With these as outputs the target is right.
    fusion_barriers: tuple[str, ...] = ()
    # The tensors around the nodes as the target had them, and the wrong ones among those.
    boundary: Feeds = field(default_factory=dict)
    outputs: tuple[str, ...] = ()


@dataclass(eq=False)
class _Subgraph:
    """Nodes with a fault among them, as it was last seen."""

    nodes: list[ir.Node]
    # The tensors that were exposed around them, and those of them that were wrong.
    boundary: dict[ir.Value, object]
    mismatched: dict[ir.Value, float]
    inner: list[ir.Value]
    # The sets of exposed tensors that made it right.
    fusion_barriers: list[list[ir.Value]] = field(default_factory=list)
    # What to expose next. Empty once it is as small as it can be, and None where there is no way to tell.
    exposed: list[ir.Value] | None = None


class Bisection:
    def __init__(self, diagnosis: Diagnosis, trial: Trial) -> None:
        self._diagnosis, self._trial = diagnosis, trial
        self._score = diagnosis.score(trial)
        self.sample = self._score.sample
        self.feeds = trial.samples[self.sample]
        self.plan = ExecutionPlan(apply_weak_typing(trial.model, trial.target.arithmetic), diagnosis.case.plugins)
        self._order = {node: index for index, node in enumerate(self.plan.model.graph)}
        # Runtimes fold these, and exposing them changes too much.
        self._static = find_shape_values(self.plan.model.graph)
        buildable = {value.name for value in iterate_values(trial.model.graph)}
        self._sizes = {
            value: diagnosis.prediction.statistics.sizes.get(get_name(value), 1)
            for node in self._order
            for value in node.outputs
            if value.const_value is None and value not in self._static and value.name in buildable
            if is_float(value)
            or (is_tensor(value) and value.dtype in DISCRETE_TYPES)
            or self.plan.producers[value].produces_codes
        }
        # The first decision that the target's own values flip.
        self.flipped_node: str | None = None
        # The wrong subgraphs of each probe that left the outputs as they were, and so masked nothing.
        self._complete: list[list[set[ir.Node]]] = []

    def find_faulty_subgraphs(self, is_nondeterministic: Callable[[], bool]) -> list[FaultySubgraph]:
        """`is_erratic` is asked at most once, if the target has not repeated its outputs within two probes."""
        outputs, errors = self._trial.outputs[self.sample], self._score.deviations[self.sample]
        mismatched = {v: errors[get_name(v)].error for v in self.plan.model.graph.outputs if v.name in errors}
        whole = self._create_subgraph(find_ancestors(mismatched, self._static), mismatched, outputs, [])
        subgraphs, check_once = [whole], functools.cache(is_nondeterministic)

        def is_deterministic() -> bool:
            return self._trial.repeated_outputs is not None or bool(self._complete) or not check_once()

        for _ in range(MAX_SEARCHES):
            for probe in range(MAX_PROBES):
                if not any(subgraph.exposed for subgraph in subgraphs):
                    break
                if probe > 1 and not is_deterministic():
                    return []
                subgraphs = self._narrow_subgraphs(subgraphs)
            if not is_deterministic():
                return []
            if (
                any(s.exposed for s in subgraphs)
                or whole in subgraphs
                or not (masked := self._find_masked_subgraphs(subgraphs))
            ):
                break
            subgraphs += masked
        if subgraphs == [whole] and (whole.exposed != [] or not self._fails_in_isolation(whole, outputs)):
            return []
        subgraphs.sort(key=lambda subgraph: self._order[subgraph.nodes[0]])
        results = [_summarize_subgraph(subgraph) for subgraph in subgraphs]
        threshold = min(
            max(result.error for result in results) * MIN_RELATIVE_ERROR,
            max(min(self._score.error, 1.0) * MIN_OUTPUT_FRACTION, MIN_ABSOLUTE_ERROR),
        )
        return [result for result in results if result.error >= threshold]

    def _fails_in_isolation(self, whole: _Subgraph, outputs: Feeds) -> bool:
        """A model of one node or one fusion is never split, and so no probe has held it against its arithmetic."""
        return bool(
            whole.nodes
            and replay_tensors(self._diagnosis, self.plan, self.feeds, outputs, (), self._score.error).mismatched
        )

    def _create_subgraph(
        self,
        members: Iterable[ir.Node],
        mismatched: dict[ir.Value, float],
        observed: Feeds,
        fusion_barriers: list[list[ir.Value]],
    ) -> _Subgraph:
        nodes = sorted(members, key=self._order.__getitem__)
        read = {value for node in nodes for value in get_operands(node)}
        boundary = {
            value: observed[get_name(value)]
            for value in sorted({*read, *mismatched}, key=get_name)
            if value.name in observed
        }
        inner = [v for node in nodes for v in node.outputs if v in read and self._sizes.get(v) and v not in boundary]
        within = ([value for value in inner if value in barrier] for barrier in map(set, fusion_barriers))
        subgraph = _Subgraph(nodes, boundary, mismatched, inner, list(filter(None, within)))
        self._plan_next_probe(subgraph)
        return subgraph

    def _plan_next_probe(self, subgraph: _Subgraph, exposed: list[ir.Value] | None = None) -> None:
        subgraph.exposed = exposed = exposed or choose_exposed_tensors(
            subgraph.nodes, subgraph.inner, subgraph.fusion_barriers
        )
        while exposed and len(exposed) > 1 and sum(self._sizes[value] for value in exposed) > MAX_EXPOSED_BYTES:
            exposed.remove(max(exposed, key=self._sizes.__getitem__))
        if exposed in subgraph.fusion_barriers:
            subgraph.exposed = None

    def _narrow_subgraphs(self, subgraphs: list[_Subgraph]) -> list[_Subgraph]:
        if (probe := self._run_probe(subgraphs, [value for s in subgraphs for value in s.exposed or ()])) is None:
            for subgraph in (subgraph for subgraph in subgraphs if subgraph.exposed):
                subgraph.exposed = subgraph.exposed[1::2] or None  # type: ignore[index]
            return subgraphs
        return [part for subgraph in subgraphs for part in self._split_subgraph(subgraph, *probe)]

    def _split_subgraph(self, subgraph: _Subgraph, observed: Feeds, result: Replay) -> list[_Subgraph]:
        if not subgraph.exposed:
            return [subgraph]
        inside = set(subgraph.nodes)
        if parts := self._find_faulty_parts(
            {v: e for v, e in result.mismatched.items() if v.producer() in inside}, observed
        ):
            return [
                self._create_subgraph(nodes, mismatched, observed, subgraph.fusion_barriers)
                for nodes, mismatched in parts
            ]
        if (
            max(result.boundary_errors.get(value, 0.0) for value in subgraph.mismatched)
            < max(subgraph.mismatched.values()) / 2
        ):
            subgraph.fusion_barriers.append(subgraph.exposed)
            self._plan_next_probe(subgraph)
        else:
            # The fault is still there, but too small to detect in any one part. Smaller parts dilute it less.
            before = subgraph.exposed
            self._plan_next_probe(subgraph, list(subgraph.inner))
            subgraph.exposed = None if subgraph.exposed == before else subgraph.exposed
        return [subgraph]

    def _find_faulty_parts(
        self, mismatched: dict[ir.Value, float], observed: Feeds
    ) -> list[tuple[set[ir.Node], dict[ir.Value, float]]]:
        """The nodes between each wrong tensor and the exposed ones before it. Parts that overlap are joined."""
        stop = self._static | {value for node in self._order for value in node.outputs if value.name in observed}
        parts: list[tuple[set[ir.Node], dict[ir.Value, float]]] = []
        for value, error in mismatched.items():
            nodes, values = find_ancestors([value], stop), {value: error}
            for other in [part for part in parts if part[0] & nodes]:
                parts.remove(other)
                nodes, values = nodes | other[0], other[1] | values
            parts.append((nodes, values))
        return [part for part in parts if part[0]]

    def _find_masked_subgraphs(self, subgraphs: list[_Subgraph]) -> list[_Subgraph]:
        """Faults that the search for these ones masked on its way. Exposing their boundaries alone shows them."""
        known = {node for subgraph in subgraphs for node in subgraph.nodes}
        repeats = list(self._find_repeat_boundaries(subgraphs, known))
        for exposed in (repeats, []) if repeats else ([],):
            if any(all(nodes <= known for nodes in parts) for parts in self._complete if parts):
                break
            if (probe := self._run_probe(subgraphs, exposed)) is not None:
                observed, result = probe
                if parts := [
                    part for part in self._find_faulty_parts(result.mismatched, observed) if not part[0] & known
                ]:
                    return [self._create_subgraph(nodes, mismatched, observed, []) for nodes, mismatched in parts]
        return []

    def _find_repeat_boundaries(self, subgraphs: list[_Subgraph], known: set[ir.Node]) -> Iterator[ir.Value]:
        """The boundaries of every other run of the same operators as a faulty fusion."""
        nodes = [node for node in self._order if node.outputs[0].const_value is None]
        for ops in {
            tuple(node.op_type for node in s.nodes) for s in subgraphs if s.fusion_barriers and s.exposed == []
        }:
            for start in range(len(nodes)):
                run = nodes[start : start + len(ops)]
                if tuple(node.op_type for node in run) == ops and known.isdisjoint(run):
                    read = [value for node in run for value in get_operands(node) if value.producer() not in run]
                    yield from (value for value in (*read, *run[-1].outputs) if self._sizes.get(value))

    def _run_probe(self, subgraphs: list[_Subgraph], exposed: Iterable[ir.Value]) -> tuple[Feeds, Replay] | None:
        boundaries = {value for subgraph in subgraphs for value in subgraph.boundary}
        names = sorted(map(get_name, {*boundaries, *exposed}))
        model = expose_tensors(self._trial.model, names)
        probe = run_trial(
            self._diagnosis.case, f"Exposing {len(names)} tensors", model, self._trial.target, [self.feeds]
        )
        if probe.failure:
            return None
        observed = probe.outputs[0]
        result = replay_tensors(self._diagnosis, self.plan, self.feeds, observed, boundaries, self._score.error)
        self.flipped_node = self.flipped_node or result.flipped_node
        noise_floor = self._diagnosis.baseline.noise_floors[self.sample]
        change = noise_floor.measure(observed, self._trial.outputs[self.sample])
        if get_max_error_ratio(change) <= 1 and get_max_error(change) < self._score.error / 2:
            self._complete.append([nodes for nodes, _ in self._find_faulty_parts(result.mismatched, observed)])
        return observed, result


def _summarize_subgraph(subgraph: _Subgraph) -> FaultySubgraph:
    return FaultySubgraph(
        nodes=tuple(map(get_name, subgraph.nodes)),
        error=max(subgraph.mismatched.values()),
        is_minimal=subgraph.exposed == [] and len(subgraph.nodes) <= MAX_NAMED_SUBGRAPH,
        fusion_barriers=tuple(map(get_name, min(subgraph.fusion_barriers or [[]], key=lambda values: len(values)))),
        boundary={get_name(value): array for value, array in subgraph.boundary.items()},
        outputs=tuple(map(get_name, subgraph.mismatched)),
    )

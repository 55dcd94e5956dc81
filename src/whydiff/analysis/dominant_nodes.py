"""Whether the rounding of a few nodes makes up a large noise floor, measured by its effect on the outputs.

A backward slice ends at matrix products and after a few nodes that contribute nothing. A fault that reaches further
survives the repair of its slice and would count as noise. This search finds it, with one pass for each trial.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from whydiff.analysis.backward_slice import ActivationCache, BackwardSlice
from whydiff.analysis.error_jumps import MIN_JUMP_FACTOR
from whydiff.analysis.fault import Fault, create_repaired_interpreter, get_overrides, get_region
from whydiff.analysis.rounding import create_rounding_fault
from whydiff.analysis.sample_analysis import SampleAnalysis
from whydiff.emulator.emulation import Mode, get_format
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.ops import HALF_TYPES, SHAPE_OPS, is_arithmetic, is_float
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import FP32
from whydiff.metrics.limits import MAX_USABLE_ERROR, NOISE_MARGIN
from whydiff.metrics.noise_floor import NoiseFloor
from whydiff.metrics.residual_tests import MIN_STABLE_SIZE
from whydiff.search import minimize_subset
from whydiff.tensors.spec import Feeds

# Times the format's minimum noise floor, which makes 0.01 in fp16. A smaller floor is accepted without a test.
MIN_TESTED_FLOOR_RATIO = 8
# Nodes dominate if the error is this many times smaller with them exact: they then cause 96% of its square.
MIN_DOMINANCE_RATIO = 5
# Arithmetic nodes, with repeats counted once. A decomposed log-mel front end has about 12.
MAX_DOMINANT_NODES = 16
# Arithmetic nodes that are few in a model of any size: a sampling grid takes 3 or 4.
MIN_NODE_LIMIT = 4
# Rounding nodes before each jump that are candidates, where the outputs are usable and where they are not.
MAX_CANDIDATES_IF_USABLE, MAX_CANDIDATES_IF_UNUSABLE = 16, 48
# Of the largest error at a jump. A jump to a smaller error is not searched.
MIN_JUMP_FRACTION = 1 / 8
# Integer outputs in which at most this many values differ are usable, however short they are.
MAX_HARMLESS_DIFFERENCES = 2
# Passes over the model for one search, and outputs that get a search of their own.
MAX_SEARCH_TRIALS, MAX_SEARCHED_OUTPUTS = 40, 3

# The operators and operand indices from a jump back to a node. The repeats of a layer share it.
Route = tuple[str | int, ...]


def attribute_noise_floor(
    plan: ExecutionPlan,
    feeds: Feeds,
    mode: Mode,
    analysis: SampleAnalysis,
    earlier_faults: Sequence[Fault] = (),
    earlier_floors: Sequence[NoiseFloor] = (),
) -> SampleAnalysis:
    """Moves the error of dominant nodes out of the noise floor and into faults.

    The results of earlier samples save a search: their faults are tried first, and floors like theirs are accepted.
    """

    def add_faults(faults: Iterable[Fault]) -> SampleAnalysis:
        faults = [*analysis.faults, *faults]
        return analysis.replace_faults(faults, create_repaired_interpreter(plan, feeds, mode, faults).run())

    repaired = get_region(analysis.faults)
    untried = [fault for fault in earlier_faults if not fault.overrides and not fault.region <= repaired]
    if untried and (output := _find_output_with_large_floor(analysis, earlier_floors)) is not None:
        trial = add_faults(untried)
        if NOISE_MARGIN * trial.noise_floor.floors[output].error < analysis.noise_floor.floors[output].error:
            analysis = trial
    for _ in range(MAX_SEARCHED_OUTPUTS):
        if (output := _find_output_with_large_floor(analysis, earlier_floors)) is None:
            break
        if not (faults := _DominanceSearch(plan, feeds, mode, analysis, output).find_faults()):
            break
        analysis = add_faults(faults)
    return analysis


def _find_output_with_large_floor(analysis: SampleAnalysis, earlier_floors: Sequence[NoiseFloor]) -> str | None:
    """Only a float output has `max_row_error`. The error of any other counts flipped decisions."""
    noise_floor = analysis.noise_floor
    max_untested = _get_max_untested_floor(noise_floor)
    large = {}
    for name, floor in noise_floor.floors.items():
        if floor.max_row_error:
            is_large = floor.error > max_untested
        else:
            severity = noise_floor.get_severity(name, floor, analysis.fp32_outputs[name])
            is_large = severity > MAX_USABLE_ERROR and floor.error * floor.size > MAX_HARMLESS_DIFFERENCES
        earlier = max((other.floors[name].error for other in earlier_floors), default=0.0)
        if is_large and (earlier <= max_untested or floor.error > NOISE_MARGIN * earlier):
            large[name] = bool(floor.max_row_error), floor.error
    return max(large, key=large.__getitem__, default=None)


def _get_max_untested_floor(noise_floor: NoiseFloor) -> float:
    return min(MAX_USABLE_ERROR, MIN_TESTED_FLOOR_RATIO * noise_floor.min_noise_floor)


def _flatten_branches(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps in order, with both branches in place of each If."""
    for step in steps:
        yield from _flatten_branches(itertools.chain(*step.branches)) if step.branches else [step]


class _DominanceSearch:
    def __init__(self, plan: ExecutionPlan, feeds: Feeds, mode: Mode, analysis: SampleAnalysis, output: str) -> None:
        self._plan, self._feeds, self._mode, self._analysis, self._output = plan, feeds, mode, analysis, output
        self._floor = analysis.noise_floor.floors[output]
        self._is_usable = self._floor.error <= MAX_USABLE_ERROR
        self._repaired = get_region(analysis.faults)
        self._steps = list(_flatten_branches(plan.main_steps))
        # The output of an If has one producer in each branch.
        self._producers: dict[ir.Value | None, list[Step]] = {}
        for step in self._steps:
            for value in filter(is_float, step.outputs):
                self._producers.setdefault(value, []).append(step)
        self._ancestors = {root: self._trace_ancestors(root) for root in self._select_jumps()}
        self._groups: dict[Route, set[Step]] = {}
        for step, route in (item for ancestors in self._ancestors.values() for item in ancestors.items()):
            if self._is_candidate(step):
                self._groups.setdefault(route, set()).add(step)
        self._measure_error = functools.cache(self._run_trial)

    def find_faults(self) -> list[Fault]:
        max_remaining = max(MAX_USABLE_ERROR / NOISE_MARGIN, _get_max_untested_floor(self._analysis.noise_floor))
        max_error = min(self._floor.error / MIN_DOMINANCE_RATIO, max_remaining)
        # The search removes the first routes first, so that the nodes nearest to a jump remain.
        routes = sorted(self._groups, key=lambda route: (route[0], -len(route)))
        if not routes or (min_error := self._measure_error(self._get_steps(routes))) > max_error:
            return []
        # The first limit also keeps the nodes whose smaller error stands out once the largest is gone.
        noise_error = NOISE_MARGIN * max(min_error, self._analysis.noise_floor.min_noise_floor)
        for limit in dict.fromkeys((min(noise_error, max_error), max_error)):
            routes = self._minimize_routes(routes, limit)
            if self._is_local(routes) and self._is_repeatable(steps := self._get_steps(routes)):
                return self._create_faults(steps)
        return []

    def _select_jumps(self) -> list[Step]:
        """In execution order. An output that is still usable needs a sharper jump."""
        jumps = self._analysis.statistics.jumps
        errors = {n: min(j.error, 1.0) for n, j in jumps.items() if j.gain >= MIN_JUMP_FACTOR or not self._is_usable}
        # A repaired jump may be incompletely repaired, but its error must not hide the others.
        min_error = MIN_JUMP_FRACTION * max((e for n, e in errors.items() if n not in self._repaired), default=0.0)
        return [step for step in self._steps if step.name in errors and errors[step.name] >= min_error]

    def _rounds(self, step: Step) -> bool:
        if step.op == "Cast":
            return step.outputs[0].dtype in HALF_TYPES
        is_quantized = step.quantizes or step.produces_codes
        return is_arithmetic(step.node) and not is_quantized and get_format(step, self._mode) is not FP32

    def _is_candidate(self, step: Step) -> bool:
        return self._rounds(step) and step.name not in self._repaired

    def _list_producers(self, step: Step) -> list[tuple[int, Step]]:
        values = () if step.op in SHAPE_OPS else enumerate(step.inputs)
        return [(index, producer) for index, value in values for producer in self._producers.get(value, ())]

    def _trace_ancestors(self, root: Step) -> dict[Step, Route]:
        """The nearest steps before `root`. Data movement and fp32 nodes do not count towards the limit."""
        budget = MAX_CANDIDATES_IF_USABLE if self._is_usable else MAX_CANDIDATES_IF_UNUSABLE
        routes: dict[Step, Route] = {}
        pending: deque[tuple[Step, Route]] = deque([(root, (root.op,))])
        while pending and budget:
            step, route = pending.popleft()
            if step in routes:
                continue
            routes[step] = route
            budget -= self._is_candidate(step)
            producers = [(producer, (*route, index, producer.op)) for index, producer in self._list_producers(step)]
            (pending.extend if self._is_candidate(step) else pending.extendleft)(producers)
        return routes

    def _get_steps(self, routes: Iterable[Route]) -> frozenset[Step]:
        return frozenset(step for route in routes for step in self._groups[route])

    def _add_copies(self, steps: Collection[Step]) -> set[Step]:
        """`steps` and the 16-bit data movement that would round their constants or their results again."""
        exact, carriers = {*steps, *(step for step in self._steps if step.name in self._repaired)}, set()
        for step in self._steps:
            is_narrow = step.half_type or step.op == "Cast"
            if is_narrow and not is_arithmetic(step.node) and not self._rounds(step) and not step.quantizes:
                has_constant = any(value and is_float(value) and value.const_value is not None for value in step.inputs)
                if has_constant or any(p in exact or p in carriers for _, p in self._list_producers(step)):
                    carriers.add(step)
        # A Cast to fp32 ends a round trip, whose first half is among `steps`.
        ends = [*exact, *(s for s in carriers if s.op == "Cast" and not exact.isdisjoint(self._list_sources(s)))]
        copies: set[Step] = set()
        for step in ends:
            if step in carriers:
                copies.add(step)
            ends += [p for _, p in self._list_producers(step) if p in carriers and p not in ends]
        return {*steps, *copies}

    def _list_sources(self, step: Step) -> list[Step]:
        """The steps whose results reach `step` through data movement alone."""
        sources = [step]
        for source in sources:
            if not is_arithmetic(source.node) and not self._rounds(source):
                sources += [p for _, p in self._list_producers(source) if p not in sources]
        return sources

    def _run_trial(self, steps: frozenset[Step], dither: int = 0) -> float:
        """The output's error with `steps` exact."""
        analysis, mode, name = self._analysis, self._mode._replace(dither=dither), self._output
        names = self._repaired | {step.name for step in self._add_copies(steps)}
        outputs = Interpreter(self._plan, self._feeds, mode, names, get_overrides(analysis.faults)).run()
        return analysis.noise_floor.measure(outputs, analysis.fp32_outputs)[name].error

    def _minimize_routes(self, routes: Sequence[Route], max_error: float) -> list[Route]:
        return minimize_subset(
            routes, lambda kept: self._measure_error(self._get_steps(kept)) <= max_error, MAX_SEARCH_TRIALS
        )

    def _is_local(self, routes: Sequence[Route]) -> bool:
        """In a usable model, the nodes must also be at most half of those that round, unless it is tiny."""
        steps = [step for step in self._get_steps(routes) if is_arithmetic(step.node)]
        rounding_count = sum(map(self._rounds, self._steps))
        if self._is_usable and len(steps) > max(MIN_NODE_LIMIT, rounding_count / 2):
            return False
        return min(len(steps), len(routes)) <= MAX_DOMINANT_NODES

    def _is_repeatable(self, steps: frozenset[Step]) -> bool:
        """A search over subsets can lower the error of a short output by chance, but not under other roundings too."""
        if self._floor.size >= MIN_STABLE_SIZE or math.isinf(self._floor.error):
            return True
        return all(self._measure_error(steps, seed) <= self._floor.error / NOISE_MARGIN for seed in (1, 2))

    def _create_faults(self, steps: frozenset[Step]) -> list[Fault]:
        """One fault for each jump that is the first to depend on one of `steps`."""
        region, remaining = self._add_copies(steps), set(steps)
        paths: dict[Step, list[Step]] = {}
        for root, ancestors in self._ancestors.items():
            if not remaining.isdisjoint(ancestors):
                remaining -= ancestors.keys()
                paths[root] = self._list_path(steps, ancestors)
        reference = Interpreter(self._plan, self._feeds, is_reference=True)
        caches, executed, faults = {root: ActivationCache(reference) for root in paths}, set(), []
        for step in run_lockstep(reference):
            executed.add(step)
            for root, cache in caches.items():
                if step in paths[root]:
                    cache.pin(step)
            if step in caches:
                fault = self._describe_jump(caches.pop(step), [s for s in paths[step] if s in executed], steps)
                names = (s.name for s in paths[step] if s in region or s.name in self._repaired)
                faults.append(replace(fault, region=frozenset(names)))
            if not caches:
                break
        unassigned = {step.name for step in region} - get_region(faults)
        return [replace(fault, region=fault.region | unassigned) for fault in faults[:1]] + faults[1:]

    def _list_path(self, starts: Collection[Step], ancestors: Collection[Step]) -> list[Step]:
        """The `ancestors` that are among `starts` or depend on one, in order."""
        path: list[Step] = []
        for step in (step for step in self._steps if step in ancestors):
            if step in starts or any(producer in path for _, producer in self._list_producers(step)):
                path.append(step)
        return path

    def _describe_jump(self, cache: ActivationCache, path: list[Step], steps: Collection[Step]) -> Fault:
        root = path[-1]
        backward_slice = BackwardSlice(
            cache, root, self._mode, lambda get: max(measure_error(get(v), cache[v]) for v in root.outputs), path
        )
        contributions = backward_slice.contributions
        contributors = sorted((s for s in path if s in steps), key=lambda s: -contributions[s]) or [root]
        return create_rounding_fault(
            backward_slice, contributors, math.hypot(*(contributions[s] for s in contributors))
        )

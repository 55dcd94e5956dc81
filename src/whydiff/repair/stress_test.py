"""Emulating a repair on derived inputs, and extending it where one of them exposes a fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from whydiff.analysis.fault import Fault
from whydiff.analysis.sample_analysis import analyze_sample
from whydiff.emulator.emulation import Mode, create_mode
from whydiff.emulator.interpreter import Interpreter, run_together
from whydiff.emulator.plan import ExecutionPlan
from whydiff.errors import ModelError
from whydiff.graph.interface import get_input_specs
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import get_max_error
from whydiff.metrics.formats import HALF_FORMATS, OVERFLOW_HEADROOM
from whydiff.metrics.limits import MAX_USABLE_ERROR, NOISE_MARGIN
from whydiff.metrics.statistics import compute_max_abs, is_float_array
from whydiff.records import Record
from whydiff.repair.builder import RepairPlan
from whydiff.repair.derived_inputs import DerivedInput, InputDeriver, Variation, find_numeric_integers
from whydiff.repair.search import RepairSearch
from whydiff.tensors.spec import Feeds
from whydiff.transforms.rescaling import RescaledTensors
from whydiff.transforms.sensitive_paths import MAX_LENGTH_FACTOR

# Bytes of weights and activations that the reference may process for all derived inputs, which takes about 0.3 s.
# The first conclusive input runs at any cost.
MAX_TOTAL_BYTES = 128 << 20
# Of that total, for the activations of one longer input. Chosen to leave room for the other variations.
MAX_INPUT_FRACTION = 0.25
# The bytes that take as long to process as the interpreter's overhead for one node, about 0.1 ms.
NODE_OVERHEAD_BYTES = 32 << 10
# Bytes that the largest tensor may reach if it grows with the square of the length, as attention scores do.
MAX_TENSOR_BYTES = 256 << 20
# Times the sample's length, for a model over the budget. Chosen to add under half to the time of `fix`.
MIN_LENGTH_FACTOR = 1.5
# Times the sample's length, for the input that also has a higher amplitude. The geometric middle of the range.
COMBINED_LENGTH_FACTOR = 4.0
# Times one derived input may extend a repair. Each extension moves the boundary of an fp32 region.
MAX_EXTENSION_COUNT = 6

Outcome = Literal["passed", "failed", "inconclusive"]


class StressResult(Record):
    """The derived inputs without their tensors, by outcome."""

    passed: Sequence[DerivedInput]
    failed: Sequence[DerivedInput]
    # The reference fails or is unstable on these, or rounding alone makes the outputs unusable.
    inconclusive_count: int
    # The length axes of the sample that the inputs were derived from.
    sample_lengths: dict[str, int]


def stress_repair(search: RepairSearch, repair_plan: RepairPlan) -> tuple[RepairPlan, StressResult | None]:
    """Returns the extended plan. The result is None where derived inputs cannot test the arithmetic."""
    steps, arithmetic = search.builder.plan.steps.values(), search.arithmetic
    # Inputs outside the calibrated range saturate a correct quantizer.
    is_quantized = arithmetic.uncalibrated_int8 or any(step.quantizes or step.produces_codes for step in steps)
    if is_quantized or arithmetic.may_narrow_to or not any(step.half_type for step in steps):
        return repair_plan, None
    test = _StressTest(search, replace(repair_plan, workaround=None))
    result = test.run_inputs()
    return replace(test.repair_plan, workaround=repair_plan.workaround), result


class _StressTest:
    def __init__(self, search: RepairSearch, repair_plan: RepairPlan) -> None:
        self.repair_plan, self._search, self._builder = repair_plan, search, search.builder
        self._case, self._mode = search.diagnosis.case, create_mode(search.arithmetic)
        data, baseline = self._builder.data, search.diagnosis.baseline
        # The largest sample that is not held out.
        index = max(range(data.sample_count), key=lambda i: sum(map(_count_bytes, data.samples[i].values())))
        model = self._case.model
        self._deriver = InputDeriver(
            get_input_specs(model), data.samples[index], self._case.settings, find_numeric_integers(model)
        )
        self._sample_outputs = baseline.fp32_outputs[index]
        self._noise_floor = replace(baseline.noise_floors[index].clear_samples(), ties=(), near_ties=None)
        floor = max(baseline.get_floor(index), self._noise_floor.min_noise_floor)
        # A derived input whose relative L2 error is higher than this gets a full analysis.
        self._error_limit = min(NOISE_MARGIN * floor, MAX_USABLE_ERROR)
        weights = self._builder.plan.model.graph.initializers.values()
        self._weight_bytes = sum(value.const_value.size * 4 for value in weights if value.const_value is not None)
        self._activation_bytes = max(1, sum(data.sizes.values()))

    def run_inputs(self) -> StressResult:
        outcomes: list[tuple[DerivedInput, Outcome, RepairPlan]] = []
        total_bytes = 0.0
        for variation in self._generate_variations():
            batch_size = self._deriver.batch_size if variation.length_factor > 1 else 1
            cost = self._weight_bytes + self._activation_bytes * variation.length_factor / batch_size
            cost += NODE_OVERHEAD_BYTES * len(self._builder.plan.steps)
            if total_bytes and total_bytes + cost > MAX_TOTAL_BYTES:
                continue
            if derived := self._deriver.derive_input(variation):
                outcome = self._check_input(derived.feeds)
                outcomes.append((derived, outcome, self.repair_plan))
                total_bytes += cost * (outcome != "inconclusive" or len(outcomes) > 1)
        # An extension can move a rounding, so inputs that ran before it run again.
        results = [
            (derived._replace(feeds={}), outcome if plan is self.repair_plan else self._check_input(derived.feeds))
            for derived, outcome, plan in outcomes
        ]
        return StressResult(
            passed=[derived for derived, outcome in results if outcome == "passed"],
            failed=[derived for derived, outcome in results if outcome == "failed"],
            inconclusive_count=sum(outcome == "inconclusive" for _, outcome in results),
            sample_lengths=self._deriver.lengths,
        )

    def _generate_variations(self) -> Iterator[Variation]:
        """The first combines most kinds, since a large model runs no other. The scalar factors are arbitrary."""
        max_activation_bytes = max(MAX_TOTAL_BYTES * MAX_INPUT_FRACTION, self._weight_bytes)
        affordable = min(
            max(MIN_LENGTH_FACTOR, max_activation_bytes * self._deriver.batch_size / self._activation_bytes),
            math.sqrt(MAX_TENSOR_BYTES / max([1, *self._builder.data.sizes.values()])),
            math.inf if self._deriver.has_shape_ranges else MAX_LENGTH_FACTOR,
        )
        longest = max(1.0, affordable) if self._deriver.lengths else 1
        yield Variation(OVERFLOW_HEADROOM, min(longest, COMBINED_LENGTH_FACTOR), 0.97826, is_padded=True)
        yield Variation(OVERFLOW_HEADROOM, scalar_factor=0.89371)
        yield Variation(length_factor=longest, scalar_factor=0.99713)
        yield Variation(1 / OVERFLOW_HEADROOM, scalar_factor=0.61803, is_padded=True)
        yield Variation(length_factor=0.5, scalar_factor=0.77459)
        yield Variation(length_factor=min(longest, 2), scalar_factor=0.94281, is_padded=True)
        # No multiple of the sample's length, so that the length itself may round.
        yield Variation(length_factor=longest**0.91, scalar_factor=0.83462)

    def _check_input(self, feeds: Feeds) -> Outcome:
        plan, source_plan = self._create_plan(), self._builder.plan
        reference, emulated = Interpreter(source_plan, feeds, is_reference=True), Interpreter(plan, feeds, self._mode)
        try:
            expected, *shared = run_together([reference, emulated] if plan is source_plan else [reference])
        except ModelError:
            return "inconclusive"
        if not self._is_in_range(expected):
            return "inconclusive"
        if self._measure_error(shared[0] if shared else emulated.run(), expected) <= self._error_limit:
            return "passed"
        perturbed = Interpreter(source_plan, feeds, Mode(dither=1)).run()
        if self._measure_error(perturbed, expected) > self._error_limit / NOISE_MARGIN:
            return "inconclusive"
        return self._extend_repair(feeds, expected)

    def _extend_repair(self, feeds: Feeds, expected: Feeds) -> Outcome:
        """Repairs the faults that remain in the repaired model. Magnitudes on `feeds` never choose a factor."""
        initial = self.repair_plan
        for _ in range(MAX_EXTENSION_COUNT):
            try:
                analysis = analyze_sample(self._create_plan(), feeds, self._mode)
            except ModelError:
                break
            faults = [fault for fault in analysis.faults if fault.repairs]
            # Near-ties flip in any 16-bit model, but index arithmetic has to be exact.
            repairable = [fault for fault in faults if not fault.overrides or self._builder.index_nodes & fault.region]
            if self._measure_error(analysis.fp32_outputs, expected) > self._error_limit:
                extended = self._restore_constants()
            elif repairable:
                extended = self._add_repairs(repairable)
            elif not faults and self._measure_error(analysis.emulated_outputs, expected) <= MAX_USABLE_ERROR:
                return "passed"
            elif self.repair_plan.extra_nodes and not faults:
                extended = self._search.add_extra_nodes(self.repair_plan)
            else:
                return "inconclusive"
            if extended == self.repair_plan:
                break
            self.repair_plan = extended
            outputs = Interpreter(self._create_plan(), feeds, self._mode).run()
            if self._measure_error(outputs, expected) <= self._error_limit:
                return "passed"
        self.repair_plan = initial
        return "failed"

    def _restore_constants(self) -> RepairPlan:
        """For a replaced mask or epsilon that changes the outputs even in fp32."""
        plan, safest = self.repair_plan, self._search.safest
        kinds = tuple(safe if kind == "constant" else kind for kind, safe in zip(plan.kinds, safest.kinds, strict=True))
        if kinds == plan.kinds and not plan.adds_headroom:
            kinds = safest.kinds
        return replace(plan, kinds=kinds, adds_headroom=plan.adds_headroom and kinds != plan.kinds)

    def _add_repairs(self, faults: Sequence[Fault]) -> RepairPlan:
        """Each fault gets its cheapest repair that the plan does not contain yet."""
        edits = self._builder.build(self.repair_plan)[1]
        rescaled = {name for edit in edits if isinstance(edit.measurements, RescaledTensors) for name in edit.nodes}
        if self.repair_plan.headroom_factor == 1 and any(f.cause == "overflow" and f.region & rescaled for f in faults):
            # A product of two activations grows with the square of the amplitude.
            return replace(self.repair_plan, headroom_factor=OVERFLOW_HEADROOM)
        repairs = list(self.repair_plan.derived_repairs)
        for fault in faults:
            options = self._builder.list_uncalibrated_repairs(fault)
            untried = (r for r in options if not any(r.kind == old.kind and r.nodes <= old.nodes for old in repairs))
            repairs += filter(None, [next(untried, None)])
        return replace(self.repair_plan, derived_repairs=tuple(repairs))

    def _create_plan(self) -> ExecutionPlan:
        model, edits = self._builder.build(self.repair_plan)
        plan = ExecutionPlan(model, self._case.plugins) if edits else self._builder.plan
        for each in (plan, self._builder.plan):
            self._case.start_stage("Trying a derived input", each)
        return plan

    def _is_in_range(self, expected: Feeds) -> bool:
        """Whether each float output is as finite as on the sample, and fits its declared type."""
        for value in self._builder.plan.model.graph.outputs:
            array, sample = expected[get_name(value)], self._sample_outputs[get_name(value)]
            if is_float_array(array) and is_float_array(sample):
                if np.isfinite(sample).all() and not np.isfinite(array).all():
                    return False
                if value.dtype in HALF_FORMATS and compute_max_abs(array) > HALF_FORMATS[value.dtype].max:
                    return False
        return True

    def _measure_error(self, actual: Feeds, expected: Feeds) -> float:
        return get_max_error(self._noise_floor.measure(actual, expected))


def _count_bytes(value: object) -> int:
    return int(getattr(value, "nbytes", 0))

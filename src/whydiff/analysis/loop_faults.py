"""The cause of a fault inside a Loop or a Scan, from an analysis of its body as a model of its own."""

from __future__ import annotations

import itertools
from dataclasses import replace

from whydiff.analysis.dominant_nodes import attribute_noise_floor
from whydiff.analysis.fault import Fault, create_repaired_interpreter
from whydiff.analysis.sample_analysis import SampleAnalysis, analyze_sample
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.emulator.iterations import create_body_plan, iterate_body
from whydiff.emulator.plan import ExecutionPlan, Step
from whydiff.graph.editing import Editor, find_original_nodes
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import get_max_error, measure_error
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.records import Measurements
from whydiff.tensors.spec import Feeds
from whydiff.transforms.fp32_regions import make_exact

# Iterations that are searched for the largest error. Each costs two runs of the body, a node at a time.
MAX_SEARCHED_ITERATIONS = 1024


class BodyFault(Measurements):
    loop: Step
    iteration: int
    inner: Measurements

    def format_detail(self) -> str:
        location = f"In the body of the {self.loop.op} {self.loop.name}, at iteration {self.iteration}"
        return f"{location}: {self.inner.format_detail()}"


def refine_loop_faults(plan: ExecutionPlan, feeds: Feeds, mode: Mode, analysis: SampleAnalysis) -> SampleAnalysis:
    """Replaces each fault at a loop by the faults in its body, and narrows its repair to them where that suffices."""
    for fault, inner in _find_body_faults(plan, feeds, mode, analysis.faults).items():
        analysis = _replace_fault(plan, feeds, mode, analysis, fault, inner)
    return analysis


def _find_body_faults(plan: ExecutionPlan, feeds: Feeds, mode: Mode, faults: list[Fault]) -> dict[Fault, list[Fault]]:
    loops = {
        step: fault
        for fault in faults
        for step in (plan.steps[name] for name in fault.nodes if name in plan.steps)
        if step.op in ("Loop", "Scan")
    }
    reference = Interpreter(plan, feeds, is_reference=True)
    found: dict[Fault, list[Fault]] = {}
    for step in run_lockstep(reference) if loops else ():
        if (fault := loops.pop(step, None)) and (inner := _analyze_body(step, reference, mode)):
            found.setdefault(fault, []).extend(inner)
        if not loops:
            break
    return found


def _analyze_body(step: Step, reference: Interpreter, mode: Mode) -> list[Fault]:
    """The faults of the iteration that makes the largest error from exact operands."""
    plan = create_body_plan(reference.plan, step)
    operands = [reference.get_operand(value) for value in step.inputs]
    max_error, selected = 0.0, None
    iterations = itertools.islice(iterate_body(plan, step, operands), MAX_SEARCHED_ITERATIONS)
    for index, (feeds, expected) in enumerate(iterations):
        actual = Interpreter(plan, feeds, mode).run()
        if (error := max(measure_error(actual[name], expected[name]) for name in expected)) > max_error:
            max_error, selected = error, (index, feeds)
    if selected is None:
        return []
    index, feeds = selected
    faults = attribute_noise_floor(plan, feeds, mode, analyze_sample(plan, feeds, mode)).faults
    nested = _find_body_faults(plan, feeds, mode, faults)

    def list_original_names(name: str) -> list[str]:
        return list(map(get_name, find_original_nodes(plan.steps[name].node))) if name in plan.steps else [name]

    return [
        replace(
            fault,
            measurements=BodyFault(loop=step, iteration=index, inner=fault.measurements),
            nodes=(step.name, *(original for name in fault.nodes for original in list_original_names(name))),
            body_region=fault.body_region or fault.region,
        )
        for outer in faults
        for fault in nested.get(outer, [outer])
        if not fault.overrides and fault.cause != "quantization"
    ]


def _replace_fault(
    plan: ExecutionPlan, feeds: Feeds, mode: Mode, analysis: SampleAnalysis, fault: Fault, inner: list[Fault]
) -> SampleAnalysis:
    others = [other for other in analysis.faults if other.nodes != fault.nodes]
    make_exact(editor := Editor(plan.model), {name for f in (*others, *inner) for name in f.body_region})
    outer = [other for other in others if not other.body_region]
    repaired = create_repaired_interpreter(ExecutionPlan(editor.finish(), plan.plugins), feeds, mode, outer).run()
    noise_floor = analysis.noise_floor
    max_error = NOISE_MARGIN * max(get_max_error(noise_floor.floors), noise_floor.min_noise_floor)
    if get_max_error(noise_floor.measure(repaired, analysis.fp32_outputs)) <= max_error:
        return analysis.replace_faults([*others, *(replace(f, region=fault.region) for f in inner)], repaired)
    # The state that the loop carries is affected too. Only a value out of range then says more than `fault` does.
    inner = [f for f in inner if f.cause in ("overflow", "underflow")]
    if not inner or fault.cause == "overflow":
        return analysis
    inner = [replace(f, region=fault.region, body_region=frozenset()) for f in inner]
    return analysis.replace_faults([*others, *inner], analysis.repaired_outputs)

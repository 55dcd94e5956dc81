"""Why the error jumps at a Loop or a Scan: an overflow in its body, or else its rounding."""

import math
from collections.abc import Collection
from dataclasses import replace

from whydiff.analysis.fault import Fault
from whydiff.emulator import loop_bodies
from whydiff.emulator.interpreter import Interpreter
from whydiff.emulator.plan import Step
from whydiff.graph.editing import find_original_nodes
from whydiff.graph.ops import get_name, is_tensor, iterate_nodes
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import HALF_FORMATS, Format
from whydiff.records import Measurements

# Computing the large values in fp32 must leave no more than this fraction of the error.
MAX_REMAINING_FRACTION = 0.25
# Each trial runs the whole loop again.
MAX_LOOP_TRIALS = 8


class LoopOverflow(Measurements):
    loop: Step
    nodes: tuple[str, ...]
    max_abs: float
    format: Format
    remaining_error: float

    def format_detail(self) -> str:
        return (
            f"In the body of the {self.loop.op} {self.loop.name}, {self.nodes[0]} reaches {self.max_abs:.3g}, past "
            f"{self.format.name}'s {self.format.max:.5g}. With that value in fp32, the {self.loop.op}'s error is "
            f"{self.remaining_error:.2g}."
        )


class LoopRounding(Measurements):
    loop_name: str

    def format_detail(self) -> str:
        return f"Rounding in the body of {self.loop_name} makes this error. No overflow explains it."


def refine_loop_fault(fault: Fault, step: Step, emulated: Interpreter, reference: Interpreter) -> Fault:
    """The fault with its true cause, where it is at a loop that both interpreters have just run."""
    if step.op not in ("Loop", "Scan") or step.name not in fault.nodes:
        return fault
    if (overflow := find_inner_overflow(step, emulated, reference)) is None:
        return replace(fault, measurements=LoopRounding(loop_name=step.name))
    return Fault(
        cause="overflow",
        measurements=overflow,
        nodes=(step.name, *overflow.nodes),
        region=fault.region,
        pattern=(step.op,),
        local_error=math.inf,
        corrupts_rows=True,
    )


def find_inner_overflow(step: Step, emulated: Interpreter, reference: Interpreter) -> LoopOverflow | None:
    """Where values first leave their range in the body, if keeping them in range repairs the loop."""
    producers = {value: node for node in list(iterate_nodes([step.node]))[1:] for value in node.outputs}
    formats = {
        value: HALF_FORMATS[value.dtype] for value in producers if is_tensor(value) and value.dtype in HALF_FORMATS
    }
    operands = [emulated.get_operand(value, narrow=True) for value in step.inputs]
    max_abs = loop_bodies.measure_max_abs(emulated.plan, step, operands, {get_name(v) for v in formats if v.name})
    large = [value for value, format in formats.items() if format.max < max_abs.get(get_name(value), 0) < math.inf]

    def measure_loop_error(exact_tensors: Collection[str]) -> float:
        results = loop_bodies.run_with_exact(emulated.plan, step, operands, exact_tensors)
        return max(measure_error(result, reference[value]) for result, value in zip(results, step.outputs, strict=True))

    names = {get_name(value) for value in large}
    if not large or not (remaining := measure_loop_error(names)) < MAX_REMAINING_FRACTION * measure_loop_error(()):
        return None
    first = [value for value in large if not any(v is not None and v.name in names for v in producers[value].inputs)]
    confirmed = [
        value
        for value in first[:MAX_LOOP_TRIALS]
        if remaining < MAX_REMAINING_FRACTION * measure_loop_error(names - {get_name(value)})
    ] or first
    return LoopOverflow(
        loop=step,
        nodes=tuple(dict.fromkeys(get_name(n) for value in confirmed for n in find_original_nodes(producers[value]))),
        max_abs=max_abs[get_name(confirmed[0])],
        format=formats[confirmed[0]],
        remaining_error=remaining,
    )

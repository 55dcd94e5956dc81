"""A target that disagrees with itself, or that draws its own random numbers."""

from dataclasses import replace

import onnx_ir as ir

from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.state import Detection, Diagnosis, Trial, reject
from whydiff.emulator.emulation import Mode
from whydiff.emulator.interpreter import Interpreter, run_lockstep
from whydiff.formatting import format_count, format_number
from whydiff.graph.ops import SHAPE_OPS, get_name, iterate_nodes
from whydiff.graph.random_ops import is_random
from whydiff.metrics.deviation import get_max_error, get_max_error_ratio, measure_error
from whydiff.records import Measurements
from whydiff.tensors.spec import Feeds

DISCRETE_RANDOM_OPS = ("Bernoulli", "Multinomial")


class RepeatedRun(Measurements):
    error: float

    def format_title(self) -> str:
        return "the target disagrees with itself"

    def format_detail(self) -> str:
        return "Look for a race, a buffer that is read before it is written, or one that is freed too early."

    def format_proof(self) -> str:
        return f"two runs on the same inputs differ by {format_number(self.error)}."


class RandomOutputs(Measurements):
    names: tuple[str, ...]

    def format_detail(self) -> str:
        return (
            f"The model draws random numbers, which move {', '.join(self.names)}, and this target draws its own. Use a "
            "target that builds the model, export it with the noise as an input, or set the noise's scale to 0."
        )


def check_random_outputs(diagnosis: Diagnosis) -> Detection | None:
    """Where the target cannot be given the seeded noise, the outputs that noise moves are not compared."""
    case, baseline = diagnosis.case, diagnosis.baseline
    nodes = tuple(get_name(node) for node in iterate_nodes(case.plan.model.graph) if is_random(node))
    if not (names := find_random_outputs(diagnosis)):
        return reject("no output depends on a random operator")
    if case.target.runs_new_models:
        count = format_count(len(nodes), "random node")
        return Detection(notes=[f"Both sides got the same seeded noise for {count}, first {nodes[0]}."])
    measurements = RandomOutputs(names=tuple(sorted(names)))
    fault = Fault(cause="nondeterminism", measurements=measurements, nodes=nodes, blocks_repair=True)
    noise_floors = tuple(replace(noise_floor, excluded_outputs=names) for noise_floor in baseline.noise_floors)
    return Detection(faults=[confirm_by_observation(fault)], baseline=replace(baseline, noise_floors=noise_floors))


def find_random_outputs(diagnosis: Diagnosis) -> frozenset[str]:
    """The outputs that another seed changes on these inputs, or may change through a decision."""
    case = diagnosis.case
    if not any(map(is_random, iterate_nodes(case.plan.model.graph))):
        return frozenset()
    names: set[str] = set()
    for feeds in case.samples:
        first, second = Interpreter(case.plan, feeds), Interpreter(case.plan, feeds, Mode(random_seed=1))
        # Two seeds can give the same value of a discrete variable, which is random all the same.
        changed: set[ir.Value | None] = set()
        discrete: set[ir.Value | None] = set()
        for step in run_lockstep(first, second):
            is_decision = step.is_discontinuous and not changed.isdisjoint(step.inputs)
            if is_decision or step.op in DISCRETE_RANDOM_OPS or not discrete.isdisjoint(step.inputs):
                discrete.update(step.outputs * (step.op not in SHAPE_OPS))
            changed.update(value for value in step.outputs if measure_error(second[value], first[value]))
        outputs, reseeded = first.get_outputs(), second.get_outputs()
        names.update(get_name(value) for value in case.plan.model.graph.outputs if value in discrete)
        names.update(name for name in outputs if measure_error(reseeded[name], outputs[name]))
    return frozenset(names)


def detect_nondeterminism(diagnosis: Diagnosis) -> Detection | None:
    if (repeated := diagnosis.initial.repeated_outputs) is None:
        return reject("the target ran each sample once")
    return compare_runs(diagnosis, diagnosis.initial, repeated, sample=0)


def compare_runs(diagnosis: Diagnosis, trial: Trial, repeated: Feeds, sample: int) -> Detection | None:
    deviations = diagnosis.baseline.noise_floors[sample].measure(repeated, trial.outputs[sample])
    if get_max_error_ratio(deviations) <= 1:
        return reject("a second run gives the same outputs")
    fault = Fault(cause="nondeterminism", measurements=RepeatedRun(error=get_max_error(deviations)), blocks_repair=True)
    return Detection(faults=[confirm_by_observation(fault)], residual=None)

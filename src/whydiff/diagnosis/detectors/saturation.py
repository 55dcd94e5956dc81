"""Integer products that saturate. Without VNNI, x86 kernels add each pair of uint8 x int8 products in 16 bits."""

from whydiff.analysis.fault import Fault, get_region
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.state import Detection, Diagnosis, measure_emulation_gap, reject, run_trial
from whydiff.formatting import format_count, format_number
from whydiff.graph.editing import Editor
from whydiff.graph.ops import get_name
from whydiff.graph.quantizers import can_saturate, halve_weight_codes
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.records import Measurements
from whydiff.search import minimize_subset
from whydiff.targets.emulate import emulate_model
from whydiff.transforms.fp32_regions import make_exact
from whydiff.transforms.repair import Repair
from whydiff.transforms.requantization import reduce_weight_range

MAX_SATURATION_BUILDS = 12


class Saturation(Measurements):
    repeat_noun = "layers"
    layer_count: int
    remaining_error: float

    def format_title(self) -> str:
        return "int8 sums saturate"

    def format_detail(self) -> str:
        return (
            "On x86 CPUs without VNNI, int8 kernels add pairs of products in 16 bits, which full-range weights "
            "overflow. Quantize these weights to 7 bits (reduce_range), or run on a CPU with VNNI."
        )

    def format_proof(self) -> str:
        layers, error = format_count(self.layer_count, "layer"), format_number(self.remaining_error)
        return f"with 7-bit weights in {layers}, the target is within {error} of exact sums."


def detect_int8_saturation(diagnosis: Diagnosis) -> Detection | None:
    """It holds if the target agrees with the emulator given 7-bit weights, whose pairs of products always fit."""
    case, arithmetic, predicted = diagnosis.case, diagnosis.case.target.arithmetic, diagnosis.prediction.faults
    products = [get_name(node) for node in case.model.graph if can_saturate(node)]
    # A GPU sums in 32 bits, and its builds are too slow to spend on this.
    if not products or arithmetic.tf32 or arithmetic.narrow_accumulators:
        return reject("no int8 product runs on a CPU")
    if diagnosis.score(diagnosis.initial).is_acceptable or (gap := measure_emulation_gap(diagnosis)) is None:
        return reject("the outputs are acceptable, or as emulated")
    errors: dict[int, float] = {}

    def is_exact_with_narrow_weights(names: list[str]) -> bool:
        halve_weight_codes(editor := Editor(case.model), names)
        if (trial := run_trial(case, "Building with 7-bit weights", editor.finish(), case.target)).failure:
            return False
        # The lost bit is an error of its own, so the target is held to what these weights should give.
        score = diagnosis.baseline.compare(
            trial.outputs, emulate_model(trial.model, case.samples, arithmetic, case.plugins)
        )
        if is_exact := score.is_within_noise and score.error < gap.error / NOISE_MARGIN:
            errors[len(names)] = score.error
        return is_exact

    if not is_exact_with_narrow_weights(products):
        return reject("7-bit weights do not remove the error")
    names = tuple(minimize_subset(products, is_exact_with_narrow_weights, MAX_SATURATION_BUILDS))
    fault = Fault(
        cause="runtime-bug",
        measurements=Saturation(layer_count=len(names), remaining_error=errors[len(names)]),
        nodes=names,
        region=frozenset(names),
        repeat_count=len(names),
        repairs=(Repair(kind="scale", nodes=frozenset(names), transform=reduce_weight_range),),
    )
    # No repair can do better on this target, so the noise is that of 7-bit weights.
    halve_weight_codes(editor := Editor(case.plan.model), names)
    make_exact(editor, get_region(predicted))
    baseline = diagnosis.baseline.add_noise_samples(
        emulate_model(editor.finish(), case.samples, arithmetic, case.plugins)
    )
    return Detection(faults=[confirm_by_observation(fault), *predicted], baseline=baseline, residual=None)

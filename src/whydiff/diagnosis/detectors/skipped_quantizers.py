"""A target that is near the float model where the graph's quantizers should have taken it far from that."""

from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.formatting import format_number
from whydiff.records import Measurements


class SkippedQuantizers(Measurements):
    graph_error: float
    float_error: float

    def format_detail(self) -> str:
        return (
            "The target does not apply this quantizer as the graph defines it, so other runtimes will differ from it."
        )

    def format_proof(self) -> str:
        graph_error, float_error = format_number(self.graph_error), format_number(self.float_error)
        return f"the target is {graph_error} from the graph, and {float_error} from its float form."


def detect_skipped_quantizers(diagnosis: Diagnosis) -> Detection | None:
    """Quantizers define results, and are no rounding that a runtime may skip."""
    trial, faults, score = diagnosis.initial, diagnosis.prediction.faults, diagnosis.score(diagnosis.initial)
    if (
        {fault.cause for fault in faults} != {"quantization"}
        or not trial.target.is_real_runtime
        or not score.is_within_noise
    ):
        return reject("the target avoids no quantization fault")
    if (gap := diagnosis.baseline.compare(trial.outputs, diagnosis.prediction.emulated_outputs)).is_within_noise:
        return reject("the outputs are as emulated")
    measurements = SkippedQuantizers(graph_error=gap.error, float_error=score.error)
    nodes = tuple(name for fault in faults for name in fault.nodes)
    fault = Fault(cause="runtime-bug", measurements=measurements, nodes=nodes, blocks_repair=True)
    return Detection(faults=[confirm_by_observation(fault)], residual=None)

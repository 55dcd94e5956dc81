"""Export hazards that can exist while the file agrees with PyTorch on the samples."""

from __future__ import annotations

from whydiff.diagnosis.detectors.export.derived_inputs import perturb_inputs
from whydiff.diagnosis.detectors.export.faults import choose_tolerance, compare_with_file, create_fault, list_nodes
from whydiff.diagnosis.detectors.export.file_run import find_input_dependent_values
from whydiff.diagnosis.detectors.export.measurements import ConstantTensor, ExportMismatch, FrozenConversion
from whydiff.diagnosis.detectors.export.sketches import compute_sketch, estimate_error
from whydiff.diagnosis.state import Detection, Diagnosis, reject
from whydiff.emulator.interpreter import Interpreter
from whydiff.errors import TargetError
from whydiff.formatting import format_number
from whydiff.graph.ops import get_name
from whydiff.metrics.statistics import flatten_sequence
from whydiff.metrics.tolerance import MAX_MATCH_ERROR
from whydiff.tensors import Feeds


def check_training_mode(diagnosis: Diagnosis) -> Detection | None:
    """Notes that the user's own PyTorch outputs are not those that were compared."""
    program, feeds = diagnosis.case.reference.program, diagnosis.case.samples[0]
    if program is not None and program.is_training_compiled:
        note = "The .pt2 reference was exported in training mode, so its dropout or batch statistics are active. "
        return Detection(notes=[f"{note}Call eval() before torch.export.export."])
    if program is None or not (modules := program.list_training_modules()):
        return reject("no reference module is in training mode")
    try:
        error = _measure_max_error(program(feeds, modules), program(feeds))
        if error <= MAX_MATCH_ERROR:
            return reject("training mode does not change the outputs")
        effect = f"changes its outputs by {format_number(error)}"
    except TargetError:
        effect = "fails on these inputs"
    note = f"The PyTorch reference was in training mode, which {effect}. It was compared in eval mode. "
    return Detection(notes=[f"{note}Call eval() before you compare its outputs with the file's."])


def check_frozen_values(diagnosis: Diagnosis) -> Detection | None:
    """What tracing froze is correct on the traced input, so this compares on a derived one."""
    case, program = diagnosis.case, diagnosis.case.reference.program
    is_rejected = diagnosis.baseline.rejected_outputs is not None
    if program is None:
        return _note_constant_outputs(diagnosis) if is_rejected or case.model.producer_name == "pytorch" else None
    if is_rejected:
        return reject("the file differs from PyTorch on the samples already")
    feeds = perturb_inputs(case.samples[0])
    try:
        if _measure_max_error(Interpreter(case.plan, feeds).run(), program(feeds)) <= choose_tolerance(case, program):
            return reject("the file agrees with PyTorch on a derived input")
    except TargetError as error:
        return reject("%s", error)
    case.start_stage("Comparing with PyTorch on a derived input")
    faults = [
        create_fault(ExportMismatch(locations=((explanation.module,),), finding=explanation), list_nodes(difference))
        for difference, explanation in compare_with_file(diagnosis, program, feeds)
        if isinstance(explanation, ConstantTensor | FrozenConversion)
    ]
    return Detection(faults=faults) if faults else reject("no frozen value explains the derived input's difference")


def _note_constant_outputs(diagnosis: Diagnosis) -> Detection | None:
    graph, dependent = diagnosis.case.model.graph, find_input_dependent_values(diagnosis.case.model)
    names = [get_name(value) for value in graph.outputs if value not in dependent]
    if not names or not graph.inputs:
        return reject("every output depends on an input")
    note = f"These outputs depend on no input's values: {', '.join(names)}. "
    return Detection(notes=[f"{note}If they should, tracing froze them as constants."])


def _measure_max_error(actual: Feeds, expected: Feeds) -> float:
    pairs = ([flatten_sequence(side[name]) for side in (actual, expected)] for name in actual.keys() & expected.keys())
    # An output that could not be computed is an error message.
    return max((estimate_error(*map(compute_sketch, pair)) for pair in pairs if pair[0].dtype != object), default=0)

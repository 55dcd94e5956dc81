"""Turns the differences between PyTorch and the file into faults, with their modules and nodes."""

from __future__ import annotations

import time
from collections.abc import Collection

import onnx_ir as ir

from whydiff.analysis.case import Case
from whydiff.analysis.fault import Fault
from whydiff.diagnosis.confirmation import confirm_by_observation
from whydiff.diagnosis.detectors.export.alignment import Comparison
from whydiff.diagnosis.detectors.export.file_run import FileRun
from whydiff.diagnosis.detectors.export.hypotheses import Experiments, list_conversions
from whydiff.diagnosis.detectors.export.measurements import Explanation, ExportMismatch, ModuleDifference, format_module
from whydiff.diagnosis.detectors.export.scopes import map_scopes
from whydiff.diagnosis.detectors.export.search import Difference, find_differences
from whydiff.diagnosis.detectors.nondeterminism import find_random_outputs
from whydiff.diagnosis.state import Diagnosis
from whydiff.graph.constants import get_source_tensor
from whydiff.graph.ops import is_arithmetic, iterate_values
from whydiff.records import Measurements
from whydiff.targets.pytorch import Program
from whydiff.targets.pytorch_trace import Patches
from whydiff.tensors import Feeds

# Relative L2 errors up to which tensors are equal, by the narrowest type of the weights on either side.
# For fp32 this is 100 times its epsilon; for the others, a few times theirs.
TOLERANCES = {"float32": 1.2e-5, "float16": 3e-3, "bfloat16": 2.4e-2}
# Seconds for the search for differences, and for the experiments that explain them. Chosen for interactive use.
SEARCH_TIMEOUT, EXPERIMENT_TIMEOUT = 120, 30
# Differences. More than this suggests other weights throughout, so those with no explanation are one finding.
MAX_SEPARATE_FAULTS = 6


def locate_export_faults(diagnosis: Diagnosis, program: Program, sample: int, mismatch: Measurements) -> list[Fault]:
    diagnosis.case.start_stage("Comparing with PyTorch, module by module")
    findings = compare_with_file(diagnosis, program, diagnosis.case.samples[sample])
    groups: dict[tuple[type, tuple[str, ...]], tuple[Measurements, list[str]]] = {}
    for difference, explanation in findings:
        finding = (
            explanation if explanation and explanation.is_conclusive else _describe_difference(difference, explanation)
        )
        modules = (finding.module,) if isinstance(finding, Explanation) else finding.modules
        groups.setdefault((type(finding), modules), (finding, []))[1].extend(list_nodes(difference))
    unexplained = [key for key in groups if key[0] is ModuleDifference]
    faults = []
    if not groups or len(unexplained) > MAX_SEPARATE_FAULTS:
        nodes = [node for key in unexplained for node in groups.pop(key)[1]]
        locations = tuple(modules for _, modules in unexplained)
        faults.append(create_fault(ExportMismatch(locations=locations, mismatch=mismatch), nodes))
    return faults + [
        create_fault(ExportMismatch(locations=(modules,), finding=measurements, mismatch=mismatch), nodes)
        for (_, modules), (measurements, nodes) in groups.items()
    ]


def compare_with_file(
    diagnosis: Diagnosis, program: Program, feeds: Feeds
) -> list[tuple[Difference, Explanation | None]]:
    case = diagnosis.case
    file, random_outputs = FileRun(case.plan, feeds), find_random_outputs(diagnosis)
    comparison = Comparison(
        program=program,
        file=file,
        scopes=map_scopes(case.plan, program.modules),
        tolerance=choose_tolerance(case, program),
        output_names=[name for name in file.outputs if name not in random_outputs],
    )
    alignment = comparison.align(Patches())
    differences = find_differences(alignment, time.monotonic() + SEARCH_TIMEOUT) if alignment else []
    experiments = Experiments(comparison, time.monotonic() + EXPERIMENT_TIMEOUT)
    return [(difference, experiments.explain(difference)) for difference in differences]


def choose_tolerance(case: Case, program: Program) -> float:
    weights = (v for v in iterate_values(case.model.graph) if v.const_value is not None and not get_source_tensor(v))
    types = program.list_parameter_types() | {(value.dtype or ir.DataType.FLOAT).name.lower() for value in weights}
    return max(TOLERANCES.get(name, 0) for name in (*types, "float32"))


def create_fault(measurements: ExportMismatch, nodes: Collection[str]) -> Fault:
    fault = Fault(cause="export", measurements=measurements, nodes=tuple(dict.fromkeys(nodes)), blocks_repair=True)
    return confirm_by_observation(fault)


def list_nodes(difference: Difference) -> list[str]:
    """The nodes that compute the differing value, or else those that read it."""
    pair, file = difference.pair, difference.pair.alignment.comparison.file
    steps = [step for step in pair.steps if is_arithmetic(step.node)] or pair.steps
    if not steps and pair.value not in pair.alignment.matched_values and pair.value in file.producers:
        steps = [file.producers[pair.value]]
    readers = (s for s in file.consumers.get(pair.value, ()) if pair.alignment.matched_values.isdisjoint(s.outputs))
    return [step.name for step in steps or readers]


def _describe_difference(difference: Difference, inconclusive: Explanation | None) -> ModuleDifference:
    pair = difference.pair
    # Without submodules, as for a function, the root is no location.
    modules = pair.modules if pair.alignment.trace.returned_by else ()
    tensors = [pair.alignment.trace.tensors[index] for index in pair.tensor_slice[0]]
    consumer = None if pair.consumer is None else pair.alignment.trace.tensors[pair.consumer]
    # Most conditions are assertions. One is a candidate only where a side lacks operators, as after a while loop.
    conversions = (
        conversion
        for _, conversion in list_conversions(difference)
        if conversion.module in (modules or ("",)) and (conversion.condition is None or not (tensors and pair.steps))
    )
    return ModuleDifference(
        modules=modules,
        error=pair.error,
        actual_shape=pair.alignment.comparison.file.shapes[pair.value],
        expected_shape=pair.alignment.trace.tensors[pair.index].shape,
        expected_operators=tuple(tensor.operator for tensor in tensors),
        actual_operators=tuple(step.op for step in pair.steps),
        source_line=next((tensor.source_line for tensor in (*tensors, consumer) if tensor), ""),
        next_operator=f"{consumer.operator} in {format_module(consumer.module)}" if consumer else "",
        is_constant=pair.value not in pair.alignment.comparison.file.input_dependent,
        has_equal_inputs=len(modules) == 1 and pair.has_equal_inputs,
        scalar_arguments=tensors[0].scalar_arguments if tensors else (),
        conversion=next(conversions, None),
        inconclusive=inconclusive,
    )

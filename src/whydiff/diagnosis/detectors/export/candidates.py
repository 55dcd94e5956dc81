"""Proposes the ONNX values that may correspond to an unmatched PyTorch tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import onnx_ir as ir

from whydiff.diagnosis.detectors.export.alignment import Alignment
from whydiff.diagnosis.detectors.export.pairs import Pair
from whydiff.diagnosis.detectors.export.scopes import is_inside

# PyTorch runs per difference for pairs that no module boundary suggests. Enough for a decomposed norm or attention.
MAX_UNSCOPED_TRIALS = 24
# ONNX values of one shape that are tried in execution order, beside the nearest one. A linear layer has two.
MAX_LEADING_CANDIDATES = 2


def list_pairs(alignment: Alignment) -> Iterator[tuple[Pair, bool]]:
    """Candidates in PyTorch's execution order, and whether the graph's structure alone proves each."""
    file, tensors, outputs = alignment.comparison.file, alignment.trace.tensors, alignment.differing_outputs.values()
    indices, _ = alignment.slice_tensors(index for index, _ in outputs)
    reached = set().union(*alignment.slice_values(value for _, value in outputs))
    values = [value for value in file.shapes if value in reached]
    trial_counter = itertools.count()
    for index in indices:
        is_folded = _is_folded(alignment, index, indices)
        certain = [] if is_folded else _list_output_pairs(alignment, index, values)
        if certain and certain[0].has_equal_inputs and certain[0].is_confined_to(tensors[index].module):
            yield certain.pop(0), True
        shaped = [v for v in values if not is_folded and is_compatible(file.shapes[v], tensors[index].shape)]
        pairs = [Pair(alignment=alignment, index=index, value=v) for v in _rank_values(alignment, index, shaped)]
        for operand in tensors[index].operands:
            if alignment.matches[operand] and tensors[operand].depends_on_input:
                pairs += _list_operand_pairs(alignment, index, operand, values)
        pairs = [pair for pair in pairs if next(trial_counter) < MAX_UNSCOPED_TRIALS]
        # The fewest nodes first: in a model of repeated layers, a later layer's value can also lead to a match.
        pairs += _list_input_pairs(alignment, index, values)
        yield from ((pair, False) for pair in sorted(pairs, key=lambda pair: len(pair.steps)))
        yield from ((pair, True) for pair in certain)


def list_narrower_pairs(pair: Pair) -> Iterator[Pair]:
    """Pairs inside a pair that spans several modules: each module's result with each value of its shape."""
    alignment, file, indices = pair.alignment, pair.alignment.comparison.file, pair.tensor_slice[0]
    values = [value for value in file.shapes if value in pair.value_slice[0] and value in file.input_dependent]
    results = [i for i in indices[:-1] if i in alignment.trace.returned_by and not _is_folded(alignment, i, indices)]
    pairs = (
        Pair(alignment=alignment, index=index, value=value)
        for index in results
        for value in values
        if is_compatible(file.shapes[value], alignment.trace.tensors[index].shape)
        and len(file.shapes[value]) == len(alignment.trace.tensors[index].shape)
    )
    return itertools.islice(pairs, MAX_UNSCOPED_TRIALS if len(pair.modules) > 1 else 0)


def _list_output_pairs(alignment: Alignment, index: int, values: list[ir.Value]) -> list[Pair]:
    """Pairs a module's result with the first value that leaves its nodes, or an output with the file's."""
    file, scopes = alignment.comparison.file, alignment.comparison.scopes
    pairs, shape = [], alignment.trace.tensors[index].shape
    for module in alignment.trace.returned_by.get(index, ()):
        exits = (
            Pair(alignment=alignment, index=index, value=value)
            for value in values
            if file.shapes[value] == shape
            and value in file.producers
            and value not in alignment.matched_values
            and is_inside(scopes.get(file.producers[value], ""), module)
            and (
                value.is_graph_output()
                or any(not is_inside(scopes.get(s, module), module) for s in file.consumers[value])
            )
        )
        confined = [pair for pair in exits if pair.is_confined_to(module) and pair.has_equal_inputs]
        pairs += sorted(confined, key=lambda pair: pair.error)[:1]
    outputs = alignment.differing_outputs.values()
    return pairs + [Pair(alignment=alignment, index=index, value=value) for i, value in outputs if i == index]


def _list_input_pairs(alignment: Alignment, index: int, values: list[ir.Value]) -> list[Pair]:
    """Pairs a module's argument with the first value that enters its nodes."""
    file, scopes = alignment.comparison.file, alignment.comparison.scopes
    entries = (
        value
        for module in alignment.trace.received_by.get(index, ())
        for value in values
        if value in file.input_dependent
        and len(file.shapes[value]) == len(alignment.trace.tensors[index].shape)
        and not (value in file.producers and is_inside(scopes.get(file.producers[value], ""), module))
        and any(
            is_inside(scopes.get(step, ""), module) and alignment.matched_values.isdisjoint(step.outputs)
            for step in file.consumers.get(value, ())
        )
    )
    return [Pair(alignment=alignment, index=index, value=value) for value in itertools.islice(entries, 1)]


def _list_operand_pairs(alignment: Alignment, index: int, operand: int, values: list[ir.Value]) -> list[Pair]:
    """Tests whether the file feeds the operator `index` another tensor, as after an operator that PyTorch lacks."""
    file, shape = alignment.comparison.file, alignment.trace.tensors[operand].shape
    others = [
        value
        for value in values
        if file.shapes[value] == shape and value in file.input_dependent and value not in alignment.matches[operand]
    ]
    scopes, module = alignment.comparison.scopes, alignment.trace.tensors[index].module
    entries = (
        value for value in others if module and any(scopes.get(s) == module for s in file.consumers.get(value, ()))
    )
    ranked = dict.fromkeys([*_rank_values(alignment, operand, others), *itertools.islice(entries, 1)])
    return [Pair(alignment=alignment, index=operand, value=value, consumer=index) for value in ranked]


def _rank_values(alignment: Alignment, index: int, values: list[ir.Value]) -> list[ir.Value]:
    """The nearest value, then the first computed ones, the first matched one, and the first input-independent one."""
    file, matched = alignment.comparison.file, alignment.matched_values
    size = alignment.trace.tensors[index].summary.size
    values = sorted(values, key=lambda value: math.prod(file.shapes[value]) != size)
    dependent = [value for value in values if value in file.input_dependent]
    ranked = [
        *sorted(values, key=lambda value: alignment.measure_error(index, value))[:1],
        *[value for value in dependent if value not in matched][:MAX_LEADING_CANDIDATES],
        *[value for value in dependent if value in matched][:1],
        *[value for value in values if value not in file.input_dependent and value not in matched][:1],
    ]
    return list(dict.fromkeys(ranked))


def _is_folded(alignment: Alignment, index: int, indices: list[int]) -> bool:
    """Whether the tensor feeds a batch normalization that the exporter merged into the tensor's operator."""
    comparison, tensors = alignment.comparison, alignment.trace.tensors
    norms = {tensors[i].module for i in indices if index in tensors[i].operands and "batch_norm" in tensors[i].operator}
    steps = (step for step in comparison.file.plan.steps.values() if step.op == "BatchNormalization")
    return bool(norms) and not any(step not in comparison.scopes or comparison.scopes[step] in norms for step in steps)


def is_compatible(actual: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether a tensor of shape `actual` has the size of `expected`, or is no scalar and broadcasts to it."""
    if math.prod(actual) in (1, math.prod(expected)):
        return math.prod(actual) == math.prod(expected)
    return len(actual) == len(expected) and all(a in (1, e) for a, e in zip(actual, expected, strict=True))

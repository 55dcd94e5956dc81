"""Finds each difference in turn: PyTorch continues from the file's value, and must then agree with the file again."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from whydiff.diagnosis.detectors.export.alignment import Alignment
from whydiff.diagnosis.detectors.export.candidates import is_compatible, list_narrower_pairs, list_pairs
from whydiff.diagnosis.detectors.export.file_run import collect_reachable
from whydiff.diagnosis.detectors.export.pairs import Pair
from whydiff.diagnosis.detectors.export.sketches import estimate_error
from whydiff.records import Record


class Difference(Record):
    pair: Pair
    # An ONNX value that PyTorch reproduces only once this difference is removed.
    witness: ir.Value


def find_differences(alignment: Alignment, deadline: float) -> list[Difference]:
    """Past `deadline`, a time.monotonic() value, the rest of the model is one difference for each output."""
    differences = []
    while alignment.differing_outputs:
        difference, alignment = _isolate_difference(alignment, deadline)
        if not difference.pair.is_propagated:
            differences.append(difference)
    return differences


def _isolate_difference(alignment: Alignment, deadline: float) -> tuple[Difference, Alignment]:
    if found := _test_pairs(list_pairs(alignment), deadline):
        return _test_pairs(((pair, False) for pair in list_narrower_pairs(found[0].pair)), deadline) or found
    name, (index, value) = min(alignment.differing_outputs.items(), key=lambda item: item[1][0])
    pair = Pair(alignment=alignment, index=index, value=value)
    return Difference(pair=pair, witness=value), alignment.exclude_output(name)


def _test_pairs(pairs: Iterator[tuple[Pair, bool]], deadline: float) -> tuple[Difference, Alignment] | None:
    for pair, is_certain in itertools.takewhile(lambda _: time.monotonic() < deadline, pairs):
        if (patched := _apply_patch(pair)) is None:
            continue
        witness, is_unmatched = _find_witness(pair, patched), pair.value in pair.value_slice[0]
        if witness or (is_certain and is_unmatched and pair.value in patched.matched_values):
            is_computed = is_unmatched and pair.value in patched.comparison.file.input_dependent
            return Difference(pair=pair, witness=pair.value if is_computed else witness or pair.value), patched
    return None


def _apply_patch(pair: Pair) -> Alignment | None:
    alignment, patches = pair.alignment, pair.alignment.patches
    array, shape = alignment.comparison.file.read_tensor(pair.value), alignment.trace.tensors[pair.index].shape
    if array.size == math.prod(shape):
        array = array.reshape(shape)
    elif is_compatible(array.shape, shape):
        array = np.broadcast_to(array, shape)
    if (pair.consumer is None and pair.index in patches.results) or (pair.consumer, pair.index) in patches.operands:
        return None
    if pair.consumer is None:
        return alignment.comparison.align(replace(patches, results={**patches.results, pair.index: array}))
    return alignment.comparison.align(
        replace(patches, operands={**patches.operands, (pair.consumer, pair.index): array})
    )


def _find_witness(pair: Pair, patched: Alignment) -> ir.Value | None:
    """A value that the file computes from `pair.value`, and that PyTorch computes only in `patched`."""
    comparison, file = patched.comparison, patched.comparison.file
    for name, (_, output) in pair.alignment.differing_outputs.items():
        if name not in patched.differing_outputs and pair.consumer is None:
            return output
    gained = collect_reachable([pair.value], file.list_results) & patched.matched_values - pair.alignment.matched_values
    if pair.consumer is not None:
        gained &= set().union(*patched.matches[pair.consumer : pair.consumer + 1])
    sketch = file.get_sketch(pair.value)
    changed = (
        v for v in file.shapes if v in gained and estimate_error(file.get_sketch(v), sketch) > comparison.tolerance
    )
    return next(changed, None)

"""Mistakes in reading outputs. Each is undone on the actual outputs, which costs no pass over the model."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from whydiff.diagnosis.detectors.harness import buffers
from whydiff.diagnosis.detectors.harness.mistake import Mistake
from whydiff.metrics.deviation import measure_error
from whydiff.metrics.formats import BF16
from whydiff.metrics.statistics import is_float_array
from whydiff.records import MistakeKind
from whydiff.tensors.spec import Array, Feeds

# Elements of each output that are compared to match it with another. The match is then verified on all of them.
MATCH_SAMPLE_SIZE = 4096

# The kind, a description, the tensor as the model produced it, and a runtime bug with the same effect.
Restoration = tuple[MistakeKind, str, Array | None, str | None]


def generate_output_mistakes(actual: Feeds, expected: Feeds, names: Sequence[str]) -> Iterator[Mistake]:
    """For each kind that applies to all outputs in `names`, its best fit to each."""
    yield from _match_permutation(actual, expected, names)
    best: dict[MistakeKind, dict[str, tuple[float, str, Array, str | None]]] = {}
    for name in names:
        for kind, detail, restored, alternative in _generate_restorations(actual[name], expected[name]):
            if restored is not None:
                error, fits = measure_error(restored, expected[name]), best.setdefault(kind, {})
                if name not in fits or error < fits[name][0]:
                    fits[name] = error, detail, restored, alternative
    for kind, fits in best.items():
        if len(fits) == len(names):
            # One output without an alternative explanation is enough.
            name = min(names, key=lambda name: fits[name][3] is not None)
            _, detail, _, alternative = fits[name]
            tensors = {other: fit[2] for other, fit in fits.items()}
            yield Mistake(kind, f"The output {name} {detail}", tensors, "output", alternative=alternative)


def _match_permutation(actual: Feeds, expected: Feeds, names: Sequence[str]) -> Iterator[Mistake]:
    def select_values(array: Array) -> Array:
        return array.reshape(-1)[:: array.size // MATCH_SAMPLE_SIZE | 1]

    actual_values, expected_values = ({n: select_values(side[n]) for n in names} for side in (actual, expected))
    pairs = [(a, b) for a in names for b in names if a != b and actual[a].size == expected[b].size]
    sources: dict[str, str] = {}
    for name, source in sorted(pairs, key=lambda pair: measure_error(actual_values[pair[0]], expected_values[pair[1]])):
        if name not in sources and source not in sources.values():
            sources[name] = source
    if len(sources) == len(names):
        bindings = ", ".join(f"{name} holds {sources[name]}" for name in names)
        detail = f"{' and '.join(names)} are swapped" if len(names) == 2 else f"are permuted: {bindings}"
        tensors = {source: actual[name].reshape(expected[source].shape) for name, source in sources.items()}
        yield Mistake("swapped-outputs", f"The outputs {detail}", tensors, "output")


def _invert_activations(actual: Array, expected: Array) -> Iterator[Restoration]:
    if not is_float_array(expected) or not actual.ndim or not 0 < actual.min() < actual.max() < 1:
        return
    logs = np.log(actual.astype(np.float64))
    logits = logs - np.log1p(-actual.astype(np.float64))
    yield "extra-activation", "has a Sigmoid applied to it after the model", logits.astype(np.float32), None
    for axis in range(actual.ndim):
        if np.allclose(actual.sum(axis, dtype=np.float64), 1, atol=BF16.epsilon):
            # Softmax loses each row's offset.
            restored = (logs - (logs - expected).mean(axis, keepdims=True)).astype(np.float32)
            yield "extra-activation", f"has a Softmax on axis {axis} applied to it after the model", restored, None


def _generate_restorations(actual: Array, expected: Array) -> Iterator[Restoration]:
    if actual.shape == expected.shape:
        yield from _invert_activations(actual, expected)
        if not actual.any():
            detail = "is all zeros, as if it were read before the run had finished or never copied"
            alternative = None if is_float_array(expected) else "any error that leaves only the class 0, such as NaN"
            yield "zeroed-buffer", detail, expected, alternative
            return
        yield from _generate_rearrangements(actual, expected)
    elif expected.ndim >= 3 and actual.shape == np.moveaxis(expected, 1, -1).shape:
        yield "layout", "is saved channels last", np.moveaxis(actual, -1, 1), None
    elif expected.ndim >= 3 and actual.shape == np.moveaxis(expected, -1, 1).shape:
        yield "layout", "is saved channels first", np.moveaxis(actual, 1, -1), None
    elif actual.ndim and expected.ndim and actual.shape[1:] == expected.shape[1:] and len(actual) < len(expected):
        yield "batch", f"has only {len(actual)} of {len(expected)} batch items", _append_tail(actual, expected), None
    yield from _generate_reinterpretations(actual, expected)


def _generate_rearrangements(actual: Array, expected: Array) -> Iterator[Restoration]:
    """Mistakes that move or drop elements. Applied to positions from 1, they give the source of each element."""
    positions = np.arange(1, actual.size + 1, dtype=np.min_scalar_type(actual.size)).reshape(actual.shape)
    restore: Callable[[Array], Array | None] = functools.partial(_scatter_to_sources, actual, expected)
    for order, sources in buffers.generate_layouts(positions):
        yield "layout", f"is laid out {order}", restore(sources), None
    for rest, sources in buffers.generate_partial_batches(positions):
        yield "batch", f"is read back only for the first item of the batch, and {rest}", restore(sources), None
    is_nonzero = actual.reshape(-1) != 0
    if tail_size := int(np.argmax(is_nonzero[::-1])):
        # The copied part may itself end in zeros.
        last = actual.size - tail_size
        counts = sorted(actual.size // divisor for divisor in buffers.SIZE_DIVISORS)
        count = next((n for n in counts if n >= last and not expected.reshape(-1)[last:n].any()), last)
        detail = f"is truncated: {buffers.describe_truncation(count, actual.size)}"
        restored = _append_tail(actual.reshape(-1)[:count], expected)
        yield "truncated-buffer", detail, restored, buffers.describe_skipped_tail(count, actual.size)
    for width in dict.fromkeys(int(np.prod(actual.shape[-rank:])) for rank in range(1, min(actual.ndim, 3))):
        gap = int(np.argmax(is_nonzero[width:])) if width < actual.size else 0
        for pitch in dict.fromkeys([*buffers.list_pitches(width), width + gap]):
            for written, read in [(pitch, width)] * (0 < pitch - width <= gap) + [(width, pitch)] * bool(tail_size):
                # Beyond twice the width, little more than the first row would be left to verify.
                if written != read and max(written, read) * 2 <= actual.size and read <= 2 * width:
                    detail = f"is written with a row pitch of {written} elements, but read with one of {read}"
                    yield "row-pitch", detail, restore(buffers.change_pitch(positions, written, read)), None


def _scatter_to_sources(actual: Array, expected: Array, sources: Array) -> Array | None:
    """None unless the elements without a source are zero, and those with the same source are equal."""
    restored = np.concatenate([np.zeros(1, actual.dtype), expected.reshape(-1).astype(actual.dtype)])
    restored[sources], restored[0] = actual, 0
    is_consistent = np.all((restored[sources] == actual) | ((actual != actual) & (sources > 0)))
    return restored[1:].reshape(expected.shape) if is_consistent else None


def _generate_reinterpretations(actual: Array, expected: Array) -> Iterator[Restoration]:
    # A harness may have converted the misread values to a wider type since.
    narrower = (t for t in (*buffers.FLOAT_DTYPES, *buffers.INTEGER_DTYPES) if t.itemsize < actual.itemsize)
    for read in (actual.dtype, *narrower):
        values = np.ascontiguousarray(actual.astype(read)).reshape(-1)
        if not np.all((values.astype(actual.dtype) == actual.reshape(-1)) | (values != values)):
            continue
        for written in dict.fromkeys((expected.dtype, *buffers.FLOAT_DTYPES, *buffers.INTEGER_DTYPES)):
            count = min(expected.size, values.nbytes // written.itemsize)
            head = values.view(np.uint8)[: count * written.itemsize].view(written)
            # Zeros are zeros in every type.
            if written != read and head.any():
                yield "dtype", f"holds {written} but is read as {read}", _append_tail(head, expected), None


def _append_tail(head: Array, expected: Array) -> Array:
    """`head`, completed with the values of `expected` that were never read."""
    tail = expected.reshape(-1)[head.size :].astype(head.dtype)
    return np.concatenate([head.reshape(-1), tail]).reshape(expected.shape)

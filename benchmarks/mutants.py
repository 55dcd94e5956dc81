"""Faults to add to a healthy output, each scaled to a multiple of the true rounding noise where it acts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

from whydiff.diagnosis import driver

# Multiples of the true rounding noise.
FAULT_SIZE = 5


def compute_rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))


def create_diffuse_patterns(expected: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    scale = compute_rms(expected)
    return {
        "gain": expected,
        "offset": np.ones_like(expected),
        "white noise": rng.normal(size=expected.shape),
        "gain per channel": expected * rng.normal(size=expected.shape[-1]),
        "saturation": scale * np.tanh(expected / scale) - expected,
        "leak from the neighbour": np.roll(expected, 1, -1) - expected,
        "leak from another sample": np.flip(expected, 0) - expected if len(expected) > 1 else np.flip(expected, 1),
    }


def mutate_graph(model: onnx.ModelProto, kind: str, rng: np.random.Generator) -> onnx.ModelProto:
    """Perturbs one weight or bias tensor by about 1%."""
    mutant = onnx.ModelProto.FromString(model.SerializeToString())
    floats = [tensor for tensor in mutant.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    candidates = [tensor for tensor in floats if (len(tensor.dims) == 1) == (kind == "inner bias") and tensor.dims]
    if not candidates:
        return mutant
    tensor = candidates[rng.integers(len(candidates))]
    array = numpy_helper.to_array(tensor).copy()
    if kind == "inner channel":
        array[rng.integers(len(array), size=max(1, len(array) // 8))] *= 1.05
    else:
        array += 0.01 * (compute_rms(array) or 1.0) * rng.normal(size=array.shape).astype(np.float32)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return mutant


def generate_faults(
    model: onnx.ModelProto,
    run_model: Callable[[onnx.ModelProto], np.ndarray],
    expected: np.ndarray,
    noise: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[str, np.ndarray]]:
    """`noise` is the healthy target's residual. Yields each kind of fault, and what it adds to the output."""
    patterns = create_diffuse_patterns(expected, rng)
    for kind in ("inner weights", "inner bias", "inner channel"):
        patterns[kind] = run_model(mutate_graph(model, kind, rng)) - expected
    for kind, pattern in patterns.items():
        if compute_rms(pattern) > 1e-6 * compute_rms(expected):
            yield kind, pattern * FAULT_SIZE * compute_rms(noise) / compute_rms(pattern)

    position = tuple(rng.integers(expected.shape))
    row, column = np.s_[*position[:-1], :], np.s_[..., position[-1]]
    slices = {
        "noise in a row": (row, patterns["white noise"]),
        "gain of a row": (row, expected),
        "noise in a column": (column, patterns["white noise"]),
        "offset of the last column": (np.s_[..., -1], patterns["offset"]),
        "gain of a channel": (np.s_[:, position[1]], expected),
    }
    for kind, (index, pattern) in slices.items():
        if expected[index].size >= 32 and pattern[index].any():
            fault = np.zeros(expected.shape)
            fault[index] = pattern[index] * FAULT_SIZE * compute_rms(noise[index]) / compute_rms(pattern[index])
            yield kind, fault

    # The noise of single elements is the largest error in the healthy output.
    tile = tuple(slice(start, start + 2) for start in position)
    largest = np.unravel_index(np.abs(expected).argmax(), expected.shape)
    for kind, index in {"one element": position, "the largest element": largest, "one tile": tile}.items():
        fault = np.zeros(expected.shape)
        fault[index] = FAULT_SIZE * np.abs(noise).max()
        yield kind, fault


def skip_harness_search() -> AbstractContextManager:
    """The search takes hundreds of passes, and only decides the cause of a verdict that already fails."""
    detectors = tuple(detector for detector in driver.DETECTORS if detector is not driver.detect_harness_mistake)
    return mock.patch.object(driver, "DETECTORS", detectors)

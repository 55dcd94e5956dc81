"""What an engine's inspector shows: which nodes it fused, and the tensors between its layers."""

import collections
import math

import numpy as np

from whydiff.diagnosis.localization.bisection import MAX_NAMED_SUBGRAPH, Bisection, FaultySubgraph
from whydiff.diagnosis.localization.replay import UNEXPLAINED_MARGIN
from whydiff.diagnosis.state import Diagnosis, Trial
from whydiff.emulator.interpreter import compute_tensors
from whydiff.emulator.kernels import upcast_to_fp32
from whydiff.errors import TargetError
from whydiff.graph.ops import get_name
from whydiff.metrics.deviation import get_max_error, measure_error
from whydiff.metrics.formats import MIN_EXTREME_MAGNITUDE
from whydiff.metrics.limits import NOISE_MARGIN
from whydiff.tensors.spec import Array

# Each layer's name, and the nodes in it.
Layers = list[tuple[str, tuple[str, ...]]]


def inspect_layers(
    diagnosis: Diagnosis, trial: Trial, bisection: Bisection, subgraphs: list[FaultySubgraph]
) -> tuple[Layers, list[FaultySubgraph]]:
    """The engine's layers. Where exposing tensors masks every fault, those between its layers replace `subgraphs`."""
    if not trial.target.supports_inspection:
        return [], subgraphs
    diagnosis.case.progress(f"Inspecting the engine on {trial.target.name}", None)
    try:
        run = trial.target.run(trial.model, [bisection.feeds], inspect=True)
    except TargetError:
        return [], subgraphs
    steps, noise_floor = bisection.plan.steps, diagnosis.baseline.noise_floors[bisection.sample]
    layers = [(layer.name, tuple(name for name in layer.nodes if name in steps)) for layer in run.layers]
    expected_outputs = diagnosis.baseline.fp32_outputs[bisection.sample]
    if any(subgraph.is_minimal for subgraph in subgraphs) or noise_floor.is_within_noise(
        run.outputs[0], expected_outputs
    ):
        return layers, subgraphs
    outputs = {node: [get_name(value) for value in steps[node].outputs] for _, nodes in layers for node in nodes}
    sizes = {array.size * np.float32().nbytes for array in run.internals.values()}
    names = [n for names in outputs.values() for n in names if diagnosis.prediction.statistics.sizes.get(n) in sizes]
    expected = compute_tensors(bisection.plan, bisection.feeds, dict.fromkeys(names))
    limit = UNEXPLAINED_MARGIN * NOISE_MARGIN * max(noise_floor.min_noise_floor, get_max_error(noise_floor.floors))
    layer_counts = collections.Counter(node for _, nodes in layers for node in nodes)
    for layer, (_, nodes) in zip(run.layers, layers, strict=True):
        candidates = [expected[name] for node in nodes for name in outputs[node] if name in expected]
        errors = [_measure_nearest(run.internals[name], candidates) for name in layer.outputs if name in run.internals]
        # A layer may also write partial results, which match no tensor. So it is wrong only if all its tensors are,
        # and the last of its nodes is among those compared.
        if errors and nodes and outputs[nodes[-1]][0] in expected and limit < min(errors) < math.inf:
            if all(layer_counts[node] == 1 for node in nodes):
                return layers, [
                    FaultySubgraph(nodes=nodes, error=min(errors), is_minimal=len(nodes) <= MAX_NAMED_SUBGRAPH)
                ]
    return layers, subgraphs


def _measure_nearest(internal: Array, candidates: list[Array]) -> float:
    """The engine has its own layouts, so the values are compared in sorted order. Infinite with nothing to compare."""
    actual = np.sort(upcast_to_fp32(internal), axis=None)
    errors = (measure_error(actual, np.sort(array, axis=None)) for array in candidates if array.size == actual.size)
    return min((min(error, MIN_EXTREME_MAGNITUDE) for error in errors), default=math.inf)

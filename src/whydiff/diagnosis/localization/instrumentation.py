"""Choosing the tensors to expose inside a subgraph that is wrong.

The fault is in one kernel, or in a fusion of several nodes, and then exposing a tensor between those may remove it.
A large subgraph is cut at a few points. In a small one, the choice best separates all such faults.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from whydiff import search
from whydiff.graph.ops import get_operands

# Inner tensors. Up to this many, every candidate fault is enumerated.
MAX_ENUMERATED_TENSORS = 40
# Nodes in a candidate fusion, and candidates kept per length.
MAX_CHAIN_LENGTH = 16
MAX_CHAIN_COUNT = 200
# Prior weights, fitted on planted faults: of exposing a tensor with several consumers or one that was a barrier, and
# of a fusion per inner tensor that escapes it, per doubling of its length, and where it spans the whole subgraph.
SHARED_TENSOR_RISK, BARRIER_RISK = 0.2, 3
ESCAPE_WEIGHT, LENGTH_EXPONENT, WHOLE_SUBGRAPH_WEIGHT = 0.3, 0.8, 1e-3


def choose_exposed_tensors(
    nodes: Sequence[ir.Node], inner: Sequence[ir.Value], fusion_barriers: Sequence[Collection[ir.Value]]
) -> list[ir.Value] | None:
    """Some of the `inner` tensors, given the fusion barriers so far. Empty if the subgraph cannot be any smaller.

    None where there is no choice left to try.
    """
    if len(inner) <= MAX_ENUMERATED_TENSORS and len(nodes) <= 4 * MAX_ENUMERATED_TENSORS:
        faults = _FaultCandidates(nodes, inner, fusion_barriers)
        mask = search.find_cheapest_subset(len(inner), faults.estimate_uncertainty)
        return [value for bit, value in enumerate(inner) if mask >> bit & 1]
    choices = (_choose_cuts(nodes, inner, windows, fusion_barriers) for windows in search.generate_windows(len(inner)))
    return next(
        (
            exposed
            for exposed in choices
            if exposed and not any(set(exposed) >= set(barrier) for barrier in fusion_barriers)
        ),
        None,
    )


def _choose_cuts(
    nodes: Sequence[ir.Node],
    inner: Sequence[ir.Value],
    windows: list[range],
    fusion_barriers: Sequence[Collection[ir.Value]],
) -> list[ir.Value]:
    """Every tensor that is alive at one index in each window, so that no subgraph reaches past the one before it.

    The index is the one least likely to be inside a fusion. A tensor with several consumers seldom is.
    """
    produced_at = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    consumed = {value: index for index, node in enumerate(nodes) for value in get_operands(node)}
    starts, ends = (np.array([index[value] for value in inner]) for index in (produced_at, consumed))
    barrier_tensors = {value for barrier in fusion_barriers for value in barrier}
    risks = np.array(
        [
            (1.0 if len(v.consumers()) == 1 else SHARED_TENSOR_RISK) + BARRIER_RISK * (v in barrier_tensors)
            for v in inner
        ]
    )
    is_exposed = np.zeros(len(inner), bool)
    for window in windows:
        indices = sorted(window, key=lambda index: abs(index - window[len(window) // 2]))
        is_exposed |= min(
            ((starts <= starts[p]) & (starts[p] < ends) for p in indices), key=lambda alive: risks[alive].sum()
        )
    return list(itertools.compress(inner, is_exposed))


class _FaultCandidates:
    """The faults that the fusion barriers so far leave possible. Sets of nodes and of inner tensors are bit masks."""

    def __init__(
        self, nodes: Sequence[ir.Node], inner: Sequence[ir.Value], fusion_barriers: Sequence[Collection[ir.Value]]
    ):
        bits = {value: 1 << index for index, value in enumerate(inner)}
        producers = {value: index for index, node in enumerate(nodes) for value in node.outputs}
        # For each node: the nodes that it reads, and through which tensor. That is 0 where it cannot be exposed.
        self._edges = [
            [(producers[v], bits.get(v, 0)) for v in set(get_operands(node)) if v in producers] for node in nodes
        ]
        self._consumers = [
            {n for n, edges in enumerate(self._edges) if producer in dict(edges)} for producer in range(len(nodes))
        ]
        barrier_masks = [sum(bits.get(value, 0) for value in barrier) for barrier in fusion_barriers]
        weights: dict[tuple[int, int], float] = defaultdict(float)
        for members, weight in self._generate_candidates():
            inner_mask = self._get_inner_tensors(members)
            if all(inner_mask & barrier for barrier in barrier_masks):
                weights[max(members), inner_mask] += weight
        self._faults = [(last, inner_mask, weight) for (last, inner_mask), weight in weights.items()]
        self._total = sum(weights.values()) or 1.0

    def _generate_candidates(self) -> Iterator[tuple[Collection[int], float]]:
        """Single nodes, short chains, all that leads to a node from some point on, and the whole subgraph."""
        count = len(self._edges)
        chains: list[tuple[int, ...]] = [(node,) for node in range(count)]
        for _ in range(MAX_CHAIN_LENGTH):
            yield from ((chain, self._get_weight(chain)) for chain in chains)
            chains = [(producer, *chain) for chain in chains for producer in {m for m, _ in self._edges[chain[0]]}]
            chains = sorted(chains, key=self._get_weight, reverse=True)[:MAX_CHAIN_COUNT]
        for last in range(count):
            members, consumed = {last}, {producer for producer, _ in self._edges[last]}
            while consumed:
                members.add(first := max(consumed))
                consumed = (consumed | {producer for producer, _ in self._edges[first]}) - members
                if len(members) > 2 and (count <= MAX_ENUMERATED_TENSORS // 2 or len(members) % 4 == 0):
                    yield set(members), self._get_weight(members) / 2
        whole = set(range(count))
        # With these, no node at an end is named until a probe has shown that the fault needs it.
        ends = [node for node in whole if count > 1 and not (self._edges[node] and self._consumers[node])]
        yield from ((members, WHOLE_SUBGRAPH_WEIGHT) for members in (whole, *(whole - {node} for node in ends)))

    def _get_weight(self, members: Collection[int]) -> float:
        """Short fusions are likelier, and so are those that hold every consumer of their inner tensors."""
        last = max(members)
        escaping = sum(not self._consumers[node].issubset(members) for node in members if node != last)
        return ESCAPE_WEIGHT**escaping / max(len(members) - 1, 1) ** LENGTH_EXPONENT

    def _get_inner_tensors(self, members: Collection[int]) -> int:
        return sum({bit for node in members for producer, bit in self._edges[node] if producer in members})

    def estimate_uncertainty(self, exposed: int) -> float:
        """What is left to find out after exposing these, on average: which fault it is, and which nodes are sound."""
        count = len(self._edges)
        if not exposed:
            return math.log(count) / 2
        ancestors, ends = [], [True] * count
        for node, edges in enumerate(self._edges):
            ancestors.append(1 << node)
            for producer, bit in edges:
                ends[producer] = False
                ancestors[node] |= 0 if bit & exposed else ancestors[producer]
        # For each node: the subgraph that would be found wrong if the error originated there.
        subgraph = [ancestors[node] * ends[node] for node in range(count)]
        for node in reversed(range(count)):
            for producer, bit in self._edges[node]:
                subgraph[producer] |= ancestors[producer] if bit & exposed else subgraph[node]
        outcomes: dict[int, float] = defaultdict(float)
        for last, inner_mask, weight in self._faults:
            outcomes[0 if inner_mask & exposed else subgraph[last]] += weight / self._total
        return sum(p * math.log(p * (seen.bit_count() or count) ** 0.5) for seen, p in outcomes.items())

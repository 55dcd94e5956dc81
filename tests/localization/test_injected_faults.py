"""Faults injected at random. WHYDIFF_SEEDS=300 with `pytest -s` gives the figures."""

import collections
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from planting import HAZARD_CAUSES, Fault, create_case, generate_model, list_findings, miscompile, run

from whydiff.diagnosis.driver import diagnose
from whydiff.repair.fixing import fix_model

SEEDS = int(os.environ.get("WHYDIFF_SEEDS", 0))
SCENARIOS = (
    [],
    ["kernel"],
    ["fusion"],
    ["every kernel"],
    ["every fusion"],
    ["kernel", "fusion", "fusion"],
    ["rounding"],
    ["rounding", "kernel", "fusion"],
    ["rounding", "rounding"],
)


def list_chains(model, length):
    """Runs of nodes of which each is the only consumer of the one before, as compilers fuse them."""
    nodes = [node for node in model.graph.node if node.op_type not in ("Shape", "Identity")]
    consumers = collections.defaultdict(list)
    for node in nodes:
        for name in node.input:
            consumers[name].append(node)
    chains = [[node] for node in nodes]
    for _ in range(length - 1):
        chains = [c + after for c in chains if len(c[-1].output) == len(after := consumers[c[-1].output[0]]) == 1]
    return chains


def measure_relative_error(actual, expected):
    return max(np.linalg.norm(actual[name] - expected[name]) / np.linalg.norm(expected[name]) for name in expected)


def sample_faults(rng, model, feeds, kind, excluded_nodes, min_error, lengths=(2, 2, 2, 3, 3, 4)):
    """Faults that move the model's output by more than `min_error`, outside `excluded_nodes`."""
    expected = run(model, feeds)
    for _ in range(200):
        length = 1 if "kernel" in kind else rng.choice(lengths)
        if not (
            candidates := [
                chain for chain in list_chains(model, length) if excluded_nodes.isdisjoint(n.name for n in chain)
            ]
        ):
            continue
        chosen = [candidates[rng.integers(len(candidates))]]
        if "every" in kind:
            same_pattern = [c for c in candidates if [n.op_type for n in c] == [n.op_type for n in chosen[0]]]
            chosen = [c for i, c in enumerate(same_pattern) if not any(c[0] in other for other in same_pattern[:i])]
        parameters = (
            rng.choice(["scale", "offset", "clip", "sinusoid"]),
            (10 * min_error) ** rng.random(),
            rng.random() < 0.5,
        )
        faults = [Fault(tuple(node.name for node in chain), *parameters) for chain in chosen]
        if min_error < measure_relative_error(run(miscompile(model, faults), feeds), expected) < 10:
            return faults
    raise AssertionError("No sampled fault changes the output by more than min_error.")


def run_scenario(seed, max_node_count):
    """The number of injected faults, the missed causes and the false positives."""
    rng, scenario = np.random.default_rng(seed), SCENARIOS[seed % len(SCENARIOS)]
    is_fp16 = "rounding" in scenario or rng.random() < 0.4
    hazards = [list(HAZARD_CAUSES)[rng.integers(len(HAZARD_CAUSES))] for kind in scenario if kind == "rounding"]
    model, feeds, hazard_nodes = generate_model(seed, int(30 * (max_node_count / 30) ** rng.random()), hazards)
    expected_faults = [(HAZARD_CAUSES[hazard], nodes) for hazard, nodes in zip(hazards, hazard_nodes, strict=True)]
    faults = []
    for kind in (kind for kind in scenario if kind != "rounding"):
        excluded_nodes = {name for _, nodes in expected_faults for name in nodes}
        faults += (
            new := sample_faults(
                rng, model, feeds, kind, excluded_nodes, 0.02 if is_fp16 else 2e-4, lengths=(2, 2, 2, 3, 3, 4, 5, 7)
            )
        )
        expected_faults.append(({"runtime-bug"}, {name for fault in new for name in fault.chain}))
    case = create_case(model, feeds, faults, "fp16" if is_fp16 else None)
    findings = list_findings(diagnose(case))
    missed = [
        min(c) for c, nodes in expected_faults if not any(f.cause in c and nodes & set(f.nodes) for f in findings)
    ]
    false_positives = [
        f.headline
        for f in findings
        if not set(f.nodes) <= {name for causes, nodes in expected_faults if f.cause in causes for name in nodes}
        or not (f.nodes or (expected_faults and f.cause == "unexplained"))
    ]
    reported_nodes = {name for f in findings for name in f.nodes}
    repeats = f"{sum(not reported_nodes.isdisjoint(fault.chain) for fault in faults)} of {len(faults)} locations"
    builds = case.target.cost.builds
    print(
        seed,
        scenario,
        "fp16" * is_fp16,
        len(model.graph.node),
        f"nodes, {builds} builds, {repeats}",
        missed,
        false_positives,
    )
    return len(expected_faults), missed, false_positives


def test_injected_faults_are_found_without_false_positives():
    results = [run_scenario(seed, 1000 if SEEDS else 120) for seed in range(SEEDS or 2 * len(SCENARIOS))]
    injected, missed = sum(result[0] for result in results), sum(len(result[1]) for result in results)
    print(f"found {injected - missed} of {injected}")
    assert [false_positives for _, _, false_positives in results if false_positives] == []
    assert missed <= 0.02 * injected


@pytest.mark.parametrize("seed", range(SEEDS // 5 or 2))
def test_a_fusion_bug_in_a_large_graph_is_fixed_within_twelve_builds(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model, feeds, _ = generate_model(seed, rng.integers(400, 1200 if SEEDS else 450))
    faults = sample_faults(rng, model, feeds, "fusion", set(), min_error=1e-3)
    case = create_case(model, feeds, faults)
    diagnosis = diagnose(case)
    result = fix_model(diagnosis, tmp_path / "fixed.onnx")
    print(f"fusion of {len(faults[0].chain)} in {len(model.graph.node)} nodes: {case.target.cost.builds} builds")
    assert [fault.region for fault in diagnosis.confirmed_faults] == [set(faults[0].chain)]
    assert len(result.repair.trial.model.graph.outputs) == 2
    assert result.passed and case.target.cost.builds <= 12
    onnx.checker.check_model(result.path, full_check=True)
    fixed = miscompile(ir.to_proto(ir.load(result.path)), faults)
    assert measure_relative_error(run(fixed, feeds), run(model, feeds)) < 1e-4

"""Faults of 5 times the true noise, added to recorded engine outputs. `pytest -s` prints the detection rate."""

import os
from pathlib import Path

import numpy as np
import onnx
from engine.catalogue import ENTRIES
from planting import run

import whydiff

SEED_COUNT = int(os.environ.get("WHYDIFF_SEEDS", 1))
MIN_DETECTION_RATE = 0.95


def test_faults_in_real_engine_noise_are_reported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.mutants import generate_faults, skip_harness_search

    recorded, planted_count, missed = np.load(Path(__file__).with_name("recorded.npz")), 0, []
    for name, entry in ((name, entry) for name, entry in ENTRIES.items() if not entry.cause):
        path = entry.save(tmp_path)
        model, options, healthy = onnx.load(path), entry.options(path), recorded[name].astype(np.float32)
        feeds = dict(np.load(options["inputs"]))

        def run_model(model, feeds=feeds):
            return next(iter(run(model, feeds).values()))

        expected = run_model(model)
        for seed in range(SEED_COUNT):
            faults = generate_faults(model, run_model, expected, healthy - expected, np.random.default_rng(seed))
            for kind, fault in faults:
                output = (healthy + fault).astype(np.float32)
                planted_count += 1
                with skip_harness_search():
                    if whydiff.diagnose(path, target=lambda _, output=output: output, **options).ok:
                        missed.append((name, kind))
    print(f"{planted_count - len(missed)} of {planted_count} reported; missed: {missed}")
    assert len(missed) <= (1 - MIN_DETECTION_RATE) * planted_count

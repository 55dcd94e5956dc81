"""Mistakes in feeding a runtime or reading it. One is claimed only where making it reproduces the outputs."""

from whydiff.diagnosis.detectors.harness.detector import detect_harness_mistake, find_mistake

__all__ = ["detect_harness_mistake", "find_mistake"]

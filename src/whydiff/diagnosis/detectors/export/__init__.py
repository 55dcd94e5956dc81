"""Differences between an ONNX file and the PyTorch program that it was exported from."""

from whydiff.diagnosis.detectors.export.checks import check_frozen_values, check_training_mode
from whydiff.diagnosis.detectors.export.faults import locate_export_faults
from whydiff.diagnosis.detectors.export.run_failures import explain_run_failure

__all__ = ["check_frozen_values", "check_training_mode", "explain_run_failure", "locate_export_faults"]

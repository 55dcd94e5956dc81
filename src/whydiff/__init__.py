"""Says why an ONNX model gives other numbers on another runtime, and repairs it."""

# The command line cannot handle Ctrl-C until this module has run, so it imports only what Python has already loaded.
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from whydiff.api import Options, ParityError, assert_parity, compare, diagnose, fix, reduce
    from whydiff.errors import (
        ModelError,
        OutputError,
        ReportError,
        TargetCrashedError,
        TargetError,
        TargetFailedError,
        TensorError,
        UsageError,
        WhydiffError,
    )
    from whydiff.report import Finding, Report, load_report, to_html, to_json, to_text
    from whydiff.targets import survey
    from whydiff.version import __version__

# Both runtimes read these when they are first imported, and worker processes inherit them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

__all__ = [
    "Finding",
    "ModelError",
    "Options",
    "OutputError",
    "ParityError",
    "Report",
    "ReportError",
    "TargetCrashedError",
    "TargetError",
    "TargetFailedError",
    "TensorError",
    "UsageError",
    "WhydiffError",
    "__version__",
    "assert_parity",
    "compare",
    "diagnose",
    "fix",
    "load_report",
    "reduce",
    "survey",
    "to_html",
    "to_json",
    "to_text",
]


def __getattr__(name: str) -> "Any":
    """The runtimes take most of a second to import, which `whydiff --help` must not wait for."""
    import importlib

    for module in ("version", "errors", "report", "api", "targets") if name in __all__ else ():
        if (found := getattr(importlib.import_module(f"whydiff.{module}"), name, None)) is not None:
            return found
    raise AttributeError(f"module 'whydiff' has no attribute {name!r}")

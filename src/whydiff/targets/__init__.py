"""The runtimes that a model is run on, behind one protocol. Exports load lazily, since --help imports `registry`."""

import importlib
from typing import TYPE_CHECKING, Any

from whydiff.targets.registry import accepts_trtexec, is_target_spec, open_target, survey

if TYPE_CHECKING:
    from whydiff.targets.build_settings import BuildSettings, TargetRequest, is_quantized
    from whydiff.targets.protocol import Adjustment, Cost, Layer, Run, Target
    from whydiff.targets.tensorrt import read_runner_source
    from whydiff.targets.trtexec import parse_trtexec

__all__ = ["Adjustment", "BuildSettings", "Cost", "Layer", "Run", "Target", "TargetRequest", "accepts_trtexec"]
__all__ += ["is_quantized", "is_target_spec", "open_target", "parse_trtexec", "read_runner_source", "survey"]


def __getattr__(name: str) -> Any:
    for module_name in ("protocol", "build_settings", "trtexec", "tensorrt") if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{module_name}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

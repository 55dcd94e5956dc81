"""Maps ONNX nodes to the PyTorch modules that they were exported from."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable

from whydiff.emulator.plan import ExecutionPlan, Step

_DYNAMO_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def is_inside(module: str, ancestor: str) -> bool:
    return not ancestor or f"{module}.".startswith(f"{ancestor}.")


def find_common_ancestor(modules: Iterable[str]) -> str:
    levels = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def map_scopes(plan: ExecutionPlan, modules: Collection[str]) -> dict[Step, str]:
    """Omits steps of unknown origin, and is empty if no step names one of `modules` other than the root."""
    by_short_name: dict[str, list[str]] = {}
    for module in sorted(filter(None, modules), key=len):
        # The TorchScript exporter names "encoder.layers.0" "layers.0".
        by_short_name.setdefault(re.sub(r"^.*\.(?!\d+(\.|$))", "", module), []).append(module)
    scopes = {}
    for step in plan.steps.values():
        if names := re.findall("'([^']*)'", step.node.metadata_props.get(_DYNAMO_SCOPES_KEY, ""))[:-1]:
            # The exported module may have been a wrapper of the reference.
            suffixes = (name.split(".", n)[-1] for name in reversed(names) for n in range(name.count(".") + 1))
            scopes[step] = next((suffix for suffix in suffixes if suffix in modules), "")
        elif step.name.startswith("/"):
            scopes[step] = _resolve_path(step.name.split("/")[1:-1], by_short_name)
    return scopes if any(scopes.values()) else {}


def _resolve_path(components: list[str], by_short_name: dict[str, list[str]]) -> str:
    scope = ""
    for component in components:
        # A module's second call has the suffix "_1".
        candidates = by_short_name.get(component) or by_short_name.get(re.sub(r"_\d+$", "", component), [])
        children = (module for module in candidates if module != scope and is_inside(module, scope))
        scope = next(children, candidates[0] if len(candidates) == 1 else scope)
    return scope

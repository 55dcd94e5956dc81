"""Reading the report of TensorRT's engine inspector."""

import json
import re
from typing import Any

import onnx_ir as ir

from whydiff.graph.ops import get_name, iterate_nodes
from whydiff.targets.protocol import Layer

# A node's name may hold brackets, so an entry ends only where the next begins.
_ENTRY = re.compile(r"\[ONNX Layer: (.*?)\][\s\x1e\x1f,]*(?=\[ONNX Layer: |$)", re.DOTALL)


def read_layers(report: str, model: ir.Model) -> tuple[Layer, ...]:
    """The engine's layers. An engine that was built without details gives only their names."""
    try:
        entries = json.loads(report, strict=False).get("Layers", ())
    except ValueError:
        return ()
    known = {get_name(node) for node in iterate_nodes(model.graph)}
    layers = []
    for item in entries:
        entry: dict[str, Any] = {"Name": item} if isinstance(item, str) else item
        references = _ENTRY.findall(entry.get("Metadata", "")) or entry["Name"].split(" + ")
        names = (text if text in known else text.split("|")[0].strip() for text in references)
        nodes = tuple(dict.fromkeys(name for name in names if name in known))
        layers.append(Layer(entry["Name"], nodes, tuple(output["Name"] for output in entry.get("Outputs", ()))))
    return tuple(layers)

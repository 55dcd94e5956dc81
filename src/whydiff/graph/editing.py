"""Adding and removing nodes without disturbing the user's names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from whydiff.graph.ops import get_name, iterate_nodes, iterate_values, list_graphs

_ADDED_KEY = "whydiff.added"


class NameGenerator:
    """Generates unique names."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = dict.fromkeys(taken, 1)

    def create_name(self, preferred_name: str) -> str:
        name = preferred_name
        while name in self._taken:
            self._taken[preferred_name] += 1
            name = f"{preferred_name}#{self._taken[preferred_name]}"
        self._taken[name] = 1
        return name


def is_added(node: ir.Node) -> bool:
    """Whether whydiff put this node into the graph."""
    return bool(node.meta.get(_ADDED_KEY))


def find_original_nodes(node: ir.Node) -> list[ir.Node]:
    """The node itself or, for an added one, the original nodes that consume or produce its value."""
    if not is_added(node):
        return [node]
    originals = _find_original_consumers(node)
    return originals or _find_original_producers(node) or [node]


def _find_original_consumers(node: ir.Node) -> list[ir.Node]:
    return [o for each in node.successors() for o in (_find_original_consumers(each) if is_added(each) else [each])]


def _find_original_producers(node: ir.Node) -> list[ir.Node]:
    producers = node.predecessors()
    originals = [producer for producer in producers if not is_added(producer)]
    return originals or [original for producer in producers for original in _find_original_producers(producer)]


class Editor:
    """Edits a copy of a model. Weights are shared with the original."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.nodes = {get_name(node): node for node in iterate_nodes(self.model.graph)}
        self.values = {get_name(value): value for value in iterate_values(self.model.graph)}
        self.names = NameGenerator([*self.nodes, *self.values])
        self.opset = self.model.opset_imports.get("", 1)

    def add(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        *,
        before: ir.Node | ir.Graph,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Inserts a node before another one, or at the end of a graph. By default it has its first input's type."""
        first = inputs[0]
        assert first is not None
        name = self.names.create_name(f"{before.name if isinstance(before, ir.Node) else first.name}/{op}")
        output = ir.val(self.names.create_name(f"{name}_output"), dtype or first.dtype)
        node = ir.node(op, inputs, attributes, outputs=[output], name=name)
        node.meta[_ADDED_KEY] = True
        if isinstance(before, ir.Node):
            before.prepend(node)
        else:
            before.append(node)
        return output

    def add_constant(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(self.names.create_name(name), tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.model.graph.initializers.add(value)
        return value

    def add_number(self, number: float | Sequence[int], dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return self.add_constant("whydiff_constant", ir.Tensor(np.asarray(number, dtype.numpy()), dtype))

    def add_reduction(
        self, op: str, value: ir.Value, axes: Sequence[int] | None, before: ir.Node, keepdims: int = 1
    ) -> ir.Value:
        """Adds a reduction, whose axes are an attribute or an input, depending on the opset."""
        if axes is None:
            return self.add(op, [value], before=before, keepdims=keepdims)
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.add(op, [value, self.add_number(axes, ir.DataType.INT64)], before=before, keepdims=keepdims)
        return self.add(op, [value], before=before, keepdims=keepdims, axes=list(axes))

    def replace_uses(self, old: ir.Value, new: ir.Value, excluded_consumers: Iterable[ir.Node | None] = ()) -> None:
        """Replaces `old` by `new` in its consumers. A graph output keeps its name."""
        kept = {*excluded_consumers, new.producer()}
        for node, index in list(old.uses()):
            if node not in kept:
                node.replace_input_with(index, new)
        if old.is_graph_output():
            assert old.graph is not None
            producer = new.producer()
            if producer is None or producer.graph is not old.graph or not is_added(producer) or new.is_graph_output():
                new = self.add("Identity", [new], before=old.graph)
            self.replace_output(old, new)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        graph = old.graph
        assert graph is not None
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = new
        if not old.is_graph_input():
            name, old.name = get_name(old), self.names.create_name(f"{old.name}_inner")
            new.name = name
        new.shape, new.doc_string = old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)

    def remove_node(self, node: ir.Node) -> None:
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def finish(self, prune: bool = False) -> ir.Model:
        """Removes constants and added nodes that nothing reads. `prune` removes all such nodes."""
        for node in reversed(list(iterate_nodes(self.model.graph))):
            unused = not any(value.uses() or value.is_graph_output() for value in node.outputs)
            if unused and node.graph is not None and (prune or is_added(node) or node.op_type == "Constant"):
                for inner in list(iterate_nodes([node]))[1:]:
                    for index in range(len(inner.inputs)):
                        inner.replace_input_with(index, None)
                self.remove_node(node)
        for graph in list_graphs(self.model.graph):
            for name, value in list(graph.initializers.items()):
                if not (value.uses() or value.is_graph_output()):
                    del graph.initializers[name]
        return self.model

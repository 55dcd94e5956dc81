"""Expanding an operator into the function body by which ONNX defines it."""

import onnx
import onnx.inliner


def inline_function_body(model: onnx.ModelProto) -> onnx.ModelProto:
    """Expands the first node of `model`, and infers the types of the new values."""
    expanded = onnx.ModelProto()
    expanded.CopyFrom(model)
    node = expanded.graph.node[0]
    opset = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    # The inliner leaves a reference unresolved where the body reads an attribute that the node does not set.
    attribute_names = {attribute.name for attribute in node.attribute}
    for name, attribute in onnx.defs.get_schema(node.op_type, opset, node.domain).attributes.items():
        if name not in attribute_names and attribute.default_value.type:
            node.attribute.append(attribute.default_value)
    selected = [(node.domain, node.op_type)]
    inlined = onnx.inliner.inline_selected_functions(expanded, selected, inline_schema_functions=True)
    return onnx.shape_inference.infer_shapes(inlined)

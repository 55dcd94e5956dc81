"""Anonymises a failing model: copies only what is on an allowlist, and replaces the remaining data."""
# ruff: noqa: SIM905

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from whydiff.graph import constants
from whydiff.graph.ops import get_name, get_operands, iterate_nodes, iterate_values
from whydiff.metrics.statistics import is_float_array
from whydiff.reduction.reducer import SHAPE_SIZE, Failure
from whydiff.tensors import Array, Feeds

Check = Callable[[ir.Model, Feeds], Failure | None]
# Each trial costs one target build. These counts are chosen to bound the total at 36 builds.
_JOINT_TRIALS, _INDIVIDUAL_TRIALS, _MAX_INDIVIDUAL_ARRAYS = 4, 2, 16
# Mantissa bits kept of a minimum or maximum: the significand of fp8 E4M3, so that every wider format holds it.
_BOUND_MANTISSA_BITS = 4

# The allowlist, besides standard operators, types, static dimensions and single numbers.
# Integer attributes and operator inputs that describe shapes or axes, by their names in the operator schemas.
_SHAPE_PARAMETERS = frozenset(
    """axes axis block_shape dilations ends image_shape kernel_shape output_padding output_shape pads perm pooled_shape
    repeats scan_input_axes scan_input_directions scan_output_axes scan_output_directions shape size sizes split starts
    steps strides qkv_hidden_sizes""".split()
)
# String attributes that select a variant of the operator.
_MODE_ATTRIBUTES = frozenset(
    """activation activations aggregate_function approximate auto_pad case_change_action cast_to
    coordinate_transformation_mode direction equation keep_aspect_ratio_policy kernel_type map_form mode nearest_mode
    norm padding_mode pixel_format post_transform reduction round_mode""".split()
)
# Operators that ONNX Runtime defines outside the ONNX standard.
_CONTRIB_DOMAIN, _CONTRIB_OPERATORS = "com.microsoft", {("", "SimplifiedLayerNormalization")}

# Other integer lists and the node modes encode trees or offsets, where random values can crash the reference runtime.
_INTEGER_TABLES = ("keys_", "values_", "cats_", "classlabels_", "pool_", "imputed_")
_TREE_MODES = "nodes_modes"
_Type = ir.AttributeType
_ATTRIBUTE_DTYPES = {_Type.INTS: np.int64, _Type.FLOATS: np.float32, _Type.STRING: object, _Type.STRINGS: object}


def anonymise(failure: Failure, check: Check) -> tuple[Failure, list[str]]:
    """Returns an anonymised failure, and the anonymous names of whatever it retains outside the allowlist."""
    if (renamed := check(*_copy_allowed_fields(failure))) is None:
        return failure, ["everything"]
    arrays, irreplaceable = _find_private_data(renamed)
    strings = (text for array in arrays.values() for text in _list_strings(array))
    aliases = {text: text and f"s{index}" for index, text in enumerate(dict.fromkeys(strings))}

    def try_replacing(failure: Failure, names: Collection[str], trial_count: int) -> Failure | None:
        selected = {name: arrays[name] for name in names}
        trials = (check(*_replace_arrays(failure, selected, aliases, seed)) for seed in range(trial_count))
        return next(filter(None, trials), None)

    if (replaced := try_replacing(renamed, arrays, _JOINT_TRIALS)) is not None:
        return replaced, irreplaceable
    failure, retained = renamed, list(arrays)
    for name in retained[:_MAX_INDIVIDUAL_ARRAYS]:
        if (replaced := try_replacing(failure, [name], _INDIVIDUAL_TRIALS)) is not None:
            failure = replaced
            retained.remove(name)
    return failure, retained + irreplaceable


@functools.cache
def _index_schemas() -> Mapping[tuple[str, str], list[onnx.defs.OpSchema]]:
    schemas = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        schemas[schema.domain, schema.name].append(schema)
    return dict(schemas)


def _get_schemas(node: ir.Node) -> list[onnx.defs.OpSchema]:
    return _index_schemas().get((node.domain, node.op_type), [])


def _is_standard(node: ir.Node) -> bool:
    is_contrib = node.domain == _CONTRIB_DOMAIN or (node.domain, node.op_type) in _CONTRIB_OPERATORS
    return is_contrib or bool(_get_schemas(node))


def _copy_allowed_fields(failure: Failure) -> tuple[ir.Model, Feeds]:
    """Builds a new model with generated names. Doc strings, metadata and any other field are not copied."""
    copies: dict[ir.Value, ir.Value] = {}
    node_indices = itertools.count()

    def copy_value(value: ir.Value) -> ir.Value:
        if value not in copies:
            name = value.name and f"t{len(copies)}"
            copy = copies[value] = ir.Value(name=name, type=_copy_type(value.type), shape=_copy_shape(value.shape))
            # These entries are never serialized.
            copy.meta.update({key: entry for key, entry in value.meta.items() if key.startswith("whydiff.")})
            if value.const_value is not None:
                copy.const_value = _create_tensor(constants.read_tensor(value.const_value), value.const_value.dtype)
        return copies[value]

    def copy_attribute(attribute: ir.Attr) -> ir.Attr:
        content = attribute.value
        if attribute.type == _Type.GRAPH:
            content = copy_graph(content)
        elif attribute.type == _Type.TENSOR:
            content = _create_tensor(constants.read_tensor(content), content.dtype)
        elif attribute.type == _Type.TYPE_PROTO:
            content = ir.TypeAndShape(_copy_type(content.type), _copy_shape(content.shape))
        return ir.Attr(attribute.name, attribute.type, content)

    def copy_node(node: ir.Node) -> ir.Node:
        name = f"{node.op_type if _is_standard(node) else 'node'}_{next(node_indices)}"
        inputs = [None if value is None else copy_value(value) for value in node.inputs]
        # Runtimes ignore attributes whose names start with two underscores, so these can hold any annotation.
        attributes = [copy_attribute(entry) for key, entry in node.attributes.items() if not key.startswith("__")]
        outputs = list(map(copy_value, node.outputs))
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, version=node.version, name=name)
        copy.meta.update(node.meta)
        return copy

    def copy_graph(graph: ir.Graph) -> ir.Graph:
        inputs, initializers = list(map(copy_value, graph.inputs)), list(map(copy_value, graph.initializers.values()))
        nodes, outputs = list(map(copy_node, graph)), list(map(copy_value, graph.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name="graph")

    source = failure.model
    model = ir.Model(copy_graph(source.graph), ir_version=source.ir_version)
    domains = {"", *(node.domain for node in iterate_nodes(model.graph))}
    model.opset_imports.update({domain: opset for domain, opset in source.opset_imports.items() if domain in domains})
    return model, {get_name(copies[value]): failure.feeds[get_name(value)] for value in source.graph.inputs}


def _copy_type(source: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    if isinstance(source, ir.SequenceType | ir.OptionalType):
        return type(source)(_copy_type(source.elem_type) or source.elem_type)
    return None if source is None or source.dtype is None else ir.TensorType(source.dtype)


def _copy_shape(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([size if isinstance(size, int) else None for size in shape])


def _create_tensor(array: Array, dtype: ir.DataType) -> ir.TensorProtocol:
    if dtype == ir.DataType.STRING:
        return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape))
    return ir.Tensor(np.array(array), dtype)


def _find_private_data(failure: Failure) -> tuple[Feeds, list[str]]:
    """Returns what is outside the allowlist: the replaceable arrays by name, and the names of everything else."""
    arrays, irreplaceable = dict(failure.feeds), []
    for value in iterate_values(failure.model.graph):
        if value.const_value is not None:
            array = constants.read_tensor(value.const_value)
            is_shape = array.dtype.kind in "iu" and array.size <= SHAPE_SIZE and _is_used_as_shape(value)
            if not (is_shape or _is_single_number(array)):
                arrays[get_name(value)] = array
    for node in iterate_nodes(failure.model.graph):
        if not _is_standard(node):
            irreplaceable.append(f"the custom operator of {node.name}")
        for key, attribute in node.attributes.items() if node.op_type != "Constant" else ():
            table = _read_attribute(attribute)
            if _is_allowed_attribute(node, attribute, table):
                continue
            is_structure = table is None or (table.dtype.kind in "iu" and not key.startswith(_INTEGER_TABLES))
            if not (is_structure or key == _TREE_MODES):
                arrays[_name_attribute(node, key)] = table
            elif _is_standard(node):
                irreplaceable.append(_name_attribute(node, key))
    return arrays, irreplaceable


def _name_attribute(node: ir.Node, key: str) -> str:
    """The attribute names of a custom operator are private, so its attributes are numbered."""
    return f"{node.name}.{key if _is_standard(node) else f'attribute_{sorted(node.attributes).index(key)}'}"


def _read_attribute(attribute: ir.Attr) -> Array | None:
    if attribute.type == _Type.TENSOR:
        return constants.read_tensor(attribute.value)
    return np.array(attribute.value, _ATTRIBUTE_DTYPES[attribute.type]) if attribute.type in _ATTRIBUTE_DTYPES else None


def _is_allowed_attribute(node: ir.Node, attribute: ir.Attr, array: Array | None) -> bool:
    if array is None:
        return attribute.type in (_Type.INT, _Type.FLOAT, _Type.GRAPH, _Type.TYPE_PROTO)
    names = {_Type.INTS: _SHAPE_PARAMETERS, _Type.STRING: _MODE_ATTRIBUTES, _Type.STRINGS: _MODE_ATTRIBUTES}
    is_parameter = _is_standard(node) and attribute.name in names.get(attribute.type, ())
    # A list of one element can be a whole table.
    return is_parameter or not array.size or (attribute.name == "value" and _is_single_number(array))


def _is_single_number(array: Array) -> bool:
    return array.size <= 1 and not _list_strings(array)


def _is_used_as_shape(value: ir.Value) -> bool:
    """Whether every use of `value` is a shape parameter, directly or through operators that assemble shapes."""

    def is_shape_input(node: ir.Node, index: int) -> bool:
        if node.op_type in ("Concat", "Cast", "Identity"):
            return _is_used_as_shape(node.outputs[0])
        names = {parameter.name for schema in _get_schemas(node) for parameter in schema.inputs[index : index + 1]}
        return node.op_type == "ConstantOfShape" or not names.isdisjoint(_SHAPE_PARAMETERS)

    return bool(value.uses()) and all(is_shape_input(*use) for use in value.uses())


def _list_strings(array: Array) -> list[str]:
    if isinstance(array, list):
        return [text for item in array for text in _list_strings(item)]
    return array.ravel().tolist() if array is not None and array.dtype.kind in "OUS" else []


def _replace_arrays(failure: Failure, arrays: Feeds, aliases: Mapping[str, str], seed: int) -> tuple[ir.Model, Feeds]:
    model, feeds, rng = failure.model.clone(), dict(failure.feeds), np.random.default_rng(seed)

    def draw_array(array: Array, is_input: bool = False) -> Array:
        if array is None or isinstance(array, list):
            return array and [draw_array(item, is_input) for item in array]
        if array.dtype.kind not in "OUS":
            return _draw_numbers(array, rng, is_uniform=bool(seed % 2))
        # Equal strings get equal aliases, so that lookups still match. Inputs also lose their order and frequencies.
        strings = [aliases[text] for text in _list_strings(array)]
        if is_input and strings:
            strings = rng.choice(sorted(set(strings)), len(strings)).tolist()
        return np.array(strings, object if array.dtype.kind == "O" else str).reshape(array.shape)

    feeds |= {name: draw_array(arrays[name], is_input=True) for name in feeds if name in arrays}
    changed = {value for value in iterate_values(model.graph) if value.name in arrays}
    for value in iterate_values(model.graph):
        if value in changed and value.const_value is not None:
            constants.assign_tensor(value, _create_tensor(draw_array(arrays[get_name(value)]), value.const_value.dtype))
    for node in iterate_nodes(model.graph):
        for key, attribute in list(node.attributes.items()):
            if (name := _name_attribute(node, key)) in arrays:
                array, is_tensor = draw_array(arrays[name]), attribute.type == _Type.TENSOR
                content = _create_tensor(array, attribute.value.dtype) if is_tensor else array.tolist()
                node.attributes[key] = ir.Attr(key, attribute.type, content)
        if not changed.isdisjoint(get_operands(node)):
            changed.update(node.outputs)
    # The fp32 source of a replaced or dequantized weight would otherwise determine the expected outputs.
    for value in changed:
        constants.set_source_tensor(value, None)
    return model, feeds


def _draw_numbers(array: Array, rng: np.random.Generator, is_uniform: bool) -> Array:
    """Returns random values that reveal only the approximate range, mean and standard deviation of `array`."""
    if not array.size:
        return array
    if not is_float_array(array):
        bounds = min(int(array.min()), 0), min(max(int(array.max()), 0), np.iinfo(np.int64).max)
        return rng.integers(*bounds, array.shape, endpoint=True).astype(array.dtype)
    values = array.astype(np.float64)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    low, high = _truncate_mantissa(values.min()), _truncate_mantissa(values.max())
    drawn = rng.uniform(low, high, array.shape) if is_uniform else rng.normal(values.mean(), values.std(), array.shape)
    return np.asarray(np.clip(drawn, low, high)).astype(array.dtype)


def _truncate_mantissa(number: float) -> float:
    """Rounds towards zero, because the exact minimum and maximum are private values too."""
    mantissa, exponent = math.frexp(number)
    return math.ldexp(math.trunc(math.ldexp(mantissa, _BOUND_MANTISSA_BITS)), exponent - _BOUND_MANTISSA_BITS)

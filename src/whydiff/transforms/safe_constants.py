"""Replacing masks and epsilons by values that fp16 holds, and that have the same effect."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from whydiff.formatting import format_count
from whydiff.graph import constants
from whydiff.graph.editing import Editor
from whydiff.graph.ops import CAST_OPS, DATA_MOVEMENT_OPS, get_name, get_operands, is_float, iterate_values
from whydiff.metrics.formats import FP16, FP16_MIN_SUBNORMAL, OVERFLOW_HEADROOM
from whydiff.metrics.statistics import compute_max_abs
from whydiff.records import Measurements
from whydiff.transforms.repair import Repair, RepairContext

# Far enough below any score, while the sum of two masks and a score stays finite in fp16.
MASK_MAGNITUDE = 30000.0
# Two scores differ by up to twice this, and other inputs may give OVERFLOW_HEADROOM times as much.
MAX_MASKED_SCORE = MASK_MAGNITUDE / (2 * OVERFLOW_HEADROOM)
# A mask passes through these on its way to a Softmax.
SCORE_OPS = DATA_MOVEMENT_OPS | CAST_OPS | {"Add", "Mul"}
# Nodes between a mask and its Softmax. Hugging Face's mask preparation takes up to 8.
MAX_MASK_DISTANCE = 12


class ReplacedConstants(Measurements):
    names: tuple[str, ...]

    def format_detail(self) -> str:
        others = f" and {format_count(len(self.names) - 1, 'other constant')}" if len(self.names) > 1 else ""
        return (
            f"{self.names[0]}{others} replaced: a mask by ±{MASK_MAGNITUDE:.0f}, an epsilon by {FP16_MIN_SUBNORMAL:.1g}"
        )


def replace_constants(context: RepairContext, repairs: Sequence[Repair]) -> None:
    editor, replaced = context.editor, []
    names = {
        *(name for repair in repairs for name in repair.constants),
        *find_masks(editor.model) * context.adds_headroom,
    }
    score_paths: set[str] = set()
    for value in (editor.values[name] for name in sorted(names)):
        if path := _find_large_score_path(value, context.data.max_abs):
            score_paths |= path
        else:
            _replace_constant(editor, value)
            replaced.append(get_name(value))
    context.regions.append(
        Repair(kind="island", nodes=frozenset(score_paths), reason="scores larger than an fp16 mask")
    )
    consumers = context.sort_nodes({get_name(node) for name in replaced for node in editor.values[name].consumers()})
    context.add_edit("constant", consumers or replaced, ReplacedConstants(names=tuple(replaced)))


def is_mask(value: ir.Value, max_distance: int = MAX_MASK_DISTANCE) -> bool:
    """Whether the value only ever ends in a Softmax's scores, where any large magnitude has the same effect."""
    return not value.is_graph_output() and all(
        node.op_type in ("Softmax", "Shape")
        or (node.op_type in SCORE_OPS and max_distance > 0 and is_mask(node.outputs[0], max_distance - 1))
        for node in value.consumers()
    )


def find_masks(model: ir.Model) -> list[str]:
    """Masks below fp16's range. A row that two of them fill turns into NaN."""
    names = []
    for value in iterate_values(model.graph):
        source = constants.get_source_tensor(value) if value.dtype == ir.DataType.FLOAT16 else None
        if source is not None and 0 < source.size <= constants.MAX_MASK_SIZE and is_mask(value):
            array = constants.read_tensor(source)
            if -np.inf < array.min() < -FP16.max and array.max() <= 0:
                names.append(get_name(value))
    return names


def find_clamped_divisions(model: ir.Model) -> set[str]:
    """The nodes that divide by a constant above fp16's range. Their results fit, and clamping would scale them."""
    names = set()
    for value in iterate_values(model.graph):
        source = constants.get_source_tensor(value)
        if source and constants.find_clamped_values(value).any() and not is_mask(value):
            if compute_max_abs(constants.read_tensor(source)) > FP16.max:
                names |= {get_name(node) for node in value.consumers() if node.op_type == "Div"}
    return names


def _replace_constant(editor: Editor, value: ir.Value) -> None:
    assert value.const_value is not None and value.dtype is not None
    source = constants.read_tensor(constants.get_source_tensor(value) or value.const_value).astype(np.float32)
    safe = np.where(np.abs(source) > FP16.max, np.copysign(MASK_MAGNITUDE, source), source)
    safe = np.where(
        (source != 0) & (np.abs(source) < FP16_MIN_SUBNORMAL), np.copysign(FP16_MIN_SUBNORMAL, source), safe
    )
    # A constant that --precision lowered is computed on demand, from the value in the user's file.
    given = source if isinstance(value.const_value, ir.LazyTensor) else constants.read_tensor(value.const_value)
    constants.record_change(editor.model, get_name(value), given[safe != source], safe[safe != source])
    constants.assign_tensor(value, ir.Tensor(np.asarray(safe).astype(value.dtype.numpy()), value.dtype))
    constants.set_source_tensor(value, None)


def _find_large_score_path(mask: ir.Value, max_abs: Mapping[str, float]) -> set[str]:
    """The nodes from a mask to its Softmaxes, if it meets scores so large that no fp16 value would surely mask them."""
    path = list(mask.consumers()) if is_mask(mask) else []
    for node in path:
        if node.op_type not in ("Softmax", "Shape"):
            path += [consumer for consumer in node.successors() if consumer not in path]
    scores = (get_operands(node)[0] for node in path if node.op_type == "Softmax")
    return set(map(get_name, path)) if any(_has_large_scores(value, max_abs) for value in scores) else set()


def _has_large_scores(value: ir.Value, max_abs: Mapping[str, float]) -> bool:
    """Whether the tensor is large, and not only through a mask."""

    def is_large(value: ir.Value) -> bool:
        if (tensor := constants.get_source_tensor(value) or value.const_value) is None:
            return max_abs.get(get_name(value), 0.0) > MAX_MASKED_SCORE
        array = constants.read_tensor(tensor).astype(np.float32)
        return bool(((array < -MAX_MASKED_SCORE) | (array > FP16.max)).any())

    node = value.producer()
    if node is None or node.op_type in ("Constant", "ConstantOfShape") or not is_large(value):
        return False
    large = [v for v in get_operands(node) if node.op_type in SCORE_OPS and is_float(v) and is_large(v)]
    return not large or any(_has_large_scores(v, max_abs) for v in large)

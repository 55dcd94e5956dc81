"""Inputs derived from a sample, with other values or other sizes."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from whydiff.graph.ops import get_name
from whydiff.metrics.statistics import is_float_array
from whydiff.tensors import Array, Feeds

# The input names and axes that share one symbolic dimension.
Axes = list[tuple[str, int]]
# Sizes up to this are all tried as the traced size. Example inputs for export are usually this small.
MAX_ENUMERATED_SIZE = 16
# In the NCHW layout.
FIRST_SPATIAL_AXIS = 2
# Factor on float inputs, so that their statistics change too. Below 1, which keeps a range such as [0, 1] valid.
PERTURBATION_SCALE = 0.75


def perturb_inputs(feeds: Feeds) -> Feeds:
    """Rotates each tensor's elements, which keeps indices valid, and scales floats."""

    def perturb_tensor(array: Array) -> Array:
        rotated = np.roll(array, 1)
        return np.asarray(rotated * PERTURBATION_SCALE, array.dtype) if is_float_array(array) else rotated

    return {name: perturb_tensor(array) for name, array in feeds.items()}


def list_dynamic_axes(model: ir.Model) -> dict[str, Axes]:
    """By a description of the dimension, such as "axis 0 of x"."""
    groups: dict[object, Axes] = {}
    for value in model.graph.inputs:
        for axis, dimension in enumerate(value.shape or ()):
            if not isinstance(dimension, int):
                groups.setdefault(dimension.value or (value, axis), []).append((get_name(value), axis))
    described = {f"axis {axes[0][1]} of {axes[0][0]}": axes for axes in groups.values()}
    # Example images are usually square, so height and width also vary together.
    for first, second in itertools.pairwise(groups.values()):
        if first[0][0] == second[0][0] and first[0][1] >= FIRST_SPATIAL_AXIS:
            described[f"each of the axes {first[0][1]} and {second[0][1]} of {first[0][0]}"] = first + second
    return described


def get_sizes(feeds: Feeds, axes: Axes) -> tuple[int, ...]:
    """The sizes of `axes` in the first input that has them."""
    return tuple(feeds[name].shape[axis] for name, axis in axes if name == axes[0][0])


def resize_inputs(feeds: Feeds, axes: Axes, size: int) -> Feeds:
    """Truncates `axes` to `size`, or appends perturbed copies."""
    feeds = dict(feeds)
    for name, axis in axes:
        parts = [feeds[name]]
        while len(parts) * feeds[name].shape[axis] < size:
            parts.append(perturb_inputs({name: parts[-1]})[name])
        feeds[name] = np.concatenate(parts, axis).take(range(size), axis)
    return feeds

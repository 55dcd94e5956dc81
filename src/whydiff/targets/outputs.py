"""Checking what a target returned against what the model promises."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from whydiff.errors import TargetFailedError
from whydiff.tensors.dtypes import is_float, is_text, to_string_array
from whydiff.tensors.fitting import format_name_list
from whydiff.tensors.spec import Array, Feeds, TensorSpec, map_arrays


def cast_to_declared_types(label: str, outputs: Feeds, specs: Sequence[TensorSpec]) -> Feeds:
    """Every output, in its declared type where that loses nothing. A wrong shape or value is kept as evidence."""
    if missing := [spec.name for spec in specs if spec.name not in outputs]:
        raise TargetFailedError(
            f"{label} gave no output {format_name_list(missing)}; it gave {format_name_list(outputs)}. "
            "It must give every output of the model, under the model's name for it."
        )
    return {spec.name: map_arrays(partial(_cast_losslessly, spec=spec), outputs[spec.name]) for spec in specs}


def _cast_losslessly(array: Array, spec: TensorSpec) -> Array:
    if is_text(array.dtype) and is_text(spec.dtype):
        return to_string_array(array)
    if array.dtype == spec.dtype or is_text(array.dtype) or is_text(spec.dtype) or array.dtype.kind == "c":
        return array
    if is_float(array.dtype) != is_float(spec.dtype) and spec.dtype.type.__module__ == "numpy":
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
        same = (converted.astype(array.dtype) == array) | ((array != array) & (converted != converted))
    return converted if same.all() else array

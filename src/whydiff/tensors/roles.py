"""Guessing from its name what an input is for."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from whydiff.tensors.dtypes import is_float, is_integer
from whydiff.tensors.spec import TensorSpec


class Role(Enum):
    DATA = auto()
    CACHE = auto()
    MASK = auto()
    TOKEN_TYPES = auto()
    POSITIONS = auto()
    LENGTHS = auto()


def has_name_token(name: str, pattern: str) -> bool:
    """Whether one of `pattern`, a regular expression, is a whole word of a snake_case or camelCase name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.search(rf"(?<![a-z])(?:{pattern})s?(?![a-z])", spaced) is not None


def infer_role(spec: TensorSpec) -> Role:
    rank = len(spec.shape or ())
    if has_name_token(spec.name, "mask"):
        return Role.MASK
    if is_float(spec.dtype) and rank >= 3 and has_name_token(spec.name, "past|cache|kv"):
        return Role.CACHE
    if is_integer(spec.dtype):
        if has_name_token(spec.name, "type|segment"):
            return Role.TOKEN_TYPES
        if has_name_token(spec.name, "position|pos"):
            return Role.POSITIONS
        if rank <= 2 and has_name_token(spec.name, "(seq)?len|length") and spec.index_limit is None:
            return Role.LENGTHS
    return Role.DATA


def find_data_input(spec: TensorSpec, specs: Sequence[TensorSpec]) -> TensorSpec | None:
    """The data that a mask, a length or a cache goes with: the nearest in name, or else the nearest before it."""
    index = specs.index(spec)
    data = [other for other in specs if infer_role(other) is Role.DATA and len(other.shape or ()) > 1]

    def score_proximity(other: TensorSpec) -> tuple[int, bool, int]:
        shared = set(spec.name.split("_")) & set(other.name.split("_"))
        distance = index - specs.index(other)
        return len(shared), distance > 0, -abs(distance)

    if infer_role(spec) is not Role.LENGTHS:
        return max(data, key=lambda other: score_proximity(other)[0], default=None)
    return max(data, key=score_proximity, default=None)

"""What a model expects of an input or promises of an output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
# Tensors by name. A value of sequence type is a list of arrays.
Feeds = dict[str, Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    # A string is a named dynamic axis and None an unnamed one. The whole is None where even the rank is unknown.
    shape: tuple[int | str | None, ...] | None
    # Set where the model uses the input to index a table: the number of rows in that table.
    index_limit: int | None = None
    is_sequence: bool = False

    def allows(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == axis for size, axis in zip(shape, self.shape, strict=True) if isinstance(axis, int)
        )


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to a tensor, or to each tensor of a sequence."""
    return list(map(function, value)) if isinstance(value, list) else function(value)

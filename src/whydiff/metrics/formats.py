"""The number formats, and how much error each one ordinarily leaves."""

from collections.abc import Iterable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from whydiff.tensors.spec import Array

# Roundings. The error of a healthy network is about this many times that of one rounding.
TYPICAL_ROUNDING_COUNT = 6
FP16_MIN_SUBNORMAL = 2.0**-24
# Other inputs may give activations this many times as large as the samples do.
OVERFLOW_HEADROOM = 4.0
# Of the unit roundoff, for values whose logarithm is uniform.
RMS_ROUNDING_ERROR = 0.425
# The smallest usual attention mask is -10,000, less the score that it is added to.
MIN_MASK_MAGNITUDE = 9e3
# No activation is this large, so such a value is a mask or an overflow.
MIN_EXTREME_MAGNITUDE = 1e12
# A mask of this magnitude is `finfo(float32).min` or near it, and stands for the limit of any type.
MIN_SATURATING_MASK_MAGNITUDE = 1e30


@dataclass(frozen=True)
class Format:
    name: str
    # The smallest normal magnitude and the largest finite one. For integers, in units of the scale.
    tiny: float
    max: float
    # The relative error of one rounding: the root mean square over many values.
    noise: float
    # Relative L2 error that any healthy model in this format may have.
    min_noise_floor: float

    @property
    def epsilon(self) -> float:
        """The spacing of a float format's values just above 1."""
        return 2 * self.noise / RMS_ROUNDING_ERROR


def _create_float_format(
    name: str, mantissa: int, tiny: float, largest: float, roundings: float = TYPICAL_ROUNDING_COUNT
) -> Format:
    noise = RMS_ROUNDING_ERROR * 2.0 ** -(mantissa + 1)
    return Format(name, tiny, largest, noise, roundings * noise)


FP32 = Format("fp32", 2.0**-126, float(np.finfo(np.float32).max), 2.5e-8, 1e-5)
TF32 = _create_float_format("TF32", 10, FP32.tiny, FP32.max)
FP16 = _create_float_format("fp16", 10, 2.0**-14, 65504.0)
BF16 = _create_float_format("bf16", 7, FP32.tiny, float(ml_dtypes.finfo(ml_dtypes.bfloat16).max))
HALF_FORMATS = {DataType.FLOAT16: FP16, DataType.BFLOAT16: BF16}


def create_quantized_format(dtype: DataType) -> Format:
    if dtype.is_floating_point():
        limits = ml_dtypes.finfo(dtype.numpy())
        return _create_float_format(
            f"fp{dtype.bitwidth}", limits.nmant, float(limits.tiny), float(limits.max), roundings=2
        )
    # Steps that span four and a half deviations either way.
    noise = 9 / 2**dtype.bitwidth / 12**0.5
    return Format(dtype.name.lower(), 1.0, float(ml_dtypes.iinfo(dtype.numpy()).max), noise, min(2 * noise, 0.1))


INT8 = create_quantized_format(DataType.INT8)


def get_min_noise_floor(formats: Iterable[Format]) -> float:
    return max(format.min_noise_floor for format in (FP32, *formats))


def format_names(formats: Iterable[Format]) -> str:
    *others, last = [format.name for format in sorted(formats, key=lambda f: (-f.noise, f.name))] or [FP32.name]
    return f"{', '.join(others)} and {last}" if others else last


def round_to_tf32(array: Array, truncate: bool = False) -> Array:
    """Keeps 10 mantissa bits, rounding to nearest or towards zero."""
    half = np.uint32(0 if truncate else 0x1000)
    bits = np.add(np.asarray(array).view(np.uint32), half, out=np.empty(np.shape(array), np.uint32))
    bits &= np.uint32(0xFFFFE000)
    return bits.view(np.float32)

"""One value that describes how a target computes."""

from dataclasses import dataclass

from onnx_ir import DataType


@dataclass(frozen=True)
class Arithmetic:
    # fp32 operands of matrix products and convolutions may be cut to 10 mantissa bits.
    tf32: bool = False
    # fp16 matrix products and convolutions may keep their sums in fp16.
    narrow_accumulators: bool = False
    # Every tensor has the type that the file declares. Where this is false, the runtime may compute wider.
    obeys_types: bool = True
    # Weak typing: the runtime may compute any fp32 node in one of these types. The likeliest comes first.
    may_narrow_to: tuple[DataType, ...] = ()
    # int8 is allowed with neither Q/DQ nodes nor calibration, so trtexec makes the ranges up.
    uncalibrated_int8: bool = False


TENSORRT = Arithmetic(tf32=True, narrow_accumulators=True)

"""The limits of a verdict that reports also quote. This module must not import numpy."""

# Noise floors. Healthy TensorRT engines stay within 2 times the emulated error.
NOISE_MARGIN = 3.0
# Relative L2 error above which outputs are unusable, even if rounding alone causes it.
MAX_USABLE_ERROR = 0.1

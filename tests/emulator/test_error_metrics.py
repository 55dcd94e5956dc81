import math

import numpy as np
import pytest

from whydiff.metrics.deviation import measure_deviation, measure_error
from whydiff.metrics.noise_floor import NoiseFloor

EXPECTED = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_error_is_relative(scale):
    expected = EXPECTED * np.float32(scale)
    assert measure_error(expected * 1.01, expected) == pytest.approx(0.01, 1e-3)
    assert measure_deviation(expected * 1.01, expected).error == pytest.approx(0.01, 1e-3)


@pytest.mark.parametrize(
    ("expected", "same", "other"), [(np.nan, np.nan, 0), (np.inf, np.inf, -np.inf), (-3e38, -65504, np.nan)]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_special_values_must_be_at_the_same_index(expected, same, other):
    def create_array(first):
        return np.array([first, 1], np.float32)

    assert measure_error(create_array(same), create_array(expected)) == 0
    assert measure_error(create_array(other), create_array(expected)) == math.inf


def test_a_small_channel_is_not_hidden_by_large_ones():
    expected = EXPECTED * np.r_[0.001, np.ones(63)].astype(np.float32)
    noise_floor = NoiseFloor(min_noise_floor=1e-3).add_sample({"y": expected * 1.001}, {"y": expected})
    deviation = noise_floor.measure({"y": expected * np.r_[0, np.ones(63)].astype(np.float32)}, {"y": expected})["y"]
    assert deviation.error < 1e-3 and deviation.error_ratio > 1


def test_the_error_of_integers_sequences_and_mismatched_shapes():
    assert measure_error(np.array([1, 2, 3, 4]), np.array([1, 2, 3, 5])) == 0.25
    assert (
        measure_error([EXPECTED, EXPECTED[0]], [EXPECTED.copy(), EXPECTED[0]])
        == measure_error(EXPECTED[:0], EXPECTED[:0])
        == 0
    )
    assert measure_error(EXPECTED[:1], EXPECTED) == math.inf

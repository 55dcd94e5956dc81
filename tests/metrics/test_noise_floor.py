"""The noise model: independent noise of the sampled kind passes, and a fault of any shape does not."""

import numpy as np
import pytest

from whydiff.metrics.noise_floor import NOISE_SAMPLE_COUNT, NoiseFloor, OutputPrecision

NOISE = 1e-3
# Each maps normal logits to an output.
HEADS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x - 1.5, 0),
    "softmax": lambda x: np.exp(3 * x) / np.exp(3 * x).sum(-1, keepdims=True),
    "detector": lambda x: np.concatenate([640 / (1 + np.exp(-x[:, :4])), 1 / (1 + np.exp(7 - 2 * x[:, 4:]))], 1),
    "masked": lambda x: np.where(np.tri(*x.shape[1:], dtype=bool), x, -1e9),
}


def create_case(head, seed):
    """The expected output, one more noisy output, and the noise floor of the samples before it."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(2, 48, 96))
    expected, actual, *samples = (
        {"y": HEADS[head](logits + NOISE * (index > 0) * rng.normal(size=logits.shape)).astype(np.float32)}
        for index in range(NOISE_SAMPLE_COUNT + 2)
    )
    noise_floor = NoiseFloor(
        min_noise_floor=NOISE,
        precisions={"y": OutputPrecision(min_noise=NOISE / 10)},
        resample_count=NOISE_SAMPLE_COUNT - 1,
        is_emulated=False,
    )
    for sample in samples:
        noise_floor = noise_floor.add_sample(sample, expected)
    return expected, actual, noise_floor


@pytest.mark.parametrize("head", HEADS)
def test_independent_noise_raises_no_alarm(head):
    for seed in range(20):
        expected, actual, noise_floor = create_case(head, seed)
        assert noise_floor.is_within_noise(actual, expected), noise_floor.measure(actual, expected)


@pytest.mark.parametrize("head", ["linear", "detector", "masked"])
@pytest.mark.parametrize("index", [np.s_[:, 30], np.s_[..., 2], np.s_[1, 40, :], np.s_[...]])
def test_a_gain_error_in_any_slice_is_detected(head, index):
    for seed in range(5):
        expected, actual, noise_floor = create_case(head, seed)
        actual["y"][index] *= 1 + 15 * NOISE
        assert not noise_floor.is_within_noise(actual, expected)


def test_a_single_wrong_element_is_named():
    expected, actual, noise_floor = create_case("linear", 0)
    actual["y"][1, 2, 3] += 30 * NOISE
    deviation = noise_floor.measure(actual, expected)["y"]
    assert deviation.error < 1.1 * NOISE and "element [1, 2, 3]" in deviation.mismatch


def test_a_gain_error_below_the_l2_limit_is_systematic():
    expected, actual, noise_floor = create_case("linear", 0)
    deviation = noise_floor.measure({"y": actual["y"] * np.float32(1 + 2 * NOISE)}, expected)["y"]
    assert deviation.error < 3 * NOISE and "systematic" in deviation.mismatch


def test_a_sample_that_is_not_finite_allows_for_nothing():
    expected = {"y": np.ones(64, np.float32)}
    noise_floor = NoiseFloor(min_noise_floor=NOISE).add_sample({"y": np.full(64, np.nan, np.float32)}, expected)
    assert not noise_floor.is_within_noise({"y": 2 * expected["y"]}, expected)

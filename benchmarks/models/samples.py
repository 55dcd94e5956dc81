"""Text, pictures and sound with the statistics of real data, made without a download."""

from pathlib import Path

import numpy as np

SAMPLE_RATE = 16_000
FIRST_PARAGRAPH = (
    "The night ferry left the harbour twenty minutes late, because a lorry full of oranges had stalled on the ramp, "
    "and by the time the lighthouse slid past, most of the passengers were already asleep in their coats."
)
SECOND_PARAGRAPH = (
    "Only the cook stayed on deck, counting the lamps of the fishing boats and wondering aloud whether "
    "there would be enough bread and coffee for breakfast if the wind turned against them before dawn."
)
SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()


def generate_image(size: int, seed: int = 0) -> np.ndarray:
    """A 1x3xHxW image, normalised as for ImageNet: coloured ellipses and boxes under a 1/f texture."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size] / size
    rgb = rng.uniform(0.5, 0.8, (3, 1, 1)) - y * rng.uniform(0.1, 0.4, (3, 1, 1))
    for _ in range(14):
        (top, left), (height, width), power = rng.random(2), rng.uniform(0.04, 0.25, 2), rng.choice([2, 8])
        inside = ((y - top) / height) ** power + ((x - left) / width) ** power < 1
        rgb[:, inside] = rng.uniform(0.1, 0.7) + rng.uniform(-0.1, 0.3, (3, 1))
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(size), np.fft.fftfreq(size))) + 1 / size
    texture = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(4, size, size))) / frequency, (size, size))
    rgb += (0.1 * texture[0] + 0.03 * texture[1:]) / texture.std()
    return ((rgb.clip(0, 1) - 0.45) / 0.225)[None].astype(np.float32)


def generate_speech(seconds: float, seed: int = 0) -> np.ndarray:
    """Babble: a glottal pulse train or a hiss, through three resonances that change with each syllable."""
    rng = np.random.default_rng(seed)
    total = int(seconds * SAMPLE_RATE)
    pieces = []
    while sum(map(len, pieces)) < total:
        length = rng.integers(SAMPLE_RATE // 10, SAMPLE_RATE // 3)
        if rng.random() < 0.75:
            cycles = np.cumsum(np.linspace(*rng.uniform(100, 180, 2), length)) / SAMPLE_RATE
            source, resonances = cycles % 1 - 0.5, rng.uniform([300, 900, 2300], [800, 2200, 3000])
        else:
            source, resonances = rng.normal(size=length), rng.uniform(3000, 7000, 3)
        bins = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
        response = np.exp(-np.abs(bins - resonances[:, None]) / 120).sum(0)
        sound = np.fft.irfft(np.fft.rfft(source) * response, length) * np.sin(np.linspace(0, np.pi, length))
        pieces += [sound * rng.uniform(0.02, 0.1) / sound.std(), np.zeros(rng.integers(SAMPLE_RATE // 8))]
    return (np.concatenate(pieces)[:total] + rng.normal(0, 5e-4, total)).astype(np.float32)

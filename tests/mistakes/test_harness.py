import numpy as np
import onnxruntime
import pytest
from nets import Net

import whydiff

net = Net()
image, left = net.input("image", net.normal(2, 3, 8, 8)), net.input("left", net.normal(2, 16))
MAP = net.op("Conv", image, net.normal(4, 3, 3, 3, std=0.2), pads=[1] * 4)
sides = net.op("Add", net.linear("l", left, 16), net.linear("r", net.input("right", net.normal(2, 16)), 16))
hidden = net.op("Add", net.linear("i", net.op("Flatten", MAP), 256, 16), sides)
A, B = net.linear("a", hidden, 16), net.linear("b", hidden, 16)
MODEL = net.model(A, B, MAP, dynamic=True)
SAMPLES = [net.feeds, {name: np.roll(array, 1) for name, array in net.feeds.items()}]
SESSION = onnxruntime.InferenceSession(MODEL.SerializeToString())


def run(feeds):
    arrays = SESSION.run(None, {name: np.ascontiguousarray(array) for name, array in feeds.items()})
    return dict(zip((A, B, MAP), arrays, strict=True))


def feeding(change):
    return lambda feeds: run(feeds | change(feeds))


def reading(change):
    return lambda feeds: run(feeds) | change(run(feeds))


def channels_last(array):
    return array.transpose(0, 2, 3, 1).reshape(array.shape)


def written_as(dtype, array):
    return np.frombuffer(array.astype(dtype).tobytes() + bytes(array.nbytes), "f4", array.size).reshape(array.shape)


BGR = feeding(lambda f: {"image": f["image"][:, ::-1]})
OTHER = feeding(lambda f: {"left": np.cos(f["left"])})
MISTAKES = [
    ("layout", feeding(lambda f: {"image": channels_last(f["image"])})),
    ("layout", reading(lambda r: {MAP: channels_last(r[MAP])})),
    ("channel-order", BGR),
    ("dtype", feeding(lambda f: {"left": written_as("f8", f["left"])})),
    ("dtype", reading(lambda r: {name: written_as("f2", array) for name, array in r.items()})),
    ("swapped-inputs", feeding(lambda f: {"left": f["right"], "right": f["left"]})),
    ("swapped-outputs", reading(lambda r: {A: r[B], B: r[A]})),
    ("batch", feeding(lambda f: {name: np.concatenate([a[:1], 0 * a[1:]]) for name, a in f.items()})),
    ("batch", reading(lambda r: {name: array[:1] for name, array in r.items()})),
    ("stale-buffer", lambda feeds: run(SAMPLES[0])),
    ("stale-buffer", feeding(lambda f: {"left": SAMPLES[0]["left"]})),
    ("zeroed-buffer", feeding(lambda f: {"right": 0 * f["right"]})),
    ("zeroed-buffer", reading(lambda r: {A: 0 * r[A]})),
]


def causes(**options):
    return [(found.cause, found.mistake) for found in whydiff.diagnose(MODEL, inputs=SAMPLES, **options).findings]


@pytest.mark.parametrize(("mistake", "harness"), MISTAKES)
def test_a_mistake_is_found_on_either_side(mistake, harness):
    assert causes(target=harness) == [("harness", mistake)]
    assert causes(target=run, reference=list(map(harness, SAMPLES))) == [("harness", mistake)]


@pytest.mark.parametrize(
    "harness",
    [
        OTHER,
        reading(lambda r: {A: r[A] * 1.3}),
        reading(lambda r: {name: array * 1e-4 for name, array in r.items()}),
        reading(lambda r: {name: array * np.nan for name, array in r.items()}),
        reading(lambda r: {A: r[B] * 1.1, B: r[A]}),
    ],
)
def test_what_no_mistake_reproduces_is_unexplained(harness):
    assert causes(target=harness) == [("unexplained", None)]


def test_a_sound_reference_of_any_kind_is_adopted():
    for reference in (run, "onnxruntime", "emulate", [{A: run(feeds)[A]} for feeds in SAMPLES]):
        assert causes(target=run, reference=reference) == []


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (OTHER, "reference-bug"),
        (list(map(OTHER, SAMPLES)), "export"),
        ([{A: run(feeds)[A] * np.nan} for feeds in SAMPLES], "reference-bug"),
    ],
)
def test_a_wrong_reference_is_not_held_against_the_target(reference, cause):
    report = whydiff.diagnose(MODEL, inputs=SAMPLES, target=run, reference=reference)
    assert [found.cause for found in report.findings] == [cause] and report.error > 0.1


def test_a_mistake_on_both_sides_is_a_note():
    report = whydiff.diagnose(MODEL, inputs=SAMPLES, target=BGR, reference=BGR)
    assert report.verdict == "match" and "BGR" in report.notes[0]

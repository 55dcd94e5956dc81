"""Harness mistakes with parameters, on image and sequence models."""

import itertools
import sys

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from nets import Net
from planting import Fault, miscompile, run

import whydiff
from whydiff.diagnosis.detectors.harness import simulation
from whydiff.graph.casting import lower_precision

HEIGHT, WIDTH = 14, 18
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def create_pixels(seed=0, batch_size=1):
    """NHWC in [0, 255], with smooth structure and noise."""
    rng = np.random.default_rng(seed)
    smooth = rng.random((batch_size, HEIGHT // 2, WIDTH // 2, 3)).repeat(2, 1).repeat(2, 2)
    return np.round(220 * smooth + 35 * rng.random(smooth.shape)).astype(np.float32)


class ImageCase:
    """A convolutional model whose input has `layout` and `dtype`. Images are given to it in NHWC."""

    def __init__(self, images, layout="NCHW", dtype=np.float32, head="map", seed=0):
        self.layout, self.dtype = layout, dtype
        self.samples = [self.create_feeds(image) for image in images]
        net = Net(seed)
        x = net.op("Cast", net.input("image", self.samples[0]["image"]), to=1) if dtype == np.uint8 else None
        x = x or net.input("image", self.samples[0]["image"])
        x = net.op("Transpose", x, perm=[0, 3, 1, 2]) if layout == "NHWC" else x
        for name, channels, std in (("stem", 3, 0.2 / np.std(images[0])), ("body", 8, 0.15)):
            x = net.op(f"/{name}/Conv", x, net.normal(8, channels, 3, 3, std=std), net.normal(8, std=0.3), pads=[1] * 4)
            x = net.op(f"/{name}/Relu", x)
        x = net.op("/head/Conv", x, net.normal(5, 8, 1, 1, std=0.4))
        if head == "labels":
            x = net.op("ArgMax", net.op("InstanceNormalization", x, np.ones(5), np.zeros(5)), axis=1, keepdims=0)
        elif head in ("scores", "label"):
            x = net.op("Softmax", net.linear("/fc", net.op("Flatten", x), 5 * HEIGHT * WIDTH, 40))
            x = net.op("ArgMax", x, axis=1) if head == "label" else x
        self.model, self.output = net.model(x), x

    def create_feeds(self, image):
        return {
            "image": np.array(image.transpose(0, 3, 1, 2) if self.layout == "NCHW" else image, self.dtype, order="C")
        }

    def diagnose(self, feed=lambda image: image, read=lambda output: output, precision=None):
        runtime = miscompile(convert_to_fp16(self.model), []) if precision else self.model

        def run_harness(feeds):
            image = feeds["image"].transpose(0, 2, 3, 1) if self.layout == "NCHW" else feeds["image"]
            return read(run(runtime, self.create_feeds(feed(image)))[self.output])

        return whydiff.diagnose(self.model, inputs=self.samples, target=run_harness, precision=precision)


def convert_to_fp16(model):
    lowered = lower_precision(ir.from_proto(model), ir.DataType.FLOAT16)
    return ir.to_proto(lowered)


def get_finding(report):
    [finding] = report.findings
    return finding.mistake or finding.cause, finding.detail


def copy_prefix(array, count):
    return np.where(np.arange(array.size).reshape(array.shape) < count, array, 0).astype(array.dtype)


def pad_rows(array, width, pitch):
    rows = np.pad(array.reshape(-1, width), ((0, 0), (0, pitch - width)))
    return rows.ravel()[: array.size].reshape(array.shape)


def skip_padding(array, width, pitch):
    buffer = np.concatenate([array.ravel(), np.zeros(array.size * pitch // width, array.dtype)])
    return np.stack([buffer[row * pitch :][:width] for row in range(array.size // width)]).reshape(array.shape)


def read_as(array, written, read):
    return np.frombuffer(array.astype(written).tobytes() + bytes(8 * array.size), read, array.size).reshape(array.shape)


SCALES = {
    "/ 255": (1, lambda x: x / 255),
    "* 255": (1 / 255, lambda x: x * 255),
    "ImageNet": (1 / 255, lambda x: (x - MEAN) / DEVIATION),
    "[-1, 1]": (1 / 255, lambda x: 2 * x - 1),
    "(image - (0.3, 0.55, 0.4)) / (0.2, 0.31, 0.27)": (
        1 / 255,
        lambda x: (x - [0.3, 0.55, 0.4]) / [0.2, 0.31, 0.27],
    ),
    "(image - 100) / 60": (1, lambda x: (x - 100) / 60),
    "/ 1000": (1, lambda x: x / 1000),
}


@pytest.mark.parametrize(("layout", "head"), [("NCHW", "map"), ("NHWC", "scores")])
@pytest.mark.parametrize("text", SCALES)
def test_input_scale_is_identified(text, layout, head):
    unit, feed = SCALES[text]
    kind, detail = get_finding(
        ImageCase([create_pixels(seed) * unit for seed in range(2)], layout, head=head).diagnose(feed)
    )
    assert kind == "input-scale" and text in detail, detail


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("input-scale", {"feed": lambda x: x / 255}),
        ("input-scale", {"feed": lambda x: (x - [90, 120, 100]) / [60, 50, 70]}),
        ("row-pitch", {"feed": lambda x: pad_rows(x, 3 * WIDTH, 56)}),
        ("layout", {"read": lambda y: y.transpose(0, 2, 3, 1).reshape(y.shape)}),
        ("dtype", {"read": lambda y: read_as(y, "f2", "f4")}),
        ("dtype", {"read": lambda y: read_as(y, "f4", "f2")}),
        ("truncated-buffer", {"read": lambda y: copy_prefix(y, y.size // 2)}),
    ],
)
def test_mistakes_are_found_under_fp16_noise(kind, mistake):
    assert get_finding(ImageCase([create_pixels()]).diagnose(**mistake, precision="fp16"))[0] == kind


@pytest.mark.parametrize(("layout", "dtype"), [("NCHW", np.float32), ("NHWC", np.uint8)])
@pytest.mark.parametrize(
    ("kind", "feed"),
    [
        ("row-pitch", lambda x: pad_rows(x, 3 * WIDTH, 64)),
        ("row-pitch", lambda x: pad_rows(x, 3 * WIDTH, 3 * 32)),
        ("row-pitch", lambda x: skip_padding(x, 3 * WIDTH, 56)),
        ("row-pitch", lambda x: np.stack([pad_rows(item, 3 * WIDTH, 56) for item in x])),
        ("row-pitch", lambda x: pad_rows(x, 3 * WIDTH, 3 * WIDTH + 3)),
        ("layout", lambda x: x[:, ::-1]),
        ("input-scale", lambda x: x - np.int64(128)),
    ],
)
def test_image_buffer_mistakes(kind, feed, layout, dtype):
    assert get_finding(ImageCase([create_pixels(batch_size=2)], layout, dtype).diagnose(feed))[0] == kind


@pytest.mark.parametrize("count", [189, 378, 252, 100, 501])
@pytest.mark.parametrize("side", ["feed", "read"])
def test_truncated_copy_is_measured(side, count):
    kind, detail = get_finding(ImageCase([create_pixels()], "NHWC").diagnose(**{side: lambda a: copy_prefix(a, count)}))
    assert kind == "truncated-buffer" and f"first {count} of" in detail, detail


@pytest.mark.parametrize(
    ("kind", "head", "read"),
    [
        ("row-pitch", "map", lambda y: pad_rows(y, WIDTH, 32)),
        ("row-pitch", "map", lambda y: pad_rows(y, WIDTH, 21)),
        ("row-pitch", "map", lambda y: skip_padding(y, WIDTH, 20)),
        ("dtype", "map", lambda y: read_as(y, ml_dtypes.bfloat16, "f4")),
        ("dtype", "map", lambda y: y.view(np.int32)),
        ("dtype", "labels", lambda y: read_as(y, "i4", "f4")),
        ("dtype", "labels", lambda y: read_as(y, "i8", "i4")),
        ("dtype", "labels", lambda y: read_as(y, "i4", "i8")),
        ("truncated-buffer", "labels", lambda y: copy_prefix(y, y.size // 8)),
    ],
)
def test_output_buffer_mistakes(kind, head, read):
    assert get_finding(ImageCase([create_pixels()], head=head).diagnose(read=read))[0] == kind


def create_letterbox(start, fill=114, axis=2):
    image = np.full((1, HEIGHT, WIDTH, 3), fill, np.float32)
    image.swapaxes(1, axis)[:, start : start + 9] = create_pixels().swapaxes(1, axis)[:, :9]
    return image


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("given", "fed"),
    [
        ((4,), (0,)),
        ((0,), (4,)),
        ((4,), (5,)),
        ((4,), (2,)),
        ((2, 114, 1), (5, 114, 1)),
        ((4,), (4, 0)),
        ((0, 0), (0, 114)),
    ],
)
def test_letterbox_padding(given, fed, layout):
    report = ImageCase([create_letterbox(*given) / 255], layout).diagnose(lambda _: create_letterbox(*fed) / 255)
    assert get_finding(report)[0] == "padding"


def test_sequences_padded_on_the_other_side():
    net = Net()
    mask = np.int64(np.arange(12) < np.array([[7], [12], [9]]))
    tokens = net.op("Gather", net.normal(50, 16), net.input("ids", net.rng.integers(1, 50, mask.shape) * mask))
    weights = net.op("Unsqueeze", net.op("Cast", net.input("mask", mask), to=1), [2])
    model = net.model(net.op("Mul", net.op("Tanh", net.op("Add", tokens, net.normal(12, 16))), weights))

    def run_harness(feeds):
        return run(model, {name: np.stack(list(map(np.roll, a, (5, 0, 3)))) for name, a in feeds.items()})

    kind, detail = get_finding(whydiff.diagnose(model, inputs=net.feeds, target=run_harness))
    assert kind == "padding" and "ids, mask are padded on the left" in detail


@pytest.mark.parametrize("order", [*itertools.islice(itertools.permutations(range(5)), 1, None, 17)])
def test_any_permutation_of_outputs(order):
    net = Net()
    x = net.input("x", net.normal(4, 16))
    model = net.model(*(net.linear(f"/head{i}", x, 16, width, gain=10.0**i) for i, width in enumerate((8, 8, 8, 3, 1))))

    def run_harness(feeds):
        return [list(run(model, feeds).values())[index] for index in order]

    assert get_finding(whydiff.diagnose(model, inputs=net.feeds, target=run_harness))[0] == "swapped-outputs"


def test_only_the_scaled_one_of_several_inputs_is_named():
    net = Net()
    audio, speaker = net.input("audio", net.normal(1, 400, std=0.1)), net.input("speaker", net.normal(1, 32))
    model = net.model(net.op("Elu", net.op("Add", net.linear("/a", audio, 400, 64), net.linear("/s", speaker, 32, 64))))
    for name, feed in (("audio", lambda a: a * 32768), ("speaker", lambda a: a * 0.6 + 0.3)):
        outputs = run(model, net.feeds | {name: feed(net.feeds[name])})
        kind, detail = get_finding(whydiff.diagnose(model, inputs=net.feeds, target=lambda _, o=outputs: o))
        assert kind == "input-scale" and f"input {name} " in detail


@pytest.mark.parametrize("node", ["/stem/Conv", "/stem/Relu", "/body/Conv", "/head/Conv"])
@pytest.mark.parametrize("kind", ["scale", "offset"])
def test_gain_or_offset_at_one_node_is_not_a_harness_mistake(node, kind):
    net = Net()
    x = net.input("image", create_pixels().transpose(0, 3, 1, 2) / 255)
    x = net.op("/stem/Relu", net.op("/stem/Conv", x, net.normal(8, 3, 1, 1)))
    x = net.op("/body/Relu", net.op("/body/Conv", x, net.normal(8, 8, 3, 3, std=0.2)))
    model = net.model(net.op("/head/Conv", x, net.normal(4, 8, 1, 1)))
    faulty = miscompile(model, [Fault((node,), kind, 0.3)])
    cause, detail = get_finding(whydiff.diagnose(model, inputs=net.feeds, target=lambda feeds: run(faulty, feeds)))
    assert cause == "unexplained" and ("image * 1.3" in detail) == (kind == "scale"), detail


def test_scale_that_fits_one_sample_only_is_not_claimed():
    case = ImageCase([create_pixels(seed) / 255 for seed in range(2)])
    assert get_finding(case.diagnose(lambda x: (x - x.mean()) / x.std()))[0] == "unexplained"


def test_short_zero_tail_is_only_a_candidate():
    cause, detail = get_finding(ImageCase([create_pixels()]).diagnose(read=lambda y: copy_prefix(y, y.size - 4)))
    assert cause == "unexplained" and "truncated" in detail and "a kernel that skips" in detail


@pytest.mark.parametrize("seed", range(4))
def test_one_class_label_proves_no_mistake(seed):
    case = ImageCase([create_pixels()], head="label", seed=seed)
    assert get_finding(case.diagnose(read=lambda label: (label + 1 + seed) % 40))[0] == "unexplained"


@pytest.mark.parametrize("seed", range(3))
def test_saturated_probabilities_prove_no_mistake(seed):
    case = ImageCase([create_pixels() / 255], head="scores", seed=seed)
    cause, detail = get_finding(case.diagnose(lambda x: x * 1e5))
    assert cause == "unexplained" and "too saturated" in detail


def test_labels_of_class_0_do_not_prove_a_zeroed_buffer():
    cause, detail = get_finding(ImageCase([create_pixels()], head="labels").diagnose(read=np.zeros_like))
    assert cause == "unexplained" and "all zeros" in detail


def test_input_mistake_is_found_from_a_label_map():
    assert (
        get_finding(ImageCase([create_pixels()], head="labels").diagnose(lambda x: x[..., ::-1]))[0] == "channel-order"
    )


def diagnose_other_weights():
    case, other = (ImageCase([create_pixels()], seed=seed) for seed in range(2))
    return whydiff.diagnose(case.model, inputs=case.samples, target=lambda feeds: run(other.model, feeds))


def test_unexplained_lists_what_was_tried_and_what_is_left():
    cause, detail = get_finding(diagnose_other_weights())
    assert cause == "unexplained" and "Still possible: a stale engine" in detail
    assert "row-pitch" in detail and "input-scale" in detail and "swapped-inputs" not in detail


def test_passes_are_bounded_on_a_large_model(monkeypatch):
    passes, create_feeds = [], simulation.Simulator.create_feeds
    monkeypatch.setattr(simulation, "MAX_TOTAL_WORK", 1)
    monkeypatch.setattr(simulation.Simulator, "create_feeds", lambda *a: passes.append(1) or create_feeds(*a))
    assert "to bound the cost" in get_finding(diagnose_other_weights())[1]
    assert len(passes) <= simulation.MIN_PASSES + 1
    assert get_finding(ImageCase([create_pixels()]).diagnose(lambda x: x / 255))[0] == "input-scale"


RUNNER = """
import sys
import numpy as np, onnx
sys.path[:0] = {path!r}
from planting import Fault, miscompile, run
feeds = {{name: array * np.float32({input_gain}) for name, array in np.load(sys.argv[2]).items()}}
outputs = run(miscompile(onnx.load(sys.argv[1]), {faults}), feeds)
np.savez(sys.argv[3], **{{name: {read} for name, y in outputs.items()}})
"""


@pytest.mark.parametrize(
    ("input_gain", "faults", "read", "expected"),
    [
        (1.3, [], "y", "input-scale"),
        (1, [], "y.T.reshape(y.shape)", "layout"),
        (1, [Fault(("/in/MatMul",), "scale", 254.0)], "y", "runtime-bug"),
        (1, [Fault(("/out/Add",), "scale", -1.0)], "y", "runtime-bug"),
    ],
)
def test_probe_separates_the_harness_from_the_runtime(input_gain, faults, read, expected, tmp_path):
    net = Net()
    model = net.model(net.linear("/out", net.op("Relu", net.linear("/in", net.input("x", net.normal(4, 16)), 16)), 16))
    runner = tmp_path / "runner.py"
    runner.write_text(RUNNER.format(path=sys.path, input_gain=input_gain, faults=faults, read=read))
    target = f"command:{sys.executable} {runner} {{model}} {{inputs}} {{outputs}}"
    assert get_finding(whydiff.diagnose(model, inputs=net.feeds, target=target))[0] == expected


def test_reversed_channels_with_another_scale():
    kind, detail = get_finding(ImageCase([create_pixels()]).diagnose(lambda image: image[..., ::-1] / 255))
    assert kind == "input-scale" and "image / 255" in detail and "channels are reversed" in detail


def test_int64_input_read_as_int32():
    net = Net()
    ids = net.input("ids", net.rng.integers(1, 50, (2, 12)))
    model = net.model(net.op("Tanh", net.op("Gather", net.normal(50, 16), ids)))

    def run_harness(feeds):
        return run(model, {"ids": feeds["ids"].reshape(-1).view(np.int32)[:24].reshape(2, 12).astype(np.int64)})

    kind, detail = get_finding(whydiff.diagnose(model, inputs=net.feeds, target=run_harness))
    assert kind == "dtype" and "written as int64, but the engine reads int32" in detail


@pytest.mark.parametrize(
    ("text", "unit", "feed"),
    [
        ("truncated to integers", 1 / 64, np.trunc),
        ("read as int8", 1, lambda image: image.astype(np.uint8).view(np.int8)),
    ],
)
def test_conversion_mistakes(text, unit, feed):
    kind, detail = get_finding(ImageCase([np.rint(create_pixels()) * unit]).diagnose(feed))
    assert kind == "dtype" and text in detail


@pytest.mark.parametrize(
    ("op", "read"),
    [("Softmax", lambda y: np.exp(y) / np.exp(y).sum(1, keepdims=True)), ("Sigmoid", lambda y: 1 / (1 + np.exp(-y)))],
)
def test_an_activation_after_the_model(op, read):
    kind, detail = get_finding(ImageCase([create_pixels()]).diagnose(read=read))
    assert kind == "extra-activation" and op in detail


def test_a_mask_of_ones():
    net = Net()
    mask = net.input("mask", np.float32(np.arange(12) < np.array([[7], [12], [9]])))
    model = net.model(net.op("Mul", net.op("Tanh", net.input("x", net.normal(3, 12))), mask))
    report = whydiff.diagnose(model, inputs=net.feeds, target=lambda f: run(model, f | {"mask": f["mask"] * 0 + 1}))
    kind, detail = get_finding(report)
    assert kind == "padding" and "all ones" in detail

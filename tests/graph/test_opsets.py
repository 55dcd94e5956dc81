"""bf16 needs a recent opset, and the conversion must not change what an old model computes."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from graph.widening import widen_model

import whydiff
from whydiff.graph import load_model
from whydiff.graph.casting import lower_precision

FEEDS = {"x": np.random.default_rng(0).normal(size=(1, 2, 4, 4)).astype(np.float32)}
SCALES = np.array([1, 1, 1.5, 2], np.float32)
NODES = [
    (7, 'Upsample<scales=[1.0, 1.0, 1.5, 2.0], mode="linear">(x)'),
    (9, 'Upsample<mode="linear">(x, scales)'),
    (9, "Upsample(x, scales)"),
    (10, 'Resize<mode="linear">(x, scales)'),
    (10, "Resize(x, scales)"),
    (9, "Clip<min=0.1>(x)"),
    (9, "Pad<pads=[0,0,1,1,0,0,1,1], value=0.3>(x)"),
    (9, "Slice<starts=[1], ends=[3], axes=[2]>(x)"),
    (11, "Softmax(x)"),
    (11, "LogSoftmax<axis=2>(x)"),
    (11, "Hardmax(x)"),
    (9, "Hardmax<axis=2>(x)"),
    (11, "Hardmax<axis=-1>(x)"),
    (11, "Dropout<ratio=0.3>(x)"),
    (11, "ReduceSum<axes=[1]>(x)"),
    (13, "ReduceMean<axes=[1]>(x)"),
    (13, "Split<axis=1>(x)"),
]


def create_model(parse, opset, node):
    text = f"g (float[1,2,4,4] x) => (float[?,?,?,?] y) {{ a = {node} y = MaxPool<kernel_shape=[1,1]>(a) }}"
    return parse(text, opset, scales=SCALES)


@pytest.fixture
def assert_kept(checked):
    def check(original, feeds):
        loaded = load_model(original)
        lowered = lower_precision(loaded, ir.DataType.BFLOAT16)
        assert checked(lowered).opset_import[0].version == 22
        assert {node.name for node in loaded.graph} <= {node.name for node in lowered.graph}
        restored = checked(widen_model(lowered, [node.name for node in lowered.graph]))
        actual, expected = (
            onnxruntime.InferenceSession(m.SerializeToString()).run(None, feeds) for m in (restored, original)
        )
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)

    return check


@pytest.mark.parametrize(("opset", "node"), NODES)
def test_an_old_operator_keeps_its_meaning(opset, node, parse, assert_kept):
    assert_kept(create_model(parse, opset, node), FEEDS)


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("factors", [(1.3, 2.6), (0.6, 0.8), (0.6, 1.3)])
def test_an_old_resize_samples_the_same_points(factors, mode, fed, parse, assert_kept):
    scales = {"scales": np.array([1, 1, *factors], np.float32)}
    inputs = "float[1,2,4,4] x, float[4] scales" if fed else "float[1,2,4,4] x"
    text = f'g ({inputs}) => (float[?,?,?,?] y) {{ y = Resize<mode="{mode}">(x, scales) }}'
    assert_kept(*((parse(text, 10), FEEDS | scales) if fed else (parse(text, 10, **scales), FEEDS)))


def test_an_old_hardmax_that_is_the_output(parse, assert_kept):
    assert_kept(parse("g (float[1,2,4,4] x) => (float[1,2,4,4] y) { y = Hardmax(x) }", 11), FEEDS)


def test_an_old_upsample_that_is_the_output(parse, assert_kept):
    text = "g (float[1,2,4,4] x) => (float[?,?,?,?] y) { a = MaxPool<kernel_shape=[1,1]>(x)  y = Upsample(a, scales) }"
    assert_kept(parse(text, 9, scales=SCALES), FEEDS)


def test_opset_6(parse):
    model = parse("g (float[1,2,4,4] x) => (float[1,2,4,4] y) { y = Mul<broadcast=1>(x, w) }", 6, w=SCALES)
    assert whydiff.diagnose(model, target=lambda feeds: feeds["x"] * SCALES).verdict == "match"


def test_the_scan_of_opset_8_is_not_converted(parse):
    body = "b (float[2] s, float[2] r) => (float[2] o) { o = Add(s, r) }"
    scan = f'Scan("", a, x) <num_scan_inputs=1, body={body}>'
    text = f"g (float[1,2] a, float[1,3,2] x) => (float[1,2] y) {{ y = {scan} }}"
    with pytest.raises(whydiff.ModelError, match="Scan of opset 8"):
        lower_precision(load_model(parse(text, 8)), ir.DataType.BFLOAT16)

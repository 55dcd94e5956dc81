"""Outputs that must not pass, and correct ones that must."""

import numpy as np
import onnx
import pytest
from nets import Net
from planting import run

import whydiff


def get_causes(report):
    return [finding.cause for finding in report.findings]


def diagnose_outputs(model, feeds, edit, **options):
    """`edit` changes ONNX Runtime's outputs in place."""
    outputs = list(run(model, feeds).values())
    edit(*outputs)
    return whydiff.diagnose(model, inputs=feeds, target=lambda _: outputs, **options)


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')


def test_an_unrelated_small_value_in_a_short_output_is_checked():
    net = Net()
    y = net.op("/Mul", net.op("/Exp", net.input("x", net.normal(1, 3))), [[3e4, 1.0, 0.01]])

    def double_last(y):
        y[0, 2] *= 2

    assert not diagnose_outputs(net.model(y), net.feeds, double_last).ok


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_an_output_without_rounding_upstream_is_exact(dtype):
    net = Net()
    y = net.linear("/out", net.input("x", net.normal(8, 16)), 16)
    copied = net.op("/Transpose", net.input("table", np.arange(1, 4001, dtype=dtype).reshape(40, 100) * 100))

    def change_one_value(y, copied):
        copied[5, 5] += 1

    report = diagnose_outputs(net.model(y, copied), net.feeds, change_one_value, precision=None)
    assert [output.verdict for output in report.outputs] == ["match", "diverges"]


def test_a_near_tie_in_another_row_does_not_explain_a_wrong_label():
    net = Net()
    scores = net.normal(2000, 10)
    scores[0, :2] = 9, 9.0001
    labels = net.op("/ArgMax", net.op("/Mul", net.input("x", scores), 1.1), axis=1, keepdims=0)

    def diagnose_with_changed_row(row):
        def change(labels):
            labels[row] = 0 if labels[row] else 1

        return diagnose_outputs(net.model(labels), net.feeds, change, precision="fp16")

    assert diagnose_with_changed_row(0).ok
    report = diagnose_with_changed_row(np.ptp(np.sort(scores[1:])[:, -2:], axis=1).argmax() + 1)
    assert get_causes(report) == ["unexplained"] and "not tied with the best" in report.outputs[0].mismatch


def test_a_chain_of_near_ties_does_not_permit_a_reversed_list():
    net = Net()
    outputs = net.op("/TopK", net.op("/Sigmoid", net.input("x", net.normal(1, 8000))), [2000], outputs=2)

    def reverse(*arrays):
        for array in arrays:
            array[:] = array[:, ::-1].copy()

    assert not diagnose_outputs(net.model(*outputs), net.feeds, reverse, precision="fp16").ok


@pytest.mark.parametrize(("offset", "is_correct"), [(0, True), (1, False)])
def test_an_image_may_be_one_level_off_only_where_rounding_takes_it(offset, is_correct):
    net = Net()
    levels = net.op("/Mul", net.op("/Sigmoid", net.linear("/out", net.input("x", net.normal(64, 64)), 64)), 250.0)
    model = net.model(net.op("/Cast", levels, to=onnx.TensorProto.UINT8))
    [image] = run(model, {"x": net.feeds["x"].astype(np.float16).astype(np.float32)}).values()
    assert (
        whydiff.diagnose(model, inputs=net.feeds, target=lambda _: image + np.uint8(offset), precision="fp16").ok
        == is_correct
    )


def test_tf32_does_not_explain_an_error_of_its_size_with_another_pattern():
    net = Net()
    model = net.model(net.linear("/out", net.input("x", net.normal(64, 64)), 64))

    def add_noise(y):
        y += net.normal(64, 64, std=3e-4)

    assert not diagnose_outputs(model, net.feeds, add_noise).ok
    assert diagnose_outputs(model, net.feeds, add_noise, trtexec="--verbose").ok


def test_each_interpreter_takes_its_own_branch():
    model = parse_model("""g (float[3] x, float limit) => (float[3] y) <float base = {2048}> {
        total = Add(limit, base)  is_above = Greater(total, base)
        y = If(is_above) <then_branch = a () => (float[3] p) { p = Exp(x) },
                          else_branch = b () => (float[3] q) { q = Sin(x) }> }""")
    feeds = {"x": np.float32([1, 2, 3]), "limit": np.array(0.5, np.float32)}
    assert get_causes(whydiff.diagnose(model, inputs=feeds, precision="fp16", target="emulate")) == ["discontinuity"]


def test_outputs_that_were_not_compared_are_named(tmp_path):
    net = Net()
    x = net.input("x", net.normal(4, 4))
    first, second = net.op("/Relu", x), net.op("/Tanh", x)
    np.savez(tmp_path / "outputs.npz", **{first: np.maximum(net.feeds["x"], 0)})
    report = whydiff.diagnose(net.model(first, second), inputs=net.feeds, target=f"recorded:{tmp_path}/outputs.npz")
    assert report.unchecked_outputs == (second,) and f"Not compared: {second}" in " ".join(
        whydiff.to_text(report).split()
    )


def test_a_sequence_with_the_same_values_in_other_shapes_diverges():
    model = parse_model(
        "g (float[6] x) => (seq(float[N]) y) <int64[2] sizes = {2, 4}> { y = SplitToSequence(x, sizes) }"
    )
    x = np.arange(6, dtype=np.float32)
    report = whydiff.diagnose(model, inputs={"x": x}, target=lambda _: [x[:3], x[3:]])
    assert report.outputs[0].mismatch == "sequence item 0 has shape [3] where [2] is expected"


def test_an_exception_in_the_emulator_is_not_reported_as_nan():
    model = parse_model("""g (float[1] x, float[2052] table) => (float[1] y) <float one = {1}> {
        position = Mul(x, one)  index = Cast<to=7>(position)  y = Gather(table, index) }""")
    feeds = {"x": np.float32([2051.4]), "table": np.arange(2052, dtype=np.float32)}
    report = whydiff.diagnose(model, inputs=feeds, precision="fp16", target="emulate")
    assert not report.ok and "exception at y (Gather)" in report.outputs[0].mismatch

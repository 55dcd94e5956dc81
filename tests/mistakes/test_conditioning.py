import numpy as np
import onnxruntime
import pytest
from nets import Net

import whydiff


def normaliser(length):
    """Divides by the deviation over the first `length` frames. Over one frame that is 0, and only noise is left."""
    net = Net()
    x = net.input("audio", net.normal(2, 16, 100))
    count = net.op("Unsqueeze", net.op("Cast", net.input("length", np.full(2, length)), to=1), [1, 2])
    mask = net.op("Cast", net.op("Less", np.arange(100.0), count), to=1)
    mean = net.op("Div", net.op("ReduceSum", net.op("Mul", x, mask), [2]), count)
    centred = net.op("Mul", net.op("Sub", x, mean), mask)
    deviation = net.op("Sqrt", net.op("Div", net.op("ReduceSum", net.op("Mul", centred, centred), [2]), count))
    y = net.linear("head", net.op("Div", centred, net.op("Add", deviation, 1e-5)), 100, 8)
    model = net.model(y)
    (right,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, net.feeds)
    return model, net.feeds, {y: right}, {y: right + net.normal(*right.shape, std=0.05)}


@pytest.mark.parametrize(
    ("length", "side", "cause"),
    [
        (1, "target", "ill-conditioned"),
        (1, "reference", "ill-conditioned"),
        (100, "target", "unexplained"),
        (100, "reference", "export"),
    ],
)
def test_only_unstable_inputs_excuse_a_difference(length, side, cause):
    model, feeds, right, off = normaliser(length)
    got, reference = (off, None) if side == "target" else (right, off)
    report = whydiff.diagnose(model, inputs=feeds, target=lambda feeds: got, reference=reference)
    assert [found.cause for found in report.findings] == [cause]

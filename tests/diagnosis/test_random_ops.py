import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import Net
from planting import run

import whydiff
from whydiff.graph import load_model
from whydiff.graph.random_ops import freeze_random_ops

# Each operator's arguments, and the mean and standard deviation of its result on inputs of 0.25.
OPERATORS = {
    "RandomNormalLike": ((), {"mean": 1.0, "scale": 2.0}, 1, 2),
    "RandomUniformLike": ((), {"low": -1.0, "high": 3.0}, 1, 4 / 12**0.5),
    "Bernoulli": ((), {}, 0.25, 0.1875**0.5),
    "Dropout": ((0.5, True), {}, 0.25, 0.25),
    "Multinomial": ((), {"sample_size": 50}, 31.5, 18.47),
}


@pytest.mark.parametrize("op", OPERATORS)
def test_seeded_noise_has_the_distribution_of_its_operator(op):
    operands, attributes, mean, deviation = OPERATORS[op]
    net = Net()
    model = net.model(
        net.op(f"/{op}", net.input("x", np.full((200, 64), 0.25, np.float32)), *operands, **attributes), dynamic=True
    )
    frozen = ir.to_proto(freeze_random_ops(load_model(model)))
    [first], [second] = (run(frozen, net.feeds).values() for _ in range(2))
    assert np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.05)
    assert whydiff.diagnose(model, inputs=net.feeds, target="onnxruntime").verdict == "match"


@pytest.fixture
def noisy_net():
    net = Net()
    x = net.input("x", net.normal(8, 16))
    latent = net.op("/Add", x, net.op("/RandomNormal", shape=[8, 16]))
    return net, net.norm("/norm", net.op("/Mul", latent, 400.0)), net.op("/Tanh", x)


def test_noise_hides_no_other_fault_and_stays_random_in_the_fix(noisy_net, tmp_path):
    net, y, _ = noisy_net
    report = whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, precision="fp16", target="emulate")
    assert report.ok and [finding.cause for finding in report.findings] == ["overflow"]
    assert "RandomNormal" in {node.op_type for node in onnx.load(tmp_path / "fixed.onnx").graph.node}


def test_a_target_with_its_own_noise_is_judged_on_the_other_outputs(noisy_net):
    net, y, deterministic = noisy_net
    model = net.model(y, deterministic)
    report = whydiff.diagnose(model, inputs=net.feeds, target=lambda f: run(model, {"x": 2 * f["x"]}))
    assert [finding.cause for finding in report.findings] == ["nondeterminism", "unexplained"]
    assert report.unchecked_outputs == (y,)

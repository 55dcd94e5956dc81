"""Faults that the target shares with ONNX Runtime, which computes the reference."""

import numpy as np
import pytest
from nets import Net
from onnx.reference import ReferenceEvaluator
from planting import run

import whydiff
from whydiff.emulator import kernels
from whydiff.emulator.definitions import compute_average_pool
from whydiff.graph import load_model


@pytest.fixture
def faulty_softsign(monkeypatch):
    """Makes the reference's own Softsign kernel 1% too large."""
    create_session = kernels._create_session

    class ScaledSession:
        def __init__(self, session):
            self.session = session

        def run(self, names, feeds):
            return [result * np.float32(1.01) for result in self.session.run(names, feeds)]

    def create_faulty_session(model, *arguments):
        session = create_session(model, *arguments)
        return ScaledSession(session) if model.graph.node[0].op_type == "Softsign" else session

    kernels._get_kernel.cache_clear()
    monkeypatch.setattr(kernels, "_create_session", create_faulty_session)
    yield
    kernels._get_kernel.cache_clear()


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(("factor", "is_correct"), [(1.0, True), (1.01, False)])
def test_a_wrong_reference_kernel_is_outvoted(faulty_softsign, rows, factor, is_correct):
    net = Net()
    model = net.model(net.op("/Softsign", net.input("x", net.normal(rows, 64))))
    report = whydiff.diagnose(model, inputs=net.feeds, target=lambda f: f["x"] / (1 + abs(f["x"])) * np.float32(factor))
    assert report.ok == is_correct
    assert any("Softsign" in note and "evaluator is the reference" in note for note in report.notes)


def test_a_target_that_shares_the_evaluators_fault_diverges():
    net = Net()
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
    model = net.model(y := net.op("/AveragePool", net.input("x", net.normal(1, 2, 8, 8)), **attributes))
    [evaluated] = ReferenceEvaluator(model).run(None, net.feeds)
    if np.allclose(evaluated, run(model, net.feeds)[y], atol=1e-5):
        pytest.skip("This evaluator and ONNX Runtime agree.")
    assert not whydiff.diagnose(model, inputs=net.feeds, target=lambda _: evaluated).ok
    assert whydiff.diagnose(model, inputs=net.feeds, target="onnxruntime").ok


@pytest.mark.parametrize("seed", range(10))
def test_the_definition_of_average_pool_agrees_with_pytorch(seed):
    torch, net = pytest.importorskip("torch"), Net(seed)
    size, stride, pad, ceil_mode, counts_pad = map(int, net.rng.integers([2, 1, 0, 0, 0], [5, 4, 2, 2, 2]))
    x = net.normal(1, 2, 9, 10)
    expected = torch.nn.functional.avg_pool2d(torch.from_numpy(x), size, stride, pad, bool(ceil_mode), bool(counts_pad))
    attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    y = net.op("/AveragePool", net.input("x", x), ceil_mode=ceil_mode, count_include_pad=counts_pad, **attributes)
    np.testing.assert_allclose(
        compute_average_pool(load_model(net.model(y)).graph[0], x, expected.shape), expected, atol=1e-6
    )

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from engine.catalogue import WIDTH, blocks, build_large_positions, build_masked_attention, stem
from nets import Net
from onnx import numpy_helper

import whydiff
from whydiff.graph import load_model, save_model
from whydiff.graph.casting import lower_precision


def build_log_of_zeros(net):
    x = net.input("x", np.abs(net.normal(8, WIDTH)) * (np.arange(8) < 6)[:, None].astype(np.float32))
    return blocks(net, net.op("/Mul", net.op("/fault/Log", net.op("/fault/Add", x, 1e-10)), 0.1))


def build_large_variance(net):
    x = net.op("/Mul", net.op("/Reshape", stem(net), [16, WIDTH]), 1000.0)
    ones = np.ones(WIDTH)
    return net.op("/fault/BatchNormalization", x, ones, 0 * ones, 0.1 * ones, 1e6 * ones)


def convert_to_fp16(source, saturating):
    """As a converter writes it: what is out of range becomes an infinity or a zero, unless it saturates."""
    path = source.with_name("half.onnx")
    save_model(lower_precision(load_model(source), ir.DataType.FLOAT16), path)
    model, source_weights = (
        onnx.load(path),
        {t.name: numpy_helper.to_array(t) for t in onnx.load(source).graph.initializer},
    )
    with np.errstate(over="ignore"):
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT16 and not saturating:
                tensor.CopyFrom(numpy_helper.from_array(source_weights[tensor.name].astype(np.float16), tensor.name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("build", "saturating", "cause", "value"),
    [
        (build_masked_attention, False, "overflow", -1e9),
        (build_log_of_zeros, False, "underflow", 1e-10),
        (build_large_positions, False, "precision-loss", 0.7**0.3),
        (build_large_variance, False, "overflow", 1e6),
        (build_large_variance, True, "overflow", 1e6),
    ],
)
def test_the_lost_constant_is_named_and_its_source_restores_it(build, saturating, cause, value, tmp_path):
    net = Net()
    source = net.save(tmp_path / "source.onnx", build(net))
    [constant] = [t.name for t in net.weights if numpy_helper.to_array(t).flat[0] == np.float32(value)]
    fp16_path, options = convert_to_fp16(source, saturating), {"target": "emulate", "inputs": net.feeds}
    [finding] = whydiff.diagnose(fp16_path, **options).findings
    assert (finding.cause, finding.constants) == (cause, (constant,))
    assert "--reference" in finding.detail
    assert whydiff.fix(fp16_path, tmp_path / "f.onnx", **options).ok == (build is build_masked_attention)
    assert whydiff.fix(fp16_path, tmp_path / "f.onnx", reference=source, **options).ok


def test_a_saturated_mask_is_not_a_lost_constant(tmp_path):
    net = Net()
    fp16_path = convert_to_fp16(net.save(tmp_path / "source.onnx", build_masked_attention(net)), saturating=True)
    assert whydiff.diagnose(fp16_path, target="emulate", inputs=net.feeds).verdict == "expected"

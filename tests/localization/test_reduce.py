import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from nets import Net
from planting import add_overflow, create_gemm_net, create_misfused_norm_net, run

import whydiff


def run_reproducer(directory, *arguments):
    return subprocess.run(
        [sys.executable, "-I", directory / "reproduce.py", *arguments], capture_output=True, text=True
    )


def list_op_types(directory):
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    return [node.op_type for node in onnx.load(directory / "model.onnx").graph.node]


def assert_private(directory, net):
    written = b"".join(file.read_bytes() for file in directory.iterdir())
    assert b"secret" not in written
    arrays = [*map(onnx.numpy_helper.to_array, net.weights), *net.feeds.values()]
    private_values = np.concatenate([array.ravel() for array in arrays if array.size > 1])
    assert not any(private_values[start : start + 2].tobytes() in written for start in range(private_values.size - 1))
    weights = map(onnx.numpy_helper.to_array, onnx.load(directory / "model.onnx").graph.initializer)
    assert not any(np.isin(array, private_values).mean() > 0.01 for array in weights if array.size > 1)


def test_an_anonymised_reproducer_still_fails_and_contains_no_private_data(buggy, command, tmp_path):
    net, y = create_gemm_net(blocks=1)
    model = net.model(y, dynamic=True)
    model.doc_string = model.producer_name = model.domain = model.graph.name = model.graph.doc_string = "secret"
    model.opset_import.add(domain="secret", version=1)
    for item in (model, model.graph, *model.graph.node, *model.graph.initializer, *model.graph.input):
        item.doc_string = "secret"
        item.metadata_props.add(key="secret", value="secret")
    directory = tmp_path / "out"
    report = whydiff.reduce(model, directory, inputs=net.feeds, target=buggy, anonymise=True)
    assert report.ok and report.reproducer.anonymised
    assert list_op_types(directory) == ["Tanh", "Gemm"]
    assert_private(directory, net)
    assert "buggy" not in (directory / "report.md").read_text() + (directory / "reproduce.py").read_text()
    command("healthy")
    files = "model.onnx", "inputs.npz", "outputs.npz"
    statuses = [
        run_reproducer(directory, sys.executable, tmp_path / s, *files).returncode for s in ("buggy.py", "healthy.py")
    ]
    assert statuses == [1, 0]


def test_a_crash_is_reduced_to_its_node(command, tmp_path):
    net = Net()
    y = net.linear("/b", net.op("/Tanh", net.linear("/a", net.input("x", net.normal(8, 16)), 16)), 16)
    crashing = command("crashing", 'if "Tanh" in producers.values(): os.kill(os.getpid(), 9)')
    report = whydiff.reduce(net.model(y), tmp_path / "out", inputs=net.feeds, target=crashing)
    assert report.ok and list_op_types(tmp_path / "out") == ["Tanh"]
    assert "FAILS: the runtime crashed" in run_reproducer(tmp_path / "out").stderr
    assert (tmp_path / "out/report.md").read_text().startswith("# Crash in 1 node")


def test_a_faulty_optimizer_is_named_disabled_and_reproduced(tmp_path):
    net, y = create_misfused_norm_net()
    optimised = onnxruntime.InferenceSession(net.model(y).SerializeToString()).run(None, net.feeds)[0]
    if abs(optimised - run(net.model(y), net.feeds)[y]).max() < 0.01:
        pytest.skip("This ONNX Runtime checks the power before it fuses.")
    report = whydiff.fix(net.model(y), tmp_path / "fixed.onnx", inputs=net.feeds, target="onnxruntime")
    [finding] = report.findings
    assert finding.cause == "runtime-bug" and "LayerNormFusion" in finding.detail
    assert "/norm/Pow" in finding.nodes and all(name.startswith("/norm/") for name in finding.nodes)
    assert report.ok and [change.kind for change in report.fix.changes] == ["setting"]
    assert "LayerNormFusion" in report.fix.build_command
    report = whydiff.reduce(net.model(y), tmp_path / "out", inputs=net.feeds, target="onnxruntime")
    assert report.ok and "MatMul" not in list_op_types(tmp_path / "out")
    process = run_reproducer(tmp_path / "out")
    assert process.returncode == 1 and "FAILS" in process.stdout
    assert onnxruntime.__version__ in (tmp_path / "out/report.md").read_text()


def test_an_emulated_overflow_is_reduced_and_called_a_prediction(tmp_path):
    net = Net()
    x = net.block("/secret/a", net.input("secret", net.normal(8, 16)), 16)
    y = net.block("/secret/b", add_overflow(net, "/secret/norm", x), 16)
    options = {"inputs": net.feeds, "precision": "fp16", "trtexec": "--stronglyTyped --shapes=secret:8x16"}
    report = whydiff.reduce(net.model(y), tmp_path / "out", target="emulate", anonymise=True, **options)
    assert report.reproducer.anonymised and list_op_types(tmp_path / "out") == ["Pow"]
    assert "emulated, not observed" in (tmp_path / "out/report.md").read_text()
    assert_private(tmp_path / "out", net)


@pytest.mark.parametrize("target", ["emulate", "onnxruntime"])
def test_a_healthy_model_gives_no_reproducer(target, tmp_path):
    net, y = create_gemm_net()
    assert not whydiff.reduce(net.model(y), tmp_path / "out", inputs=net.feeds, target=target).ok
    assert not (tmp_path / "out").exists()

import contextlib
import os
import random

import numpy as np
import onnx
import pytest
from nets import Net
from onnx import helper, numpy_helper

import whydiff
from whydiff import ModelError
from whydiff.graph import load_model, loading

HEAD = "g (float[4] x) => (float[4] y)"


def external(directory, location="weights.bin"):
    net = Net()
    model = net.model(net.linear("fc", net.input("x", net.normal(2, 32)), 32))
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


@pytest.mark.parametrize("way", ["../weights.bin", "absolute", "link.bin", "linked/weights.bin"])
def test_weights_outside_the_directory_are_refused(way, tmp_path):
    external(tmp_path)
    path = external(tmp_path / "inner", str(tmp_path / "weights.bin") if way == "absolute" else way)
    (path.parent / "link.bin").symlink_to(tmp_path / "weights.bin")
    (path.parent / "linked").symlink_to(tmp_path)
    with pytest.raises(ModelError, match="outside its directory"):
        load_model(path)


def test_a_hugging_face_cache_opens(tmp_path):
    blobs, snapshot = external(tmp_path / "blobs").parent, tmp_path / "snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    for name, blob in ("model.onnx", "1f"), ("weights.bin", "2e"):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert whydiff.diagnose(snapshot / "model.onnx", target="onnxruntime").verdict == "match"
    assert sorted(os.listdir(blobs)) == ["1f", "2e"]


@pytest.mark.parametrize("location", ["other.bin", "", "a" * 5000, "nul\0l"])
def test_missing_weights(location, tmp_path):
    with pytest.raises(ModelError, match="missing"):
        load_model(external(tmp_path, location))


def test_truncated_weights(tmp_path):
    path = external(tmp_path)
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(ModelError, match="truncated"):
        load_model(path)


def test_a_file_past_2_gb_is_not_read(tmp_path):
    with open(tmp_path / "model.onnx", "wb") as file:
        file.truncate(loading.MAX_MODEL_BYTES + 1)
    with pytest.raises(ModelError, match="2 GB"):
        load_model(tmp_path / "model.onnx")


def nested(depth):
    nodes = [helper.make_node("Abs", ["x"], ["y0"])]
    for level in range(depth):
        ends = [[helper.make_tensor_value_info(f"{name}{level}", 1, [4])] for name in "yz"]
        deep = helper.make_graph(nodes, "then", [], ends[0])
        else_graph = helper.make_graph([helper.make_node("Neg", ["x"], [f"z{level}"])], "else", [], ends[1])
        nodes = [helper.make_node("If", ["c"], [f"y{level + 1}"], then_branch=deep, else_branch=else_graph)]
    x, y = (helper.make_tensor_value_info(name, 1, [4]) for name in ("x", f"y{depth}"))
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(np.array(True), "c")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def test_nesting_is_limited():
    assert whydiff.diagnose(nested(loading.MAX_NESTING), target="emulate", precision="fp16").ok
    with pytest.raises(ModelError, match="deep"):
        load_model(nested(loading.MAX_NESTING + 1))


def calling(parse, levels, calls, last="Abs"):
    def function(level):
        callee = f"local.f{level + 1}" if level + 1 < levels else last
        body = " ".join(f"v{index + 1} = {callee}(v{index})" for index in range(calls))
        return f'<domain: "local", opset_import: ["": 18, "local": 1]> f{level} (v0) => (v{calls}) {{ {body} }}'

    return parse(HEAD + "{ y = local.f0(x) }" + " ".join(map(function, range(levels))), domains=["local"])


def test_functions_that_expand_exponentially_or_recurse(parse):
    with pytest.raises(ModelError, match="1,000,000 nodes"):
        load_model(calling(parse, 12, 10))
    with pytest.raises(ModelError, match="deep"):
        load_model(calling(parse, 2, 1, last="local.f0"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{ y = Add(x, ghost) }", "reads ghost"),
        ("{ z = Abs(x) }", "nothing makes the output y"),
        ("{ a = Abs(y) y = Abs(a) }", "cycle"),
        ("{ y = Abs(x) y = Neg(x) }", "not a valid"),
        ("{ y = Constant() }", "not a valid"),
    ],
)
def test_broken_graphs(body, cause, parse):
    with pytest.raises(ModelError, match=cause):
        load_model(parse(HEAD + body))


def test_a_map_is_refused(parse):
    text = "g (float[1,2] x) => (seq(map(int64,float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x) }"
    with pytest.raises(ModelError, match="y is a map"):
        load_model(parse(text, domains=["ai.onnx.ml"]))


def test_unsorted_nodes_and_sparse_weights(parse):
    model = parse(HEAD + "{ y = Sum(a, w, c) a = Abs(x) c = Constant() }")
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 3])), [4])
    model.graph.sparse_initializer.append(sparse)
    model.graph.node[2].attribute.append(helper.make_attribute("sparse_value", sparse))
    assert whydiff.diagnose(model, target=lambda feeds: abs(feeds["x"]) + np.float32([0, 10, 0, 14])).ok


def fuzz_seed(parse):
    return parse(
        """g (float[n,4] x, bool c) => (float[n,4] y) <int64[2] shape = {-1, 4}> { k = Constant<value=float{2}>()
        a = local.f(x) b = MatMul(a, w) h = Cast<to=10>(b) d = Cast<to=1>(h) r = Reshape(d, shape) y = If(c) <
        then_branch = t () => (float[n,4] p) { p = Mul(r, k) },
        else_branch = e () => (float[n,4] q) { q = Softmax<axis=1>(r) }> }
        <domain: "local", opset_import: ["": 18]> f (u) => (v) { v = Tanh(u) }""",
        domains=["local"],
        w=np.eye(4, dtype=np.float32),
    ).SerializeToString()


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        data[at] = rng.choice([rng.randrange(256), rng.randrange(32), data[at] ^ 1 << rng.randrange(8)])
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def test_damaged_models_raise_only_typed_errors(parse, tmp_path):
    rng, data, path, survivors = random.Random(0), fuzz_seed(parse), tmp_path / "model.onnx", 0
    for _ in range(800):
        path.write_bytes(corrupt_bytes(data, rng))
        with contextlib.suppress(whydiff.WhydiffError):
            whydiff.diagnose(path, target="emulate", precision="fp16")
            survivors += 1
    assert 0 < survivors < 400

"""`reduce --anonymise` keeps only what is on its allowlists."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from nets import Net
from onnx import helper, numpy_helper
from planting import add_overflow

import whydiff
from whydiff.graph import constants, load_model
from whydiff.reduction.anonymising import anonymise
from whydiff.reduction.reducer import Failure

KEYS = [7001001, 7002002, 7003003]
SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())


def parse_model(graph_text):
    imports = '"": 19, "ai.onnx.ml": 4, "secret": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> secret {graph_text}")


def anonymise_model(model, feeds, still_fails=lambda text: True):
    """Returns the anonymised model as text, and the names of what it retains."""

    def check(model, feeds):
        return Failure(model, feeds, {}, 1, 0) if still_fails(ir.to_onnx_text(model)) else None

    failure, retained = anonymise(Failure(model, feeds, {}, 1, 0), check)
    proto = ir.to_proto(failure.model)
    return f"{proto}{onnx.printer.to_text(proto)}{failure.feeds}", retained


@pytest.mark.parametrize(
    "body",
    [
        f"y = ai.onnx.ml.LabelEncoder<keys_int64s={KEYS}, values_int64s=[1, 2, 3]>(x)",
        "y = ai.onnx.ml.LabelEncoder<keys_tensor=int64[2] secret {7002002, 7003003}, values_int64s=[1, 2]>(x)",
        's = ai.onnx.ml.CategoryMapper<cats_int64s=[1], cats_strings=["secret"], default_string="secret2">(x) '
        'y = ai.onnx.ml.LabelEncoder<keys_strings=["secret"], values_int64s=[1]>(s)',
        f"k = Constant<value_ints={KEYS}>()  y = Add<__secret=1>(x, k)",
        "s = Shape(x)  y = ConstantOfShape<value=int64[1] secret {1}>(s)",
        "f = ai.onnx.ml.Scaler<offset=[7002002.0, 1.0, 9e6], scale=[1.0, 2.0, 3.0]>(x)  y = Cast<to=7>(f)",
        f"""c = Constant<value=bool {{1}}>()  y = If(c)<
            then_branch=secret () => (int64[3] secret_a) {{ secret_a = Constant<value_ints={KEYS}>() }},
            else_branch=secret () => (int64[secret] b) <int64[3] secret_k = {{7001001, 7002002, 7003003}}> {{
                b = Add(x, secret_k) }}>""",
    ],
)
def test_private_data_is_replaced_wherever_it_is_stored(body):
    proto = parse_model(f"(int64[3] x) => (int64[3] y) {{ {body} }}")
    proto.graph.input[0].type.denotation = "secret"
    for attribute in (attribute for node in proto.graph.node for attribute in node.attribute):
        attribute.doc_string = "secret"
        if attribute.HasField("t"):
            attribute.t.doc_string = "secret"
    text, retained = anonymise_model(load_model(proto), {"x": np.array(KEYS)})
    assert not retained and "secret" not in text and "7002002" not in text and "7.002e" not in text


def test_shapes_and_modes_are_kept():
    proto = parse_model("""(float[2,3] x) => (float[5,8] y) <int64[4] pads = {1, 2, 1, 4}> {
        t = Transpose<perm=[1, 0]>(x)  y = Pad<mode="edge">(t, pads) }""")
    text, retained = anonymise_model(load_model(proto), {"x": np.ones((2, 3), np.float32)})
    assert not retained and all(part in text for part in ("1,2,1,4", "[1, 0]", '"edge"'))


def test_a_table_that_the_fault_needs_is_listed():
    node = f"y = ai.onnx.ml.LabelEncoder<keys_int64s={KEYS}, values_int64s=[1, 2, 3]>(x)"
    model = load_model(parse_model(f"(int64[3] x) => (int64[3] y) {{ {node} }}"))
    _, retained = anonymise_model(model, {"x": np.arange(3)}, lambda text: "7002002" in text)
    assert retained == ["LabelEncoder_0.keys_int64s"]


def test_a_custom_operator_is_listed_without_its_name():
    proto = parse_model('(float[3] x) => (float[3] y) { y = secret.Secret<secret_key="password", axes=[1, 2]>(x) }')
    text, retained = anonymise_model(ir.from_proto(proto), {"x": np.ones(3, np.float32)})
    assert retained == ["the custom operator of node_0"] and "password" not in text


def test_the_source_of_a_replaced_quantized_weight_is_discarded():
    proto = parse_model("""(float[3] x) => (float[3] y) <int8[3] q = {1, 2, 3}, float scale = {0.5}> {
        w = DequantizeLinear(q, scale)  y = Mul(x, w) }""")
    model, feeds = load_model(proto), {"x": np.ones(3, np.float32)}
    constants.set_source_tensor(model.graph[0].outputs[0], ir.tensor([0.4, 1.1, 1.6]))
    failure, _ = anonymise(Failure(model, feeds, {}, 1, 0), lambda *case: Failure(*case, {}, 1, 0))
    assert constants.get_source_tensor(failure.model.graph[0].outputs[0]) is None


def test_a_tree_ensemble_loses_its_thresholds_and_is_not_called_anonymised(command, tmp_path):
    model = parse_model("""(float[8,1] x) => (float[8,1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1,
        nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0], nodes_values=[0.4321, 0.0, 0.9],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0],
        target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0]>(x) }""")
    target = command("doubling", after="results = [2 * result for result in results]")
    report = whydiff.reduce(model, tmp_path / "out", target=target, anonymise=True)
    assert not report.reproducer.anonymised and "TreeEnsembleRegressor_0.nodes_featureids" in report.notes[0]
    assert "0.4321" not in str(onnx.load(tmp_path / "out/model.onnx"))


def test_string_constants_and_inputs_are_replaced(command, tmp_path):
    model = parse_model("(string[4] x) => (bool[4] y) { y = Equal(x, key) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array(["secret é"], object), "key"))
    target = command("secret", after="results = [~result for result in results]")
    inputs = {"x": np.array(["secret é", "secret b"] * 2)}
    report = whydiff.reduce(model, tmp_path / "out", inputs=inputs, target=target, anonymise=True)
    assert report.reproducer.anonymised and "secret" not in repr(report)
    assert b"secret" not in (tmp_path / "out/model.onnx").read_bytes()
    assert "secret" not in str(dict(np.load(tmp_path / "out/inputs.npz")))


@pytest.mark.parametrize("precision", ["fp16", None], ids=["reproducer", "no-reproducer"])
def test_reports_and_scripts_contain_no_private_names(precision, tmp_path):
    directory, net = tmp_path / "secret", Net()
    directory.mkdir()
    model = net.model(add_overflow(net, "/secret/norm", net.input("secret", net.normal(8, 16))))
    model.graph.node[0].attribute.append(helper.make_attribute("__source", "secret.py"))
    onnx.save(model, directory / "secret.onnx")
    np.savez(directory / "secret.npz", **net.feeds)
    report = whydiff.reduce(
        directory / "secret.onnx",
        directory / "out",
        target="emulate",
        anonymise=True,
        inputs=directory / "secret.npz",
        precision=precision,
        trtexec="--stronglyTyped --shapes=secret:8x16" if precision else "--calib=secret.cache # --secret",
        json=directory / "report.json",
        html=directory / "report.html",
    )
    assert report.ok == bool(precision) and "secret" not in repr(report)
    jsonschema.validate(json.loads((directory / "report.json").read_text()), SCHEMA)
    assert not any(b"secret" in path.read_bytes() for path in (*directory.glob("report.*"), *directory.glob("out/*")))


def test_the_calibration_cache_gets_a_generic_name(tmp_path):
    net = Net()
    model = net.model(add_overflow(net, "/norm", net.input("x", net.normal(8, 16))))
    options = {"inputs": net.feeds, "trtexec": "--fp16 --calib=secret.cache"}
    whydiff.reduce(model, tmp_path / "out", target="emulate", anonymise=True, **options)
    text = (tmp_path / "out/reproduce.py").read_text() + (tmp_path / "out/report.md").read_text()
    assert "--calib=calibration.cache" in text and "secret" not in text

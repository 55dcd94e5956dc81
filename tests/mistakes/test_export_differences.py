"""Each model is exported with `exported=True`, and compared with its `exported=False` variant."""

import onnx
import pytest

import whydiff

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")
EXPORTERS = ["torchscript", "dynamo"]
# "anonymous" has no module names in its nodes, as after a graph simplifier.
all_exporters = pytest.mark.parametrize("exporter", [*EXPORTERS, "anonymous"])
named_exporters = pytest.mark.parametrize("exporter", EXPORTERS)


class Block(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)


class Model(Block):
    def forward(self, x):
        return self.function(self, x)


def create_chain(middle):
    return Model(lambda m, x: m.head(m.middle(m.stem(x))), stem=nn.Linear(8, 8), middle=middle, head=nn.Linear(8, 4))


def create_input(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def exporter():
    return "torchscript"


@pytest.fixture
def diagnose(tmp_path, exporter):
    if exporter == "dynamo":
        pytest.importorskip("onnxscript")

    def run_diagnose(
        create_model, x=None, traced=None, dynamic_axes=(), export_training=False, training=False, **given
    ):
        x, path, models = create_input(3, 5, 8) if x is None else x, tmp_path / "model.onnx", []
        for exported in (True, False):
            torch.manual_seed(0)
            models.append(create_model(exported).train(export_training if exported else training))
        options = {"dynamo": exporter == "dynamo", "input_names": ["x"], "verbose": False}
        if dynamic_axes:
            options["dynamic_axes"] = {"x": {axis: f"size_{axis}" for axis in dynamic_axes}}
        if export_training:
            options |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        torch.onnx.export(models[0], (x if traced is None else traced,), path, **options)
        if exporter == "anonymous":
            model = onnx.load(path)
            for index, node in enumerate(model.graph.node):
                node.name = f"{node.op_type}_{index}"
            onnx.save(model, path)
        return whydiff.diagnose(path, inputs={"x": x.numpy()}, target="emulate", reference=models[1], **given)

    return run_diagnose


def list_locations(report):
    assert all(finding.cause == "export" for finding in report.findings)
    return [finding.headline.partition("PyTorch in ")[2].partition(" at ")[0] for finding in report.findings]


@all_exporters
def test_every_differing_module_is_named_and_no_other(diagnose):
    def create_model(exported):
        def create_stage(activation):
            return nn.Sequential(nn.Linear(8, 8), activation, nn.LayerNorm(8))

        activations = nn.LeakyReLU(0.2 if exported else 0.1), nn.Tanh(), nn.GELU() if exported else nn.SiLU()
        return create_chain(nn.Sequential(*map(create_stage, activations)))

    assert list_locations(diagnose(create_model)) == ["middle.0.1", "middle.2.1"]


@all_exporters
def test_keyword_arguments_tuples_repeated_calls_and_in_place_operators(diagnose):
    def create_model(exported):
        def forward(m, x):
            for _ in range(2):
                left, right = m.split(m.shared(x).relu_(), gate=x)
                x = m.shared(left)
                x += right
            return m.activation(x), left

        split = Block(lambda m, x, gate: (x * gate.sigmoid(), F.elu(x - 1, 0.5 if exported else 1.0)))
        return Model(forward, shared=nn.Linear(8, 8), split=split, activation=nn.ReLU(inplace=True))

    assert list_locations(diagnose(create_model)) == ["split"]


@named_exporters
@pytest.mark.parametrize("side", [True, False], ids=["file", "reference"])
def test_an_operator_on_one_side_is_not_attributed_to_its_consumer(diagnose, side):
    def create_model(exported):
        return create_chain(Block(lambda m, x: m.inner(x.flip(1) if exported == side else x), inner=nn.Linear(8, 8)))

    assert list_locations(diagnose(create_model)) == ["middle"]


@all_exporters
def test_other_indices_are_not_attributed_to_the_embedding(diagnose):
    def create_model(exported):
        def forward(m, x):
            return x + m.table((x[..., 0] > 0).long().cumsum(1) + (2 if exported else 1))

        return create_chain(Block(forward, table=nn.Embedding(16, 8)))

    assert list_locations(diagnose(create_model)) == ["middle"]


@named_exporters
def test_adjacent_and_parallel_modules_with_other_weights(diagnose):
    def create_model(exported):
        layers = {name: nn.Linear(8, 8) for name in ("left", "right", "same", "last")}
        for name in ("left", "right", "last") * exported:
            nn.init.normal_(layers[name].weight)
        return Model(lambda m, x: m.last(m.same(m.left(x) + m.right(x))), **layers)

    assert list_locations(diagnose(create_model)) == ["left", "right", "last"]


def test_other_weights_throughout_are_one_finding(diagnose):
    def create_model(exported):
        torch.manual_seed(exported)
        return create_chain(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))))

    (finding,) = diagnose(create_model).findings
    assert "stem, middle.0, middle.1, middle.2, middle.3, middle.4, middle.5, head" in finding.detail


def test_swapped_outputs_name_no_module(diagnose):
    def create_model(exported):
        return Model(lambda m, x: (m.a(x), m.b(x))[:: -1 if exported else 1], a=nn.Linear(8, 8), b=nn.Linear(8, 8))

    assert list_locations(report := diagnose(create_model)) == [""]
    assert "order" in report.findings[0].detail


@all_exporters
def test_frozen_batch_size(diagnose, exporter):
    def create_model(exported):
        # The dynamo exporter refuses to specialize a dynamic axis, so its variant has the traced size as a literal.
        return create_chain(Block(lambda m, x: x - x.sum(0) / (20 if exported and exporter == "dynamo" else len(x))))

    report = diagnose(create_model, traced=create_input(20, 5, 8), dynamic_axes=[0])
    assert list_locations(report) == ["middle"]
    assert "axis 0 of x has size 20; the sample has 3. Tracing froze" in report.findings[0].detail


def test_unrolled_loop(diagnose):
    def forward(m, x):
        state = x[:, 0]
        for index in range(1, x.shape[1]):
            state = m.cell(state + x[:, index]).tanh()
        return state

    report = diagnose(
        lambda _: create_chain(Block(forward, cell=nn.Linear(8, 8))), create_input(3, 30, 8), create_input(3, 4, 8), [1]
    )
    assert list_locations(report) == ["middle"]
    assert "axis 1 of x has size 4" in report.findings[0].detail


@pytest.mark.parametrize("sign", [1, -1])
def test_frozen_branch(diagnose, sign):
    def create_model(exported):
        gate = Block(lambda m, x: m.inner(x) if x.mean() > 0 else x, inner=nn.Linear(8, 8))
        return Model(lambda m, x: m.head(m.gate(x.tanh())), gate=gate, head=nn.Linear(8, 4))

    report = diagnose(create_model, create_input(3, 8) + sign, create_input(3, 8) - sign)
    assert list_locations(report) == ["gate"]
    assert "froze a data-dependent branch" in report.findings[0].detail


@pytest.mark.parametrize("seed", [0, 1], ids=["traced input", "other input"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x / x.abs().max().item(), "item() at test_export_differences.py"),
        (lambda m, x: x + x.data.tanh(), "depends on no input"),
        (lambda m, x: x * torch.from_numpy(x.detach().numpy().clip(0, 1)), "depends on no input"),
    ],
    ids=["item", "data", "numpy"],
)
def test_frozen_value(diagnose, function, message, seed):
    report = diagnose(lambda _: create_chain(Block(function)), traced=create_input(3, 5, 8, seed=seed))
    assert list_locations(report) == ["middle"]
    assert message in report.findings[0].detail


@named_exporters
def test_output_that_depends_on_no_input(diagnose):
    constant = create_input(3, 5, 8).sigmoid()
    report = diagnose(lambda exported: Model(lambda m, x: (x.relu(), constant * 2 if exported else x.sigmoid() * 2)))
    (finding,) = report.findings
    assert "The output" in finding.detail and "depends on no input" in finding.detail


def test_an_assertion_and_another_constant_are_not_reported_as_frozen(diagnose):
    def create_model(exported):
        def forward(m, x):
            assert x.isfinite().all()
            return x / (4 if exported else 5)

        return create_chain(Block(forward))

    assert list_locations(report := diagnose(create_model, dynamic_axes=[0])) == ["middle"]
    assert "froze" not in report.findings[0].detail


@named_exporters
def test_reference_in_training_mode_is_noted_and_not_modified(diagnose):
    norms = []

    def create_model(exported):
        norms.append(nn.BatchNorm1d(5))
        return create_chain(nn.Sequential(norms[-1], nn.Dropout()))

    report = diagnose(create_model, training=True)
    assert not report.findings and any("was in training mode" in note for note in report.notes)
    assert norms[-1].training and not norms[-1].running_mean.any()


def test_training_mode_without_effect_is_not_noted(diagnose):
    assert not any("training" in note for note in diagnose(lambda _: create_chain(nn.ReLU()), training=True).notes)


def test_file_exported_in_training_mode(diagnose):
    report = diagnose(lambda _: create_chain(nn.BatchNorm1d(5)), export_training=True)
    assert list_locations(report) == ["middle"]
    assert "exported in training mode" in report.findings[0].detail


@all_exporters
def test_transformer_layer(diagnose):
    def create_model(exported):
        layers = [nn.TransformerEncoderLayer(8, 2, 16, activation=F.silu, batch_first=True) for _ in range(2)]
        layers[0].norm2.eps = 0.01 if exported else 1e-5
        layers[1].self_attn.in_proj_bias.data += exported
        return create_chain(nn.Sequential(*layers))

    assert list_locations(diagnose(create_model)) == ["middle.0.norm2", "middle.1.self_attn"]


def test_unrolled_loop_with_a_result_of_another_shape(diagnose):
    def create_model(exported):
        return create_chain(Block(lambda m, x: torch.stack([x[:, i].tanh() for i in range(x.shape[1])], 1)))

    report = diagnose(create_model, create_input(3, 9, 8), create_input(3, 4, 8), [1])
    assert list_locations(report) == ["middle"]
    assert "axis 1 of x has size 4" in report.findings[0].detail


def test_agreement_at_size_one_is_not_conclusive(diagnose):
    report = diagnose(
        lambda exported: create_chain(Block(lambda m, x: x.cumsum(0) if exported else x)), dynamic_axes=[0]
    )
    assert list_locations(report) == ["middle"]
    assert "Either tracing froze" in report.findings[0].detail


def test_frozen_size_that_prevents_the_file_from_running(diagnose):
    def create_model(exported):
        return create_chain(Block(lambda m, x: x.reshape(len(x), 40).softmax(1).reshape(-1, 5, 8)))

    with pytest.raises(whydiff.WhydiffError, match=r"axis 0 of x has size 3\. The file runs at size 2"):
        diagnose(create_model, traced=create_input(2, 5, 8), dynamic_axes=[0])


def test_input_that_the_exporter_removed(tmp_path):
    class Scale(nn.Module):
        def forward(self, x, factor):
            return x * factor.item()

    x, path = create_input(4), tmp_path / "model.onnx"
    torch.onnx.export(Scale(), (x, torch.tensor(2.0)), path, input_names=["x", "factor"], dynamo=False)
    with pytest.raises(whydiff.WhydiffError, match=r"requires the arguments \(x, factor\).*froze"):
        whydiff.diagnose(path, inputs={"x": x.numpy()}, target="emulate", reference=Scale())


@named_exporters
def test_writes_through_a_view(diagnose):
    def create_model(exported):
        def forward(m, x):
            y = x.clone()
            y[..., :2] = y[..., :2].sigmoid() * (2 if exported else 3)
            y[..., 2:4] += 1
            return y

        return create_chain(Block(forward))

    assert list_locations(diagnose(create_model)) == ["middle"]


def test_frozen_height_and_width(diagnose):
    def create_model(exported):
        pool = Block(lambda m, x: x.sum((2, 3)) / int(x.shape[2] * x.shape[3]))
        return Model(lambda m, x: m.pool(m.conv(x)).tanh(), conv=nn.Conv2d(2, 2, 1), pool=pool)

    report = diagnose(create_model, create_input(1, 2, 18, 30), create_input(1, 2, 24, 24), [2, 3])
    assert list_locations(report) == ["pool"]
    assert "axes 2 and 3 of x has size 24; the sample has 18 x 30" in report.findings[0].detail


@all_exporters
def test_a_repeated_activation_is_not_paired_with_a_later_layer(diagnose):
    def create_model(exported):
        first = nn.SiLU() if exported else nn.GELU()
        return create_chain(nn.Sequential(first, nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU()))

    assert list_locations(diagnose(create_model)) == ["middle.0"]


@pytest.mark.parametrize(("kind", "location"), [("function", ""), ("half", "1")])
def test_function_and_half_precision_references(tmp_path, kind, location):
    source = "import torch\ndef forward(x):\n    return torch.nn.functional.leaky_relu(x.tanh(), 0.5).sigmoid()"
    (tmp_path / "reference.py").write_text(source)
    model, x, path = nn.Sequential(nn.Tanh(), nn.LeakyReLU(0.1), nn.Sigmoid()), create_input(3, 8), tmp_path / "m.onnx"
    model.append(nn.Linear(8, 8) if kind == "half" else nn.Identity())
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    model[1].negative_slope = 0.5
    reference = model.half() if kind == "half" else f"{tmp_path}/reference.py:forward"
    report = whydiff.diagnose(path, inputs={"x": x.numpy()}, target="emulate", reference=reference)
    assert list_locations(report) == [location]
    assert report.findings[0].nodes == ("/1/LeakyRelu",)


def test_pt2_reference_in_training_mode_is_noted(tmp_path):
    model, x, path = nn.Sequential(nn.BatchNorm1d(5)), create_input(3, 5, 8), tmp_path / "model.onnx"
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    report = whydiff.diagnose(path, inputs={"x": x.numpy()}, target="emulate", reference=str(tmp_path / "model.pt2"))
    assert any(".pt2 reference was exported in training mode" in note for note in report.notes)


def test_constant_output_is_noted_without_a_reference(tmp_path):
    x, path = create_input(3, 8), tmp_path / "model.onnx"
    model = Model(lambda m, x: (x.relu(), x.data.tanh()))
    torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y", "z"], dynamo=False)
    report = whydiff.diagnose(path, inputs={"x": x.numpy()}, target="emulate")
    assert any("depend on no input's values: z." in note for note in report.notes)


def test_branch_on_a_size(diagnose):
    def create_model(exported):
        return create_chain(Block(lambda m, x: x.tanh() if x.shape[1] > 6 else x.sigmoid()))

    report = diagnose(create_model, traced=create_input(3, 9, 8), dynamic_axes=[1])
    assert list_locations(report) == ["middle"]
    assert "Either tracing froze a size or a branch" in report.findings[0].detail


def test_while_loop_with_more_traced_iterations(diagnose):
    def forward(m, x):
        while x.abs().max() > 0.5:
            x = x / 2
        return x

    report = diagnose(lambda _: create_chain(Block(forward)), traced=create_input(3, 5, 8) * 40)
    assert list_locations(report) == ["middle"]
    assert "A possible cause is bool()" in report.findings[0].detail


@named_exporters
def test_swapped_arguments_are_not_attributed_to_the_callee(diagnose):
    def create_model(exported):
        inner = Block(lambda m, x, y: x - 2 * y)
        return create_chain(Block(lambda m, x: m.inner(*(x, x.tanh())[:: -1 if exported else 1]), inner=inner))

    assert list_locations(report := diagnose(create_model)) == [""]
    assert "passes another tensor to mul in middle.inner" in report.findings[0].detail


def test_a_small_difference_from_an_fp32_module_is_not_its_rounding(diagnose):
    report = diagnose(lambda exported: create_chain(nn.GELU("tanh" if exported else "none")), trtexec="--noTF32")
    assert [finding.cause for finding in report.findings] == ["export"]


def test_a_dropped_operator_names_no_node_of_the_next_module(diagnose):
    report = diagnose(lambda exported: create_chain(Block(lambda m, x: x.tanh() if exported else x.tanh().abs())))
    assert [finding.nodes for finding in report.findings] == [("/middle/Tanh",)]

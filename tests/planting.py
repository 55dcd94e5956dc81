"""Generated graphs, faults to inject into them, and a runtime that has those faults."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from nets import Net
from onnx import TensorProto, helper, numpy_helper

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.report.findings import create_findings
from whydiff.request import Request, open_cases
from whydiff.targets.protocol import Cost, Run, Target

WIDTH, ROWS = 16, 8
ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softplus", "Elu", "LeakyRelu", "HardSwish", "Erf", "Softsign")


def add_activation(net, scope, x):
    return net.op(f"{scope}/{net.rng.choice(ACTIVATIONS)}", x)


def add_transformer_block(net, scope, x):
    normed = net.norm(f"{scope}/norm", x)
    q, k, v = (
        net.op(f"{scope}/Transpose", net.op(f"{scope}/Reshape", part, [ROWS, 2, WIDTH // 2]), perm=perm)
        for name, perm in (("q", [1, 0, 2]), ("k", [1, 2, 0]), ("v", [1, 0, 2]))
        for part in [net.linear(f"{scope}/{name}", normed, WIDTH)]
    )
    weights = net.op(f"{scope}/Softmax", net.op(f"{scope}/Mul", net.op(f"{scope}/MatMul", q, k), 0.35))
    mixed = net.op(f"{scope}/Transpose", net.op(f"{scope}/MatMul", weights, v), perm=[1, 0, 2])
    merged = net.op(f"{scope}/Reshape", mixed, net.op(f"{scope}/Shape", x))
    return net.block(f"{scope}/mlp", net.op(f"{scope}/Add", x, net.linear(f"{scope}/out", merged, WIDTH)), WIDTH)


def add_dense_block(net, scope, x):
    hidden = net.op(f"{scope}/LayerNormalization", x, 1 + net.normal(WIDTH, std=0.1), net.normal(WIDTH, std=0.1))
    for is_last in (False, True):
        hidden = net.op(f"{scope}/Gemm", hidden, net.normal(WIDTH, WIDTH, std=0.25), net.normal(WIDTH, std=0.1))
        hidden = hidden if is_last else add_activation(net, scope, hidden)
    return net.op(f"{scope}/Sub", x, hidden)


def add_convolution_block(net, scope, x):
    hidden = net.op(f"{scope}/InstanceNormalization", x, np.ones(ROWS), net.normal(ROWS, std=0.1))
    hidden = net.op(f"{scope}/Conv", hidden, net.normal(ROWS, ROWS, 3, 3, std=0.12), pads=[1] * 4)
    hidden = net.op(f"{scope}/BatchNormalization", hidden, *(1 + net.normal(ROWS, std=0.1) for _ in range(4)))
    pool = net.rng.choice(["MaxPool", "AveragePool"])
    hidden = net.op(f"{scope}/{pool}", add_activation(net, scope, hidden), kernel_shape=[3, 3], pads=[1] * 4)
    return net.op(f"{scope}/Add", x, net.op(f"{scope}/Conv", hidden, net.normal(ROWS, ROWS, 1, 1, std=0.3)))


def add_branching_block(net, scope, x):
    """The branches' nodes alternate, so that nodes adjacent in the file are not adjacent in the graph."""
    parts = net.op(f"{scope}/Split", net.norm(f"{scope}/norm", x), outputs=2, axis=1, num_outputs=2)
    for _ in range(net.rng.integers(1, 3)):
        parts = [net.op(f"{scope}/MatMul", part, net.normal(WIDTH // 2, WIDTH // 2, std=0.4)) for part in parts]
        parts = [add_activation(net, scope, part) for part in parts]
    gate = net.op(f"{scope}/Sigmoid", net.linear(f"{scope}/gate", x, WIDTH, gain=0.3))
    joined = net.linear(f"{scope}/out", net.op(f"{scope}/Concat", *parts, axis=1), WIDTH)
    return net.op(f"{scope}/Add", x, net.op(f"{scope}/Mul", gate, joined))


def add_overflow(net, scope, x):
    return net.norm(scope, net.op(f"{scope}/Mul", net.op(f"{scope}/Tanh", x), 900.0))


def add_underflow(net, scope, x):
    return net.norm(scope, net.op(f"{scope}/Mul", net.op(f"{scope}/Tanh", x), 1e-4), epsilon=1e-12)


def add_cancellation(net, scope, x):
    shifted = net.op(f"{scope}/Add", net.op(f"{scope}/Tanh", x), 1500.0)
    return net.op(f"{scope}/Sub", shifted, net.op(f"{scope}/ReduceMean", shifted, [-1]))


HAZARD_CAUSES = {
    add_overflow: {"overflow"},
    add_underflow: {"underflow"},
    add_cancellation: {"cancellation", "precision-loss"},
}
FAMILIES = (
    [add_transformer_block],
    [add_dense_block],
    [add_convolution_block],
    [add_branching_block],
    [add_transformer_block, add_dense_block, add_branching_block],
)


def generate_model(seed, size, hazards=()):
    """A model of about `size` nodes, its inputs, and the nodes of each hazard. Half of the models have opaque names."""
    net, hazards, hazard_nodes = Net(seed), list(hazards), []
    family = FAMILIES[net.rng.integers(len(FAMILIES))]
    x = net.input("x", net.normal(*((1, ROWS, 6, WIDTH) if add_convolution_block in family else (ROWS, WIDTH))))
    hazard_indices = sorted(net.rng.integers(0, size, len(hazards)))
    while len(net.nodes) < size or hazards:
        scope, start = f"/layer{len(net.nodes)}", len(net.nodes)
        if hazards and start >= hazard_indices[len(hazard_nodes)]:
            x = net.op(f"{scope}/out/Add", x, net.op(f"{scope}/out/Mul", hazards.pop(0)(net, scope, x), 2.0))
            hazard_nodes.append(net.nodes[start:-2])
        else:
            x = family[net.rng.integers(len(family))](net, scope, x)
    if net.rng.random() < 0.5:
        for node, number in zip(net.nodes, net.rng.permutation(len(net.nodes)), strict=True):
            node.name = f"n{number}"
    x = net.op("/end/Identity", x)
    model = net.model(x)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(x, TensorProto.FLOAT, net.feeds["x"].shape))
    return model, net.feeds, [{node.name for node in nodes} for nodes in hazard_nodes]


@dataclass(frozen=True)
class Fault:
    """The last of a chain of nodes gives an incorrect result, unless a tensor inside the chain is an output."""

    chain: tuple[str, ...]
    kind: str = "scale"
    size: float = 0.5
    # The fault triggers only if a node produces the chain's first input.
    needs_context: bool = False
    # These restrict the fault to one operator type, and to fp16 outputs.
    op: str = ""
    only_fp16: bool = False

    def is_triggered(self, nodes, produced_tensors, outputs, fp16_tensors):
        if not all(name in nodes for name in self.chain):
            return False
        last_node = nodes[self.chain[-1]]
        if self.op not in ("", last_node.op_type) or (self.only_fp16 and last_node.output[0] not in fp16_tensors):
            return False
        is_exposed = any(value in outputs for name in self.chain[:-1] for value in nodes[name].output)
        return not is_exposed and (not self.needs_context or nodes[self.chain[0]].input[0] in produced_tensors)

    def corrupt_tensor(self, add_node, value):
        if self.kind == "scale":
            return add_node("Mul", value, 1 + self.size)
        if self.kind == "offset":
            return add_node("Add", value, add_node("Mul", add_node("ReduceMax", add_node("Abs", value)), self.size))
        if self.kind == "clip":
            return add_node("Min", value, add_node("Mul", add_node("ReduceMax", value), 0.5))
        return add_node(
            "Mul", value, add_node("Add", add_node("Mul", add_node("Sin", add_node("Mul", value, 3.0)), self.size), 1.0)
        )


def miscompile(model, faults):
    """The model in fp32 with each 16-bit tensor rounded, as a GPU stores it, and with the triggered faults."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    infos = [*graph.input, *graph.value_info, *graph.output]
    fp16_tensors = {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.FLOAT16}
    for info in (info for info in infos if info.name in fp16_tensors):
        info.type.tensor_type.elem_type = TensorProto.FLOAT
    for weight in (weight for weight in graph.initializer if weight.data_type == TensorProto.FLOAT16):
        weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float32), weight.name))

    def add_node(op, *operands, **attributes):
        name = f"planted{len(nodes)}"
        if isinstance(operands[-1], float):
            graph.initializer.append(numpy_helper.from_array(np.float32(operands[-1]), f"{name}w"))
            operands = (*operands[:-1], f"{name}w")
        nodes.append(helper.make_node(op, operands, [name], **attributes))
        return name

    context = {n.name: n for n in graph.node}, {v for n in graph.node for v in n.output}, {o.name for o in graph.output}
    triggered = {fault.chain[-1]: fault for fault in faults if fault.is_triggered(*context, fp16_tensors)}
    for node in map(copy.deepcopy, graph.node):
        nodes.append(node)
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            node.attribute[0].i = TensorProto.FLOAT
        for index, name in enumerate(node.output):
            if node.name in triggered or name in fp16_tensors:
                value = node.output[index] = f"{name} raw"
                value = triggered[node.name].corrupt_tensor(add_node, value) if node.name in triggered else value
                if name in fp16_tensors:
                    add_node("Cast", add_node("Cast", value, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
                nodes[-1].output[0] = name
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    fp32_feeds = {
        name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in feeds.items()
    }
    results = session.run(None, {value.name: fp32_feeds[value.name] for value in session.get_inputs()})
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


class Faulty(Target):
    spec = name = "a faulty runtime"
    arithmetic = Arithmetic()

    def __init__(self, faults):
        self.faults, self.cost, self.settings = faults, Cost(), {}

    def run(self, model, samples, **options):
        self.cost.builds += 1
        compiled = miscompile(ir.to_proto(model), self.faults)
        return Run([run(compiled, feeds) for feeds in samples])


def create_case(model, feeds, faults=(), precision=None, target=None):
    case = open_cases(model, ["emulate"], Request(inputs=feeds, precision=precision))[0]
    return replace(case, target=target or Faulty(faults))


def list_findings(diagnosis):
    return create_findings(diagnosis.case.plan, diagnosis.confirmed_faults)


def create_gemm_net(blocks=2):
    """A net with one Tanh before a Gemm, and its output. All of its node and input names contain "secret"."""
    net = Net()
    x = net.input("secret_input", net.normal(ROWS, WIDTH))
    for index in range(2 * blocks):
        x = net.block(f"/secret{index}", x, WIDTH)
        if index == blocks - 1:
            x = net.op("/secret/Gemm", net.op("/secret/Tanh", x), net.normal(WIDTH, WIDTH), net.normal(WIDTH))
    return net, x


def create_rotary_net():
    """Angles of thousands of radians, for which 16-bit types have insufficient precision."""
    net = Net()
    positions = net.input("positions", np.arange(6000, 6000 + ROWS, dtype=np.int32).reshape(ROWS, 1))
    angle = net.op("/rotary/Mul", net.op("/rotary/Cast", positions, to=1), 100.0 ** -np.linspace(0, 1, WIDTH))
    rotated = net.op("/rotary/Mul", net.input("x", net.normal(ROWS, WIDTH)), net.op("/rotary/Cos", angle))
    return net, net.linear("/out", net.norm("/norm", rotated), WIDTH)


def create_misfused_norm_net():
    """ONNX Runtime fuses this into a LayerNormalization, though the exponent is 4."""
    net = Net(opset=17)
    x = net.linear("/in", net.input("x", net.normal(ROWS, WIDTH)), WIDTH)
    centred = net.op("/norm/Sub", x, net.op("/norm/ReduceMean", x, axes=[-1]))
    moment = net.op("/norm/ReduceMean", net.op("/norm/Pow", centred, 4.0), axes=[-1])
    normed = net.op("/norm/Div", centred, net.op("/norm/Sqrt", net.op("/norm/Add", moment, 1e-5)))
    scaled = net.op("/norm/Add", net.op("/norm/Mul", normed, net.normal(WIDTH)), net.normal(WIDTH))
    return net, net.linear("/out", scaled, WIDTH)

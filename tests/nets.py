"""Small seeded fp32 models for the tests."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Net:
    """Nodes are named SCOPE/OP. An operand is a tensor's name, or a value that becomes a weight."""

    def __init__(self, seed=0, opset=18):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.weights, self.feeds, self.name_counts = [], [], {}, {}

    def normal(self, *shape, std=1.0):
        return self.rng.normal(0, std, shape).astype(np.float32)

    def input(self, name, array):
        self.feeds[name] = array
        return name

    def op(self, name, *operands, outputs=1, **attributes):
        op_type = name.rpartition("/")[2]
        self.name_counts[name] = count = self.name_counts.get(name, 0) + 1
        name += f"_{count}" * (count > 1)
        results = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(
            helper.make_node(op_type, list(map(self._resolve_operand, operands)), results, name, **attributes)
        )
        return results[0] if outputs == 1 else results

    def _resolve_operand(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def linear(self, scope, x, width, out=None, gain=1.0):
        product = self.op(f"{scope}/MatMul", x, self.normal(width, out or width, std=gain / width**0.5))
        return self.op(f"{scope}/Add", product, self.normal(out or width, std=0.05))

    def norm(self, scope, x, epsilon=1e-5):
        mean = self.op(f"{scope}/ReduceMean", self.op(f"{scope}/Pow", x, 2.0), [-1])
        return self.op(f"{scope}/Div", x, self.op(f"{scope}/Sqrt", self.op(f"{scope}/Add", mean, epsilon)))

    def block(self, scope, x, width):
        hidden = self.op(f"{scope}/Relu", self.linear(f"{scope}/up", self.norm(f"{scope}/norm", x), width, 2 * width))
        return self.op(f"{scope}/Add", x, self.linear(f"{scope}/down", hidden, 2 * width, width))

    def model(self, *outputs, dynamic=False):
        """`dynamic` makes the first axis of every input a free batch axis."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(a.dtype), ["batch", *a.shape[1:]] if dynamic else a.shape
            )
            for name, a in self.feeds.items()
        ]
        graph = helper.make_graph(self.nodes, "net", inputs, [], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        value_infos = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
        model.graph.output.extend(value_infos[name] for name in outputs)
        return model

    def save(self, path, *outputs, **options):
        """Writes the model, and its inputs beside it as NAME.npz."""
        onnx.save(self.model(*outputs, **options), path)
        np.savez(path.with_suffix(".npz"), **self.feeds)
        return path

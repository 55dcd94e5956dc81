import numpy as np
import onnx
import pytest

from whydiff.graph import save_model


@pytest.fixture
def parse():
    """A model from ONNX's text format, given without its header."""

    def parse(text, opset=18, domains=(), **weights):
        imports = "".join(f', "{domain}": 1' for domain in domains)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items())
        return model

    return parse


@pytest.fixture
def checked(tmp_path):
    """The model as it is saved, once the full checker has passed it."""

    def checked(model):
        save_model(model, tmp_path / "checked.onnx")
        onnx.checker.check_model(tmp_path / "checked.onnx", full_check=True)
        return onnx.load(tmp_path / "checked.onnx")

    return checked

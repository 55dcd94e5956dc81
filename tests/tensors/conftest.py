import numpy as np
import pytest

from whydiff.tensors import TensorSpec


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def specs():
    return [TensorSpec("x", np.dtype("float32"), ("batch", 3)), TensorSpec("ids", np.dtype("int64"), ("batch", 2))]


@pytest.fixture
def sample():
    return {"x": np.arange(6, dtype=np.float32).reshape(2, 3) / 4, "ids": np.arange(4, dtype=np.int64).reshape(2, 2)}


@pytest.fixture
def same():
    def check(actual, expected):
        assert set(actual) == set(expected)
        for name, value in expected.items():
            assert isinstance(actual[name], list) == isinstance(value, list)
            pairs = zip(actual[name], value, strict=True) if isinstance(value, list) else [(actual[name], value)]
            for actual_item, expected_item in pairs:
                assert (actual_item.dtype, actual_item.shape) == (expected_item.dtype, expected_item.shape)
                assert actual_item.flags.c_contiguous
                assert (
                    actual_item.tolist() == expected_item.tolist()
                    if expected_item.dtype.hasobject
                    else actual_item.tobytes() == expected_item.tobytes()
                )

    return check

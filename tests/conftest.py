import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WHYDIFF_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("WHYDIFF_CACHE_MB", "WHYDIFF_TRACEBACK", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"

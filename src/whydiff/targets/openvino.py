"""OpenVINO, in the precision that it chooses for the device."""

import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx_ir import DataType

from whydiff.emulator.arithmetic import Arithmetic
from whydiff.errors import TargetError
from whydiff.targets import cache
from whydiff.targets.build_settings import TargetRequest
from whydiff.targets.process import create_work_directory
from whydiff.targets.protocol import Adjustment, Target
from whydiff.targets.registry import INSTALL_OPENVINO
from whydiff.targets.worker import RunnerTarget, digest_cpu_info
from whydiff.tensors.spec import Feeds

_NARROW = {"bf16": (DataType.BFLOAT16,), "f16": (DataType.FLOAT16,)}
_FP32_CONFIG = '{"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}'


class OpenVino(RunnerTarget):
    files = ("openvino_runner.py", "runner_support.py")

    def __init__(self, request: TargetRequest) -> None:
        super().__init__(request)
        try:
            version = importlib.metadata.version("openvino")
        except importlib.metadata.PackageNotFoundError:
            raise TargetError(f"OpenVINO is not installed. Run {INSTALL_OPENVINO}.") from None
        self.name, self.device, self.is_exact = f"OpenVINO {version}", request.argument.upper() or "CPU", False
        self.identity_is_complete = self.device == "CPU"
        properties = self._query_device()
        self.name += f" on {properties['device']}"
        self.precision = properties["precision"]

    def _query_device(self) -> dict[str, str]:
        with create_work_directory() as directory:
            key, properties = self.create_cache_key("describe"), directory / "facts.json"
            if not (self.identity_is_complete and cache.fetch_entry(key, directory)):
                lines = self.call_runner("--describe", self.device).splitlines()
                properties.write_text(next(line for line in lines if line.startswith('{"device"')))
                cache.store_entry(key, directory)
            return dict(json.loads(properties.read_text()))

    @property
    def arithmetic(self) -> Arithmetic:  # type: ignore[override]
        return Arithmetic(obeys_types=False, may_narrow_to=_NARROW.get(self.precision, ()))

    @property
    def settings(self) -> Mapping[str, str]:  # type: ignore[override]
        return {"TF32": "off", "inference precision": self.precision}

    def get_identity(self) -> object:
        return super().get_identity(), digest_cpu_info()

    def list_options(self) -> list[str]:
        return [f"--device={self.device}", *["--full-precision"] * self.is_exact]

    def adjust(self, adjustment: Adjustment) -> Target | None:
        if adjustment == "full-precision" and self.precision in _NARROW:
            return self.copy_with(is_exact=True, precision="f32", advice=f"compile_model(..., config={_FP32_CONFIG})")
        return None

    def format_build_command(self, path: Path, samples: Sequence[Feeds]) -> str:
        return f"openvino.compile_model({str(path)!r}, {self.device!r}{f', {_FP32_CONFIG}' * self.is_exact})"

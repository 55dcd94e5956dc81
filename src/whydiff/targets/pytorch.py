"""A PyTorch program as a reference: a .pt2 file, a module, or something importable."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from whydiff.errors import MAX_QUOTE_LENGTH, TargetError
from whydiff.targets.pytorch_trace import Patches, Recorder, Trace, convert_to_array
from whydiff.tensors import Array, Feeds

# The parts of a .pt2 archive that torch loads by other means than torch.load. Its zip reader ignores case.
_UNSAFE_ENTRY = re.compile("custom_obj|opaque_obj|aotinductor", re.IGNORECASE)


def is_module(candidate: object) -> bool:
    return "torch" in sys.modules and isinstance(candidate, sys.modules["torch"].nn.Module)


class Program:
    def __init__(self, source: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        try:
            import torch
        except ImportError as error:
            raise TargetError("A PyTorch reference needs torch. Install it with `pip install torch`.") from error
        self._torch, self._inputs, self._outputs = torch, inputs, outputs
        self.paths: tuple[Path, ...] = ()
        # Whether a .pt2 file has training mode compiled into its operators, where eval() has no effect.
        self.is_training_compiled = False
        with _wrap_errors(f"Cannot load the PyTorch reference {source if isinstance(source, str) else ''}"):
            self._function = self._load_program(source) if isinstance(source, str) else source
        # By qualified name. The root's is empty, and a plain function has none.
        self.modules: dict[str, Any] = dict(self._function.named_modules()) if is_module(self._function) else {}

    def __call__(self, feeds: Feeds, training_modules: Collection[str] = ()) -> Feeds:
        outputs = self._run(feeds, training_modules, lambda tensors: nullcontext())
        return {name: np.array(o if isinstance(o, np.ndarray) else convert_to_array(o)) for name, o in outputs.items()}

    def trace(self, feeds: Feeds, summarize: Callable[[Array], Any], patches: Patches) -> Trace:
        recorder = Recorder(self.modules, summarize, patches)
        for name, output in self._run(feeds, patches.training_modules, recorder.record).items():
            recorder.trace.outputs[name] = recorder.get_index(self._torch.as_tensor(output))
        return recorder.trace

    def list_training_modules(self) -> list[str]:
        return [name for name, module in self.modules.items() if module.training]

    def list_parameter_types(self) -> set[str]:
        parameters = self._function.parameters() if self.modules else ()
        return {str(parameter.dtype).removeprefix("torch.") for parameter in parameters}

    def is_fp32_on_cpu(self) -> bool:
        parameters = list(self._function.parameters()) if self.modules else []
        return self.list_parameter_types() == {"float32"} and all(p.device.type == "cpu" for p in parameters)

    def _run(
        self,
        feeds: Feeds,
        training_modules: Collection[str],
        observe: Callable[[dict[str, Any]], AbstractContextManager[None]],
    ) -> dict[str, Any]:
        torch = self._torch
        weight = next(self._function.parameters(), None) if self.modules else None
        tensors = {}
        for name in self._inputs:
            array = feeds[name]
            is_float = "float" in array.dtype.name
            tensors[name] = torch.from_numpy(np.array(array, np.float32 if is_float and array.itemsize < 4 else None))
            if weight is not None:
                tensors[name] = tensors[name].to(weight.device, weight.dtype if is_float else None)
        parameters = inspect.signature(getattr(self._function, "forward", self._function)).parameters
        _check_input_count(parameters, self._inputs)
        with (
            _wrap_errors("The PyTorch reference fails on these inputs"),
            torch.no_grad(),
            self._isolate_state(training_modules),
            observe(tensors),
        ):
            by_name = tensors.keys() <= parameters.keys()
            result = self._function(**tensors) if by_name else self._function(*tensors.values())
        if hasattr(result, "keys") and (named := [name for name in self._outputs if name in result.keys()]):  # noqa: SIM118
            return {name: self._flatten_result(result[name])[0] for name in named}
        if not (outputs := self._flatten_result(result)):
            raise TargetError("The PyTorch reference returns no tensor. Make it return the model's outputs, in order.")
        return dict(zip(self._outputs, outputs, strict=False))

    @contextmanager
    def _isolate_state(self, training_modules: Collection[str]) -> Iterator[None]:
        """Sets all other modules to eval mode, as exporters do. Restores attributes, buffers and the random state."""
        modules = self.modules.values()
        states = [(module.training, dict(vars(module))) for module in modules]
        buffers = [(m, name, b) for m in modules for name, b in m.named_buffers(recurse=False)]
        try:
            for name, module in self.modules.items():
                module.training = name in training_modules
            for module, name, buffer in buffers:
                setattr(module, name, buffer.clone())
            with self._torch.random.fork_rng(devices=()):
                yield
        finally:
            for module, (mode, attributes) in zip(modules, states, strict=True):
                vars(module).update(attributes)
                module.training = mode
            for module, name, buffer in buffers:
                setattr(module, name, buffer)

    def _flatten_result(self, result: Any) -> list[Any]:
        if isinstance(result, self._torch.Tensor | np.ndarray):
            return [result]
        items = result.values() if isinstance(result, dict) else result if isinstance(result, list | tuple) else ()
        return [tensor for item in items for tensor in self._flatten_result(item)]

    def _load_program(self, spec: str) -> Any:
        if spec.endswith(".pt2"):
            self.paths = (Path(spec),)
            with zipfile.ZipFile(spec) as archive:
                if any(map(_UNSAFE_ENTRY.search, archive.namelist())):
                    raise ValueError("it holds pickled objects or compiled code, which whydiff does not load")
            # torch.export.load asks for weights_only=False, and this variable overrules that.
            with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
                exported = self._torch.export.load(spec)
            self.is_training_compiled = any(map(_is_training_operator, exported.graph.nodes))
            return self._torch.export.unflatten(exported)
        module_name, _, name = spec.rpartition(":")
        file = Path(module_name) if module_name.endswith(".py") else None
        self.paths = (file,) if file else ()
        with mock.patch.object(sys, "path", [str(file.parent if file else Path.cwd()), *sys.path]):
            found = getattr(_import_file(file) if file else importlib.import_module(module_name), name)
            parameters = () if is_module(found) else inspect.signature(found).parameters.values()
            # A function of no arguments builds the module.
            is_factory = not is_module(found) and all(p.default is not p.empty for p in parameters)
            return found() if is_factory else found


def _check_input_count(parameters: Mapping[str, inspect.Parameter], inputs: Sequence[str]) -> None:
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(required) > len(inputs):
        raise TargetError(
            f"The PyTorch reference requires the arguments ({', '.join(required)}), but the ONNX file has the inputs "
            f"({', '.join(inputs)}). Exporters remove an input that is unused, is no tensor, or that tracing froze. "
            "Export again, or give a wrapper module that takes the file's inputs."
        )


def _is_training_operator(node: Any) -> bool:
    """Whether an FX node is dropout with a probability above 0, or batch normalization, in training mode."""
    if not (schema := getattr(node.target, "_schema", None)) or not re.search("dropout|batch_norm", schema.name):
        return False
    values = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | node.kwargs
    return bool(values.get("train") and values.get("p")) or bool(values.get("training") and values.get("running_mean"))


def _import_file(file: Path) -> ModuleType:
    """Uses a unique name, since another module called `model` may be imported already."""
    spec = importlib.util.spec_from_file_location(f"whydiff_reference_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _wrap_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:MAX_QUOTE_LENGTH]
        advice = "Give FILE.pt2, or MODULE:NAME for a module, a function that builds one, or a function of the inputs."
        raise TargetError(f"{context}: {type(error).__name__}: {reason}. {advice}") from error

"""Records the tensors of one PyTorch forward pass, and replaces chosen ones while it runs."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from whydiff.records import Record
from whydiff.tensors import Array

# Tensor methods whose result is a Python object, which a tracing exporter stores as a constant.
_CONVERSIONS = frozenset({"item", "tolist", "numpy", "array", "bool", "int", "float", "index", "len"})


class TracedTensor(Record):
    operator: str
    # The qualified name of the innermost running module. The root's is empty.
    module: str
    # That module's arguments that are Python numbers, as "name=value".
    scalar_arguments: tuple[str, ...]
    source_line: str
    # Indices into `Trace.tensors`. Parameters and buffers are not recorded.
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    depends_on_input: bool
    summary: Any


class Conversion(Record):
    """An input-dependent tensor that became a Python object."""

    operator: str
    module: str
    source_line: str
    # The number of tensors recorded before it.
    position: int
    result_type: type
    # The result, if it is a bool.
    condition: bool | None


class Patches(Record):
    # By tensor index.
    results: Mapping[int, Array] = field(default_factory=dict)
    # By the index of the operator's first result, and the operand's index.
    operands: Mapping[tuple[int, int], Array] = field(default_factory=dict)
    # By index into `Trace.conversions`.
    conversions: Mapping[int, float] = field(default_factory=dict)
    # The names of modules that run in training mode.
    training_modules: frozenset[str] = frozenset()


@dataclass
class Trace:
    tensors: list[TracedTensor] = field(default_factory=list)
    conversions: list[Conversion] = field(default_factory=list)
    # By tensor index, the modules that receive it, and the modules that return it from the innermost outwards.
    received_by: dict[int, list[str]] = field(default_factory=dict)
    returned_by: dict[int, list[str]] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)


def convert_to_array(tensor: Any) -> Array:
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    array: Array = (tensor.float() if is_narrow else tensor).numpy(force=True)
    return array


class Recorder:
    def __init__(self, modules: Mapping[str, Any], summarize: Callable[[Array], Any], patches: Patches) -> None:
        import torch
        from torch.utils import _pytree, weak

        self.trace = Trace()
        self._torch, self._pytree = torch, _pytree
        self._modules, self._summarize, self._patches = modules, summarize, patches
        self._buffer_ids: set[int] = set()
        # The index and the version counter of each live tensor, and the last in-place result in each storage.
        self._indices = weak.WeakIdKeyDictionary()
        self._writers: dict[int, int] = {}
        self._stack: list[tuple[str, tuple[str, ...]]] = [("", ())]
        self._library_paths = (f"{Path(torch.__file__).parent}{os.sep}", __file__)
        self._is_in_hook = False

    @contextmanager
    def record(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        intercept = self._intercept

        class Mode(self._torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return intercept(function, args, kwargs or {})

        self._buffer_ids = {id(b) for module in self._modules.values() for b in module.buffers(recurse=False)}
        for tensor in inputs.values():
            self._append_tensor(tensor, "input", ())
        with ExitStack() as stack:
            for name, module in filter(lambda item: item[0], self._modules.items()):
                # A TorchScript module refuses hooks, so its operators count as its caller's.
                with suppress(RuntimeError):
                    enter, leave = (functools.partial(hook, name) for hook in (self._enter_module, self._exit_module))
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
            with Mode():
                yield

    def get_index(self, tensor: Any) -> int:
        """Records `tensor` first if no intercepted operator produced its current values."""
        if tensor not in self._indices:
            return self._append_tensor(tensor, "external", ())
        index, version = self._indices[tensor]
        if version == _get_version(tensor):
            return int(index)
        writer = self._writers.get(tensor.untyped_storage().data_ptr(), index)
        return self._append_tensor(tensor, "alias", (index, writer))

    def _enter_module(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        self._mark_boundary(name, (args, kwargs), self.trace.received_by)
        named = [*zip(inspect.signature(module.forward).parameters, args, strict=False), *kwargs.items()]
        self._stack.append((name, tuple(f"{key}={value}" for key, value in named if isinstance(value, int | float))))

    def _exit_module(self, name: str, module: Any, args: Any, result: Any) -> None:
        self._mark_boundary(name, result, self.trace.returned_by)
        self._stack.pop()

    def _mark_boundary(self, name: str, values: Any, modules: dict[int, list[str]]) -> None:
        self._is_in_hook = True
        for tensor in self._list_tensors(values):
            modules.setdefault(self.get_index(tensor), []).append(name)
        self._is_in_hook = False

    def _intercept(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_in_hook:
            return function(*args, **kwargs)
        # A property, such as Tensor.data, arrives as its descriptor's __get__.
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        # The operators of a .pt2 file have an overload's name as a suffix.
        operator = name.partition(".")[0].strip("_")
        tensors = [tensor for tensor in self._list_tensors((args, kwargs)) if not self._is_weight(tensor)]
        operands, position = tuple(map(self.get_index, tensors)), len(self.trace.tensors)
        replacements = {
            id(tensor): self._create_tensor(array, tensor)
            for tensor, index in zip(tensors, operands, strict=True)
            if (array := self._get_operand_patch(position, index)) is not None
        }
        if replacements:
            args, kwargs = self._pytree.tree_map(lambda item: replacements.get(id(item), item), (args, kwargs))
            tensors = [replacements.get(id(tensor), tensor) for tensor in tensors]
        versions = list(map(_get_version, tensors))
        result = function(*args, **kwargs)
        mutated = [tensor for tensor, version in zip(tensors, versions, strict=True) if _get_version(tensor) != version]
        for tensor in mutated:
            if (array := self._patches.results.get(len(self.trace.tensors))) is not None:
                tensor.copy_(self._create_tensor(array, tensor))
            self._writers[tensor.untyped_storage().data_ptr()] = self._append_tensor(tensor, operator, operands)

        def record_result(item: Any) -> Any:
            if self._list_tensors(item) and not self._is_weight(item) and all(item is not t for t in tensors):
                if (array := self._patches.results.get(len(self.trace.tensors))) is not None:
                    item = self._create_tensor(array, item)
                self._append_tensor(item, operator, operands)
            return item

        if self._list_tensors(result):
            return self._pytree.tree_map(record_result, result)
        if operator in _CONVERSIONS and any(self.trace.tensors[index].depends_on_input for index in operands):
            return self._append_conversion(operator, result)
        return result

    def _get_operand_patch(self, position: int, index: int) -> Array | None:
        """A tensor that no intercepted operator produced can be replaced only where it is read."""
        if self.trace.tensors[index].operator in ("external", "alias") and index in self._patches.results:
            return self._patches.results[index]
        return self._patches.operands.get((position, index))

    def _append_conversion(self, operator: str, result: Any) -> Any:
        replacement = self._patches.conversions.get(len(self.trace.conversions))
        conversion = Conversion(
            operator=operator,
            module=self._stack[-1][0],
            source_line=self._find_source_line(),
            position=len(self.trace.tensors),
            result_type=type(result),
            condition=result if isinstance(result, bool) else None,
        )
        self.trace.conversions.append(conversion)
        return result if replacement is None else type(result)(replacement)

    def _append_tensor(self, tensor: Any, operator: str, operands: tuple[int, ...]) -> int:
        tensors = self.trace.tensors
        self._indices[tensor] = len(tensors), _get_version(tensor)
        traced = TracedTensor(
            operator=operator,
            module=self._stack[-1][0],
            scalar_arguments=self._stack[-1][1],
            source_line=self._find_source_line(),
            operands=operands,
            shape=tuple(tensor.shape),
            depends_on_input=operator == "input" or any(tensors[index].depends_on_input for index in operands),
            summary=self._summarize(convert_to_array(tensor)),
        )
        tensors.append(traced)
        return len(tensors) - 1

    def _create_tensor(self, array: Array, template: Any) -> Any:
        return self._torch.from_numpy(np.array(array)).to(template.device, template.dtype)

    def _is_weight(self, tensor: Any) -> bool:
        is_state = isinstance(tensor, self._torch.nn.Parameter) or id(tensor) in self._buffer_ids
        return is_state and tensor not in self._indices

    def _list_tensors(self, values: Any) -> list[Any]:
        tensors = (item for item in self._pytree.tree_leaves(values) if isinstance(item, self._torch.Tensor))
        return list(filter(self._has_dense_values, tensors))

    def _has_dense_values(self, tensor: Any) -> bool:
        is_subclass = type(tensor).__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__
        is_special = is_subclass or tensor.is_nested or tensor.is_quantized or tensor.is_meta
        return not is_special and tensor.layout == self._torch.strided

    def _find_source_line(self) -> str:
        """The innermost frame of the user's code, or nothing if the model consists of torch's own modules."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_filename.startswith(self._library_paths):
            frame = frame.f_back
        if frame is None or frame.f_globals.get("__package__") == __package__:
            return ""
        path = Path(frame.f_code.co_filename)
        return f"{path.name}:{frame.f_lineno}" if path.suffix == ".py" else ""


def _get_version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)

#!/usr/bin/env python3
"""Builds an ONNX model with TensorRT 8.6, 10, 11 or TensorRT-RTX, and runs it.

    python3 tensorrt_runner.py MODEL.onnx INPUTS.npz OUTPUTS.npz [options]

The archives are keyed by tensor name, and hold bf16 as float32. For a directory of archives, it builds once and writes
a directory. The model's types are binding, unless one of trtexec's precision flags or --weaklyTyped is given.

Needs Python 3.8, numpy, TensorRT's Python bindings, and cuda-bindings or cuda-python.
Exit status: 1 where TensorRT refuses the model, 69 where it cannot run on this machine.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import json
import re
import sys
import time
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

PRECISIONS = ("fp16", "bf16", "int8", "fp8", "int4", "best")
# The flags that exist only where the builder may choose types.
WEAK_FLAGS = (*PRECISIONS, "calib", "precisionConstraints", "layerPrecisions", "layerOutputTypes")
TYPE_NAMES = {name: name.upper() for name in ("bf16", "fp8", "int8", "uint8", "int32", "int64", "bool")}
TYPE_NAMES.update(fp32="FLOAT", fp16="HALF")
STORAGE = {"FLOAT": "f4", "HALF": "f2", "BF16": "u2", "INT8": "i1", "UINT8": "u1", "INT32": "i4", "INT64": "i8"}
STORAGE.update(BOOL="?")
FLOATS = ("FLOAT", "HALF", "BF16")
# Bytes of unfused tensors that --internals saves. Chosen to bound host memory.
MAX_INTERNALS_BYTES = 256 << 20
# The major compute capability that introduced TF32 and bf16.
AMPERE_CAPABILITY = 8
# The repetitions and seconds after which timing stops. Chosen for a stable median at a small cost.
MAX_TIMED_RUNS, MAX_TIMED_SECONDS = 200, 1.0
# EX_UNAVAILABLE in sysexits.h.
UNAVAILABLE_STATUS = 69


class RunnerError(Exception):
    status = 1


class UnavailableError(RunnerError):
    status = UNAVAILABLE_STATUS


# Options


def parse_named_values(text: str) -> dict[str, str]:
    """Reads trtexec's `name:value,'other:name':value`."""
    pairs = {}
    for item in re.findall(r"(?:'[^']*'|[^,])+", text):
        match = re.fullmatch(r"(.+?):((?:[A-Za-z]:[\\/])?[^:]*)", item.strip())
        if not match:
            raise argparse.ArgumentTypeError(f"expected name:value, got {item!r}")
        pairs[match[1].strip("'")] = match[2]
    return pairs


def parse_named_shapes(text: str) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, value in parse_named_values(text).items():
        if not re.fullmatch(r"-?\d+(x-?\d+)*|scalar|", value):
            raise argparse.ArgumentTypeError(f"expected a shape such as 1x3x224x224 for {name}, got {value!r}")
        shapes[name] = tuple(int(size) for size in re.findall(r"-?\d+", value))
    return shapes


def parse_type_name(text: str) -> str:
    if text not in TYPE_NAMES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(TYPE_NAMES)}, got {text!r}")
    return TYPE_NAMES[text]


def parse_named_types(text: str) -> dict[str, list[str]]:
    return {name: list(map(parse_type_name, value.split("+"))) for name, value in parse_named_values(text).items()}


def parse_io_types(text: str) -> list[str | None]:
    return [parse_type_name(item.split(":")[0]) if ":" in item else None for item in text.split(",")]


def add_build_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("build settings, as in trtexec").add_argument
    for switch in (*PRECISIONS, "noTF32", "stronglyTyped", "distributiveIndependence", "pluginInstanceNorm"):
        add(f"--{switch}", action="store_true")
    for bound in ("shapes", "minShapes", "optShapes", "maxShapes"):
        add(f"--{bound}", type=parse_named_shapes, default={}, metavar="NAME:1x3,...")
    for per_layer in ("layerPrecisions", "layerOutputTypes"):
        add(f"--{per_layer}", type=parse_named_types, default={}, metavar="LAYER:fp32,...")
    for formats in ("inputIOFormats", "outputIOFormats"):
        add(f"--{formats}", type=parse_io_types, default=[], metavar="fp16:chw,...")
    add("--precisionConstraints", choices=("none", "prefer", "obey"))
    add("--calib", type=Path, metavar="CACHE")
    add("--sparsity", choices=("disable", "enable"))
    add("--builderOptimizationLevel", type=int, choices=range(6))
    add("--device", type=int, default=0)


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    add = parser.add_argument
    for path in ("model", "inputs", "outputs"):
        add(path, type=Path, nargs="?")
    add("--describe", action="store_true", help="only print the version and the device")
    add("--rtx", action="store_true", help="use TensorRT-RTX where TensorRT is installed too")
    add("--weaklyTyped", action="store_true", help="build as trtexec does without --stronglyTyped")
    add("--engine", action="store_true", help="MODEL is a built engine")
    add("--saveEngine", type=Path, metavar="FILE")
    add("--plugin", action="append", default=[], metavar="LIBRARY")
    add("--latency", type=Path, metavar="FILE", help="write the first sample's median latency in ms")
    add("--layers", type=Path, metavar="FILE.json", help="write the engine inspector's report")
    add("--internals", type=Path, metavar="FILE.npz", help="write the first sample's unfused tensors")
    add_build_options(parser)
    options = parser.parse_args(arguments)
    if not options.describe and options.outputs is None:
        parser.error("give MODEL, INPUTS.npz and OUTPUTS.npz")
    return options


def match_wildcard(table: Mapping[str, Any], name: str) -> Any:
    """The entry for `name`, or else that of the first key whose `*` makes it match."""
    patterns = (key for key in table if re.fullmatch(re.escape(key).replace(r"\*", ".*"), name))
    return table.get(name if name in table else next(patterns, name))


# Arrays


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def get_storage_dtype(dtype: Any) -> Any:
    if dtype.name not in STORAGE:
        raise RunnerError(f"{dtype.name} inputs and outputs are not supported. Cast them in the model.")
    return np.dtype(STORAGE[dtype.name])


def encode_input(name: str, array: Any, dtype: Any) -> Any:
    if dtype.name == "BF16":
        bits = array.astype(np.float32).view(np.uint32).astype(np.int64)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.array(np.where(np.isnan(array), 0x7FC0, nearest_even), np.uint16, order="C")
    stored = np.array(array, get_storage_dtype(dtype), order="C")
    if stored.dtype.kind != "f" and not np.array_equal(stored, array):
        raise RunnerError(f"The engine takes {name} as {stored.dtype}, which cannot hold the given values.")
    return stored


def decode_output(array: Any, dtype: Any) -> Any:
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32) if dtype.name == "BF16" else array


def get_input_array(sample: Mapping[str, Any], name: str) -> Any:
    if name not in sample:
        raise RunnerError(f"The engine needs the input {name!r}, but is given only: {', '.join(sample)}.")
    return sample[name]


# The libraries


class Cuda:
    def __init__(self, device: int) -> None:
        self.api = import_first(("cuda.bindings.runtime", "cuda.cudart"), "pip install cuda-bindings")
        try:
            self.call("cudaSetDevice", device)
            self.stream = self.call("cudaStreamCreate")
        except (RunnerError, RuntimeError) as error:
            raise UnavailableError(f"No usable NVIDIA GPU ({error}). Check the driver with nvidia-smi.") from error
        self.device = device
        self.allocations: list[int] = []

    def call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if int(status):
            raise RunnerError(f"{function} failed: {status.name}")
        return results[0] if results else None

    def get_capability(self) -> int:
        return int(self.call("cudaGetDeviceProperties", self.device).major)

    def allocate(self, size: int) -> int:
        # TensorRT requires an address even for an empty tensor.
        self.allocations.append(int(self.call("cudaMalloc", max(size, 1))))
        return self.allocations[-1]

    def release(self) -> None:
        while self.allocations:
            self.call("cudaFree", self.allocations.pop())

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.call("cudaMemcpy", destination, source, size, self.api.cudaMemcpyKind.cudaMemcpyDefault)
            # A copy from pageable memory may return before the data has reached the device.
            self.call("cudaStreamSynchronize", 0)

    def read(self, address: int, shape: Iterable[int], dtype: Any) -> Any:
        array = np.empty(tuple(shape), get_storage_dtype(dtype))
        self.copy(array.ctypes.data, address, array.nbytes)
        return decode_output(array, dtype)


def import_first(names: Sequence[str], install: str) -> Any:
    errors = []
    for name in names:
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            errors.append(error)
    cause = next((error for error in errors if not isinstance(error, ModuleNotFoundError)), errors[0])
    raise UnavailableError(f"Cannot import {names[0]} ({cause}). Install it: {install}")


class Library:
    """The TensorRT module, with a logger that keeps its errors."""

    def __init__(self, rtx: bool, plugins: Sequence[str]) -> None:
        names = ("tensorrt_rtx",) if rtx else ("tensorrt", "tensorrt_rtx")
        self.trt = trt = import_first(names, f"pip install {names[0].replace('_', '-')}")
        self.rtx = trt.__name__ == "tensorrt_rtx"
        self.name = f"TensorRT{'-RTX' if self.rtx else ''} {trt.__version__}"
        errors: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.WARNING):
                    print(f"[{severity.name}] {message}", file=sys.stderr)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.errors, self.logger = errors, Logger()
        # TensorRT keeps a bare pointer to its logger, and may use it until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.logger))
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(self.logger, "")
        for path in plugins:
            try:
                plugin = ctypes.CDLL(str(Path(path).resolve()), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise UnavailableError(f"Cannot load the plugin library: {error}") from error
            if hasattr(plugin, "getCreators") or hasattr(plugin, "getPluginCreators"):
                trt.get_plugin_registry().load_library(path)

    def require(self, result: Any, action: str) -> Any:
        """TensorRT signals failure with None or False, and says why only in its log."""
        if result is None or result is False:
            raise RunnerError(f"Cannot {action}: {self.errors[0] if self.errors else 'TensorRT gives no reason'}")
        self.errors.clear()
        return result

    def load(self, plan: Any) -> Any:
        self.runtime = self.trt.Runtime(self.logger)
        return self.require(self.runtime.deserialize_cuda_engine(plan), "load the engine")

    def describe_unsupported_flags(self, options: argparse.Namespace) -> str:
        """Why this version cannot build with these options, if it cannot."""
        flags = self.trt.BuilderFlag
        if self.rtx or not hasattr(flags, "FP16"):
            unsupported = [name for name in WEAK_FLAGS if getattr(options, name) not in (None, False, {}, "none")]
        else:
            unsupported = [
                name for name in PRECISIONS[:-1] if getattr(options, name) and not hasattr(flags, name.upper())
            ]
        if not unsupported:
            return ""
        return (
            f"{self.name} has no --{', --'.join(unsupported)}. Write the precision into the model with whydiff's "
            "--precision fp16, or predict that build with --target emulate."
        )


def describe_device(library: Library, cuda: Cuda, options: argparse.Namespace) -> dict[str, Any]:
    if library.rtx:
        # TensorRT-RTX supports only some GPUs, and says so only once it is given an engine.
        try:
            builder = library.trt.Builder(library.logger)
            network = builder.create_network(get_network_flags(library.trt, weak=False))
            tensor = network.add_input("x", library.trt.float32, (1,))
            network.mark_output(network.add_activation(tensor, library.trt.ActivationType.RELU).get_output(0))
            plan = builder.build_serialized_network(network, builder.create_builder_config())
            library.load(library.require(plan, "build an engine"))
        except (RunnerError, TypeError) as error:
            raise UnavailableError(f"{library.name} does not run on this GPU. {error}") from error
    return {
        "version": library.trt.__version__,
        "rtx": library.rtx,
        "device": bytes(cuda.call("cudaGetDeviceProperties", cuda.device).name).rstrip(b"\0").decode(),
        "capability": cuda.get_capability(),
        "driver": get_driver_version(cuda),
        "unsupported_flags": library.describe_unsupported_flags(options),
    }


def get_driver_version(cuda: Cuda) -> str:
    kernel_module = Path("/proc/driver/nvidia/version")
    release = re.search(r"\d{3}\.[\d.]+", kernel_module.read_text()) if kernel_module.exists() else None
    return f"{release[0] + ', ' if release else ''}CUDA {cuda.call('cudaDriverGetVersion')}"


# Building


def get_network_flags(trt: Any, weak: bool) -> int:
    known = trt.NetworkDefinitionCreationFlag.__members__
    if "STRONGLY_TYPED" in known and not weak:
        return 1 << int(known["STRONGLY_TYPED"])
    return 1 << int(known["EXPLICIT_BATCH"]) if "EXPLICIT_BATCH" in known else 0


def list_inputs(owner: Any) -> list[Any]:
    return [tensor for tensor in map(owner.get_input, range(owner.num_inputs)) if tensor is not None]


def list_outputs(owner: Any) -> list[Any]:
    return [tensor for tensor in map(owner.get_output, range(owner.num_outputs)) if tensor is not None]


def list_layers(network: Any) -> list[Any]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def computes_floats(layer: Any) -> bool:
    return all(tensor.dtype.name in FLOATS and not tensor.is_shape_tensor for tensor in list_outputs(layer))


def constrain_layer_types(trt: Any, network: Any, config: Any) -> None:
    """The nearest thing to strong typing before TensorRT 9."""
    layers = list_layers(network)
    if is_quantized(network):
        config.set_flag(trt.BuilderFlag.INT8)
    if not any(tensor.dtype.name == "HALF" for layer in layers for tensor in list_inputs(layer) + list_outputs(layer)):
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    # These layers have explicit types; a normalization's precision would also override its stash type.
    self_typed_layers = ("CAST", "IDENTITY", "CONSTANT", "QUANTIZE", "DEQUANTIZE", "NORMALIZATION")
    typed = [(layer, [tensor.dtype for tensor in list_outputs(layer)]) for layer in layers if computes_floats(layer)]
    for layer, types in typed:
        if types and layer.type.name not in self_typed_layers:
            layer.precision = types[0]
            for index, dtype in enumerate(types):
                layer.set_output_type(index, dtype)


def is_quantized(network: Any) -> bool:
    return any(layer.type.name in ("QUANTIZE", "DEQUANTIZE") for layer in list_layers(network))


def set_default_int8_ranges(network: Any) -> None:
    """Gives every tensor the int8 range that trtexec assigns without calibration: 2 or 4, by layer type."""
    limits: dict[str, float] = {}
    for layer in list_layers(network):
        read = 4.0 if layer.type.name == "CONCATENATION" else 2.0
        written = 2.0 if layer.type.name == "POOLING" else 4.0
        for tensors, limit in ((list_inputs(layer), read), (list_outputs(layer), written)):
            for tensor in tensors:
                chosen = limits.setdefault(tensor.name, limit)
                tensor.set_dynamic_range(-chosen, chosen)


def create_cache_calibrator(trt: Any, path: Path) -> Any:
    scales = path.read_bytes()

    class Calibrator(trt.IInt8EntropyCalibrator2):  # type: ignore[name-defined]
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, *names: Any) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return scales

        def write_calibration_cache(self, cache: Any) -> None:
            return None

    return Calibrator()


def allow_precisions(trt: Any, network: Any, config: Any, options: argparse.Namespace, capability: int) -> None:
    """Weak typing, as trtexec sets it up."""
    allowed = {name for name in PRECISIONS[:-1] if getattr(options, name)}
    allowed |= {"fp16", "bf16", "int8"} if options.best else set()
    for name in allowed - ({"bf16"} if capability < AMPERE_CAPABILITY else set()):
        if hasattr(trt.BuilderFlag, name.upper()):
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if "int8" in allowed and options.calib:
        config.int8_calibrator = create_cache_calibrator(trt, options.calib)
    elif "int8" in allowed and not is_quantized(network):
        set_default_int8_ranges(network)
    if options.precisionConstraints in (None, "none"):
        return
    config.set_flag(getattr(trt.BuilderFlag, f"{options.precisionConstraints.upper()}_PRECISION_CONSTRAINTS"))
    for layer in list_layers(network):
        # A wildcard skips the layers that hold shapes, indices or masks.
        floats = computes_floats(layer)
        precision = match_wildcard(options.layerPrecisions, layer.name)
        if precision and (floats or layer.name in options.layerPrecisions):
            layer.precision = getattr(trt.DataType, precision[0])
        types = match_wildcard(options.layerOutputTypes, layer.name)
        if types and (floats or layer.name in options.layerOutputTypes):
            for index, name in enumerate(types * layer.num_outputs if len(types) == 1 else types):
                layer.set_output_type(index, getattr(trt.DataType, name))


def set_io_types(trt: Any, tensors: Sequence[Any], types: list[str | None], weak: bool) -> None:
    for tensor, name in zip(tensors, types * len(tensors) if len(types) == 1 else types):
        if name not in FLOATS or tensor.dtype.name not in FLOATS or name == tensor.dtype.name:
            continue
        if not weak:
            raise RunnerError(f"A strongly typed build cannot make {tensor.name} {name}. Drop the IO format flags.")
        tensor.dtype = getattr(trt.DataType, name)


def get_shape_range(options: argparse.Namespace, name: str) -> tuple[Any, Any, Any] | None:
    """The min, opt and max that the options give an input. The missing ones are filled in as trtexec does."""
    tables = options.minShapes, options.optShapes, options.maxShapes
    low, optimum, high = (match_wildcard(table, name) for table in tables)
    optimum = optimum or high or low or match_wildcard(options.shapes, name)
    return (low or optimum, optimum, high or optimum) if optimum else None


def is_within(extent: Sequence[int], low: Sequence[int], high: Sequence[int]) -> bool:
    return len(extent) == len(low) and all(a <= size <= b for a, size, b in zip(low, extent, high))


def get_extent(array: Any, by_value: bool) -> tuple[int, ...]:
    """What a profile bounds: a shape tensor's values, and any other tensor's shape."""
    return tuple(int(size) for size in (array.ravel() if by_value else array.shape))


def create_profile(builder: Any, network: Any, samples: Sequence[Path], options: argparse.Namespace) -> Any:
    dynamic = [tensor for tensor in list_inputs(network) if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    seen: dict[str, list[tuple[int, ...]]] = {tensor.name: [] for tensor in dynamic}
    for path in samples:
        with np.load(path) as sample:
            for tensor in dynamic:
                seen[tensor.name].append(get_extent(get_input_array(sample, tensor.name), tensor.is_shape_tensor))
    profile = builder.create_optimization_profile()
    for tensor in dynamic:
        extents = seen[tensor.name]
        covering = tuple(map(min, zip(*extents))), extents[0], tuple(map(max, zip(*extents)))
        low, optimum, high = get_shape_range(options, tensor.name) or covering
        for extent in extents:
            if not is_within(extent, low, high):
                raise RunnerError(f"{tensor.name} is {extent}, outside {low} to {high}. Widen the shape flags.")
        (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(tensor.name, low, optimum, high)
    return profile


def build_model(library: Library, options: argparse.Namespace, samples: Sequence[Path], capability: int) -> Any:
    """The serialized engine."""
    trt, flags = library.trt, library.trt.BuilderFlag
    if library.describe_unsupported_flags(options):
        raise UnavailableError(library.describe_unsupported_flags(options))
    weak = options.weaklyTyped or any(getattr(options, name) for name in WEAK_FLAGS)
    weak = weak and not options.stronglyTyped and not library.rtx and hasattr(flags, "FP16")
    builder = trt.Builder(library.logger)
    network, config = builder.create_network(get_network_flags(trt, weak)), builder.create_builder_config()
    parser = trt.OnnxParser(network, library.logger)
    if options.pluginInstanceNorm:
        parser.clear_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    if not parser.parse_from_file(str(options.model)):
        library.errors[:0] = [str(parser.get_error(index)) for index in range(parser.num_errors)]
        library.require(None, "parse the model")
    library.errors.clear()

    profile = create_profile(builder, network, samples, options)
    config.add_optimization_profile(profile)
    set_io_types(trt, list_inputs(network), options.inputIOFormats, weak)
    set_io_types(trt, list_outputs(network), options.outputIOFormats, weak)
    if weak:
        allow_precisions(trt, network, config, options, capability)
        if options.calib:
            config.set_calibration_profile(profile)
    elif not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        constrain_layer_types(trt, network, config)
    if options.noTF32:
        config.clear_flag(flags.TF32)
    if options.sparsity == "enable":
        config.set_flag(flags.SPARSE_WEIGHTS)
    if options.distributiveIndependence:
        config.set_flag(flags.DISTRIBUTIVE_INDEPENDENCE)
    if options.builderOptimizationLevel is not None:
        config.builder_optimization_level = options.builderOptimizationLevel
    if options.layers:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if options.internals and hasattr(network, "mark_unfused_tensors_as_debug_tensors"):
        network.mark_unfused_tensors_as_debug_tensors()
    return library.require(builder.build_serialized_network(network, config), "build the engine")


# Running


def create_output_allocator(trt: Any, cuda: Cuda) -> Any:
    """Provides the memory of an output whose shape depends on the data."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
        address, size, shape = 0, -1, (0,)

        def reallocate_output(self, name: str, memory: Any, size: int, *alignment_and_stream: Any) -> int:
            if size > self.size:
                self.address, self.size = cuda.allocate(size), size
            return self.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


def create_debug_listener(trt: Any, cuda: Cuda, found: dict[str, Any]) -> Any:
    class Listener(trt.IDebugListener):  # type: ignore[name-defined]
        remaining_bytes = MAX_INTERNALS_BYTES

        def process_debug_tensor(self, address: int, _: Any, dtype: Any, shape: Any, name: str, stream: int) -> bool:
            size = 4 * int(np.prod(tuple(shape), dtype=np.int64))
            if dtype.name in STORAGE and 0 <= size <= self.remaining_bytes:
                self.remaining_bytes -= size
                cuda.call("cudaStreamSynchronize", stream)
                found[name] = cuda.read(address, shape, dtype)
            return True

    return Listener()


class Execution:
    """An engine, bound to one sample at a time."""

    def __init__(self, library: Library, cuda: Cuda, engine: Any) -> None:
        self.library, self.cuda, self.engine = library, cuda, engine
        self.context = library.require(engine.create_execution_context(), "create an execution context")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name).name == "INPUT"]
        self.outputs = [name for name in names if name not in self.inputs]
        self.on_host: dict[str, Any] = {}
        self.allocators: dict[str, Any] = {}
        for name in names:
            if engine.get_tensor_format(name).name != "LINEAR":
                raise RunnerError(f"{name} has the layout {engine.get_tensor_format(name).name}. Rebuild it as chw.")

    def select_profile(self, arrays: Mapping[str, Any]) -> None:
        """Activates the first profile that takes these inputs. Without one, binding fails."""
        engine = self.engine
        shaped = [name for name in self.inputs if -1 in tuple(engine.get_tensor_shape(name))]
        for index in range(engine.num_optimization_profiles):
            ranges = {name: engine.get_tensor_profile_shape(name, index) for name in shaped}
            if all(is_within(arrays[name].shape, tuple(ranges[name][0]), tuple(ranges[name][2])) for name in shaped):
                if index != self.context.active_optimization_profile:
                    self.context.set_optimization_profile_async(index, int(self.cuda.stream))
                return

    def bind_address(self, name: str, array: Any) -> int:
        if self.engine.get_tensor_location(name).name == "HOST":
            self.on_host[name], address = array, array.ctypes.data
        else:
            address = self.cuda.allocate(array.nbytes)
        self.library.require(self.context.set_tensor_address(name, address), f"bind {name}")
        return int(address)

    def bind(self, sample: Mapping[str, Any]) -> None:
        engine, context = self.engine, self.context
        self.cuda.release()
        dtypes = {name: engine.get_tensor_dtype(name) for name in self.inputs}
        arrays = {name: encode_input(name, get_input_array(sample, name), dtype) for name, dtype in dtypes.items()}
        self.select_profile(arrays)
        for name, array in arrays.items():
            self.library.require(context.set_input_shape(name, array.shape), f"give {name} the shape {array.shape}")
            address = self.bind_address(name, array)
            if name not in self.on_host:
                self.cuda.copy(address, array.ctypes.data, array.nbytes)
        # TensorRT may need the addresses of shape tensors before it can work out any other shape.
        for name in sorted(self.outputs, key=engine.is_shape_inference_io, reverse=True):
            shape = tuple(engine.get_tensor_shape(name))
            shape = tuple(context.get_tensor_shape(name)) if -1 in shape else shape
            if name in self.allocators or -1 in shape:
                allocator = create_output_allocator(self.library.trt, self.cuda)
                context.set_output_allocator(name, allocator)
                self.allocators[name] = allocator
            else:
                self.bind_address(name, np.empty(shape, get_storage_dtype(engine.get_tensor_dtype(name))))

    def execute(self) -> None:
        self.library.require(self.context.execute_async_v3(int(self.cuda.stream)), "run the engine")
        self.cuda.call("cudaStreamSynchronize", self.cuda.stream)

    def read(self, name: str) -> Any:
        dtype, allocator = self.engine.get_tensor_dtype(name), self.allocators.get(name)
        if allocator:
            return self.cuda.read(allocator.address, allocator.shape, dtype)
        return self.cuda.read(self.context.get_tensor_address(name), self.context.get_tensor_shape(name), dtype)

    def read_internals(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if hasattr(type(self.context), "unfused_tensors_debug_state"):
            self.context.set_debug_listener(create_debug_listener(self.library.trt, self.cuda, found))
            self.context.unfused_tensors_debug_state = True
            self.execute()
            self.context.unfused_tensors_debug_state = False
        return found

    def measure_latency_ms(self) -> float:
        durations: list[float] = []
        while len(durations) < MAX_TIMED_RUNS and sum(durations) < MAX_TIMED_SECONDS:
            start = time.perf_counter()
            self.execute()
            durations.append(time.perf_counter() - start)
        return 1e3 * float(np.median(durations))


def run(options: argparse.Namespace) -> None:
    library, cuda = Library(options.rtx, options.plugin), Cuda(options.device)
    if options.describe:
        print(json.dumps(describe_device(library, cuda, options)))
        return
    jobs = {options.inputs: options.outputs}
    if options.inputs.is_dir():
        options.outputs.mkdir(exist_ok=True)
        jobs = {path: options.outputs / path.name for path in sorted(options.inputs.glob("*.npz"))}
    if options.engine:
        plan = options.model.read_bytes()
    else:
        plan = build_model(library, options, list(jobs), cuda.get_capability())
    if options.saveEngine:
        options.saveEngine.write_bytes(plan)
    execution = Execution(library, cuda, library.load(plan))
    del plan
    for index, (source, destination) in enumerate(jobs.items()):
        with np.load(source) as sample:
            execution.bind(sample)
        execution.execute()
        save_arrays(destination, {name: execution.read(name) for name in execution.outputs})
        if index == 0 and options.latency:
            options.latency.write_text(str(execution.measure_latency_ms()))
        if index == 0 and options.internals:
            save_arrays(options.internals, execution.read_internals())
    if options.layers:
        inspector = execution.engine.create_engine_inspector()
        report = inspector.get_engine_information(library.trt.LayerInformationFormat.JSON)
        options.layers.write_text(report, encoding="utf-8")


def main() -> int:
    try:
        run(parse_options())
    except (RunnerError, OSError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return getattr(error, "status", 1)
    return 0


if __name__ == "__main__":
    # A copy of this file that is named tensorrt.py, or lies beside a cuda.py, must not hide the real modules.
    if Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
        del sys.path[0]
    sys.exit(main())

"""Parses a trtexec command line. Each flag is honoured, refused, named in a note, or has no numerical effect."""
# ruff: noqa: SIM905

import argparse
import difflib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from whydiff.errors import UsageError
from whydiff.targets.build_settings import SHAPE_BOUNDS, BuildSettings, parse_build_options
from whydiff.targets.runners.tensorrt_runner import PRECISIONS, WEAK_FLAGS, parse_named_values
from whydiff.targets.shell import split_commands

_SUPPORTED_FLAGS = frozenset(vars(parse_build_options([])))
_PLUGINS = ("plugins", "staticPlugins", "dynamicPlugins")
_READ = (*_PLUGINS, "loadInputs", "profile", "useProfile")
_NO_NUMERICAL_EFFECT = frozenset(
    """onnx saveEngine verbose v help h explicitBatch explicitPrecision buildOnly skipInference iterations warmUp
    duration sleepTime idleTime avgRuns percentile streams infStreams threads exposeDMA useSpinWait noSpinWait
    useCudaGraph noCudaGraph useManagedMemory includeDataTransfers separateProfileRun timeDeserialize timeRefit
    dumpOutput dumpProfile dumpLayerInfo dumpRefit dumpRawBindingsToFile dumpOptimizationProfile dumpKernelText
    exportOutput exportProfile exportTimes exportLayerInfo profilingVerbosity nvtxMode monitorMemory tempdir
    tempfileControls allocationStrategy persistentCacheRatio asyncFileReader getPlanVersionOnly excludeLeanRuntime
    leanDLLPath useRuntime setPluginsToSerialize ignoreParsedPluginLibs saveDebugTensors saveAllDebugTensors
    markUnfusedTensorsAsDebugTensors loadRefOutputs refPair atol rtol accuracyAlgorithm accuracyThreshold consistency
    noCompilationCache allowGPUFallback reportCapabilityDLA nativeInstanceNorm ni cpuOnly runtimeCacheFile""".split()
)
_KERNEL_SELECTION = frozenset(
    """workspace memPoolSize tacticSources timingCacheFile noBuilderCache errorOnTimingCacheMiss minTiming avgTiming
    heuristic preview maxAuxStreams maxTactics tilingOptimizationLevel l2LimitForTiling directIO refit refitFromOnnx
    versionCompatible vc hardwareCompatibilityLevel runtimePlatform allowWeightStreaming weightStreamingBudget
    markDebug decomposableAttentions enablePluginOverride restricted calibProfile minShapesCalib optShapesCalib
    maxShapesCalib setBuildRoute computeCapabilities useGpu specializeStrategyDS rtxCudaGraphStrategy""".split()
)
_NOTED = {
    "loadEngine": "--loadEngine is not applied. To run that engine, give --target engine:FILE.",
    "noDataTransfers": "With --noDataTransfers trtexec neither feeds the inputs nor reads the outputs back.",
}
_REFUSAL_REASONS = {
    "useDLACore layerDeviceTypes buildDLAStandalone adjustForDLA uint8AsymmetricQuantizationDLA": (
        "whydiff does not model the DLA. Drop the flag, and reach that engine with --target command: or recorded:"
    ),
    "safe safetyPlugins remoteAutoTuningConfig": "whydiff cannot drive the safety runtime. Drop the flag",
    "stripWeights stripAllWeights weightless": "such an engine has no weights to compute with. Drop the flag",
    "batch maxBatch deploy model output uff uffInput uffNHWC": "it is not for ONNX models. Drop the flag",
    "tuneBuildRoutes tuneBuildRouteFile": "it makes many engines. Give the best one as --target engine:FILE",
}
_REFUSED = {flag: reason for flags, reason in _REFUSAL_REASONS.items() for flag in flags.split()}
_KNOWN = {*_SUPPORTED_FLAGS, *_READ, *_NO_NUMERICAL_EFFECT, *_KERNEL_SELECTION, *_NOTED, *_REFUSED}
_ALIASES = {"pi": "pluginInstanceNorm"}
# A path to the executable, a notebook's !trtexec, or a variable such as ${TRTEXEC} or %TRTEXEC_PATH%.
_PROGRAM = re.compile(
    r"(?!-)(?:.*[\\/]|!?(?:\$env:|[$%]?[{(]?))(?:trtexec|(?P<rtx>tensorrt_rtx))(?:\.exe|_(?:bin|path|exe|cmd))?[%})]?",
    re.IGNORECASE,
)
_LOG_PREFIX = re.compile(r"\s*&&&& \w+ (\S+)([^#]*)#")

# The name without dashes, and the value. A switch has the value None.
_Flag = tuple[str, str | None]


def parse_trtexec(text: str) -> BuildSettings:
    """Parses bare flags, a command line pasted from a shell, or the line that trtexec echoes into its log."""
    major, rtx, command_line = None, False, text
    if prefix := _LOG_PREFIX.match(text):
        # The version is 8601 for 8.6.1, and 100500 for 10.5.0.
        version = re.search(r" v(\d\d(?=\d{4})|\d)", prefix[2])
        major = int(version[1]) if version else None
        rtx, command_line = "rtx" in prefix[0].lower(), text[prefix.end() :]
    commands = split_commands(command_line, _PROGRAM) or [[]]
    command = max(commands, key=_rank_command)
    program = _PROGRAM.fullmatch(command[0]) if command else None
    arguments = command[1:] if program else command
    parsed_flags = _parse_flags(arguments)
    notes = [*_describe_ignored_flags(text, arguments)]
    if any("NVIDIA_TF32_OVERRIDE=0" in tokens for tokens in commands[: commands.index(command)]):
        parsed_flags.append(("noTF32", None))

    flags = _select_supported_flags(parsed_flags)
    notes += [_NOTED[name] for name, _ in parsed_flags if name in _NOTED]
    if unapplied := dict.fromkeys(name for name, _ in parsed_flags if name in _KERNEL_SELECTION):
        notes.append(f"Not applied: --{', --'.join(unapplied)}. The engine that you build may use other kernels.")
    notes += _validate_flags(flags)
    notes += _describe_repeated_flags(parsed_flags)
    if any(name == "profile" for name, _ in parsed_flags):
        notes.append("Of the optimisation profiles, only the one that --useProfile selects is built.")
    try:
        inputs = [parse_named_values(value or "") for name, value in parsed_flags if name == "loadInputs"]
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--trtexec: --loadInputs: {error}.") from error
    return BuildSettings(
        flags,
        notes=tuple(notes),
        load_inputs=tuple(f"{name}={file}" for files in inputs[:1] for name, file in files.items()),
        plugins=tuple(Path(value) for name, value in parsed_flags if name in _PLUGINS and value),
        major=major,
        rtx=rtx or bool(program and program["rtx"]),
    )


def _rank_command(tokens: list[str]) -> tuple[bool, bool]:
    """Ranks trtexec with flags first, then bare flags, then trtexec without flags."""
    has_program = bool(tokens and _PROGRAM.fullmatch(tokens[0]))
    return any(token.startswith("-") for token in tokens[has_program:][:1]), has_program


def _describe_ignored_flags(text: str, arguments: list[str]) -> Iterator[str]:
    """Names each flag in `text` that did not become one of `format_arguments`, independently of the tokenizer."""
    # Inside a word, as in the path models--org--name, only the name of a known flag counts.
    matches = re.finditer(r"(?:(?<!\w)|(?P<embedded>))--(?P<name>[A-Za-z]\w*(?:-\w+)*)", text)
    ignored = Counter(match["name"] for match in matches if match["embedded"] is None or match["name"] in _KNOWN)
    ignored -= Counter(token.partition("=")[0].removeprefix("--") for token in arguments)
    if ignored:
        yield f"Ignored: --{', --'.join(ignored)} (in a comment, in a value, or outside the first trtexec command)."


def _describe_repeated_flags(parsed_flags: list[_Flag]) -> Iterator[str]:
    counts = Counter(name for name, _ in dict.fromkeys(parsed_flags))
    for name, count in counts.items():
        is_per_profile = name in SHAPE_BOUNDS and "profile" in counts
        if count > 1 and name in {*_SUPPORTED_FLAGS, "loadInputs", "useProfile"} and not is_per_profile:
            yield f"--{name} has {count} values. Only the {'first' if name == 'loadInputs' else 'last'} is applied."


def _parse_flags(tokens: list[str]) -> list[_Flag]:
    flags: list[_Flag] = []
    for token in tokens:
        if not token.startswith("-"):
            raise UsageError(f"--trtexec: {token!r} is not a flag. Write values as --flag=value.")
        name, equals, value = token.lstrip("-").partition("=")
        name = _ALIASES.get(name, name)
        if name not in _KNOWN:
            matches = difflib.get_close_matches(name.lower(), {known.lower() for known in _KNOWN}, 1)
            suggestions = [f"Did you mean --{known}?" for known in _KNOWN if known.lower() in matches]
            raise UsageError(f"--trtexec: unknown flag --{name}. {suggestions[0] if suggestions else 'Drop it.'}")
        if name in _REFUSED and (name, value) != ("useDLACore", "-1"):
            raise UsageError(f"--trtexec: cannot honour --{name}, because {_REFUSED[name]}.")
        if name in _READ and not value:
            raise UsageError(f"--trtexec: --{name} has no value. Write --{name}=VALUE.")
        flags.append((name, value if equals else None))
    return flags


def _select_supported_flags(parsed_flags: list[_Flag]) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    selected_profile = profile = dict(parsed_flags).get("useProfile") or "0"
    for name, value in parsed_flags:
        if name == "profile":
            profile = value or "0"
        elif name in _SUPPORTED_FLAGS and (name not in SHAPE_BOUNDS or profile == selected_profile):
            flags[name] = value
    return flags


def _validate_flags(flags: dict[str, str | None]) -> list[str]:
    """Raises UsageError for unsupported `flags`, deletes those that trtexec ignores, and returns the notes."""
    if flags.get("sparsity") == "force":
        raise UsageError("--trtexec: --sparsity=force overwrites half the weights, and is for timing only. Drop it.")
    options, notes = BuildSettings(flags).options, []
    if "INT8" in options.inputIOFormats + options.outputIOFormats:
        raise UsageError("--trtexec: int8 IO formats need scales that whydiff does not have. Drop them.")
    formats = ",".join(filter(None, (flags.get("inputIOFormats"), flags.get("outputIOFormats"))))
    if any(item.split(":")[-1] != "chw" for item in formats.split(",") if item):
        notes.append("The IO formats' layouts are not applied: inputs and outputs stay in chw.")
    if options.stronglyTyped:
        if refused := [name for name in flags if name in WEAK_FLAGS and name not in PRECISIONS[:-1]]:
            raise UsageError(f"--trtexec: --{refused[0]} contradicts --stronglyTyped. Drop one of them.")
        for name in [name for name in flags if name in PRECISIONS]:
            del flags[name]
            notes.append(f"--{name} has no effect beside --stronglyTyped.")
    if (options.layerPrecisions or options.layerOutputTypes) and options.precisionConstraints in (None, "none"):
        notes.append("Per-layer precisions bind nothing without --precisionConstraints=obey.")
    elif options.layerPrecisions or options.layerOutputTypes:
        notes.append("Per-layer precisions apply to real builds only. Predictions do not take them into account.")
    return notes

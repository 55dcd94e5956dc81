from __future__ import annotations

import random
import shlex
from pathlib import Path

import numpy as np
import pytest
from onnx_ir import DataType

from whydiff.emulator.arithmetic import TENSORRT
from whydiff.errors import UsageError
from whydiff.targets.build_settings import BuildSettings
from whydiff.targets.trtexec import parse_trtexec

HALF, BRAIN = DataType.FLOAT16, DataType.BFLOAT16
INVOCATIONS = [
    *(f"{prompt}trtexec" for prompt in ("", "# ", "$ ", "> ", "!", "user@host:~$ ", "(venv) root@host:/w# ")),
    *(f"{prompt}trtexec.exe" for prompt in ("PS C:\\> ", "PS C:\\R&D> & .\\", "C:\\>", "C:\\My Models>")),
    *("$TRTEXEC", '"${TRTEXEC}"', "%TRTEXEC%", "$env:TRTEXEC", "<TensorRT root>/bin/trtexec", "$(which trtexec)"),
    *("[root@host w]# trtexec", "which trtexec && trtexec", "user@host:~$", ""),
]
PATH_FLAGS = [
    *("--onnx=<model.onnx>", "--onnx=<path to model>", "--onnx=C:\\R&D\\m.onnx", "--onnx=C:\\O'Brien\\m.onnx"),
    *("--onnx=my\\ model.onnx", '--onnx="a #1 | b.onnx"', "--tempdir=C:\\temp\\", "--onnx=models--org--name/m#1.onnx"),
]
SEPARATORS = [" ", " \\\n  ", "\\\r\n", " ^\nMore? ", " `\n>> ", " \\\n> ", " \\ ", " \\\n # it's slow\n ", " `# why` "]


@pytest.mark.parametrize(
    "line",
    [
        "--fp16 --shapes=x:2x3",
        "$ sudo /usr/src/tensorrt/bin/trtexec --onnx='my model.onnx' \\\n  --fp16 \\\r\n --shapes=x:2x3 > log 2>&1",
        "cd models && CUDA_VISIBLE_DEVICES=1 trtexec --fp16 \\ --shapes='x:2x3' 2>&1 | tee -a log",
        "&&&& RUNNING TensorRT.trtexec [TensorRT v100500] [b18] # trtexec --onnx=m.onnx --fp16 --shapes=x:2x3",
        '"C:\\Program Files\\TensorRT\\trtexec.exe" --onnx=C:\\m.onnx ^\n --fp16 --shapes="x":2x3 --verbose',
        "trtexec --fp16 --shapes=\\'x\\':2x3  # fast",
        *(f"{prefix} --fp16 --shapes=x:2x3" for prefix in INVOCATIONS),
        *(f"trtexec {path} --fp16 {path} --shapes=x:2x3" for path in PATH_FLAGS),
        *(f"# trtexec{separator}--fp16{separator}--shapes=x:2x3" for separator in SEPARATORS),
        "# Don't run trtexec on the host\n$ sudo \\\n> trtexec --fp16 \\\n> --shapes=x:2x3 \\\n > log",
    ],
)
def test_the_ways_a_line_is_pasted(line):
    build = parse_trtexec(line)
    assert (build.precisions, build.shapes, build.notes) == (["fp16"], {"x": (2, 3)}, ())


@pytest.mark.parametrize(
    ("line", "obeys", "narrow", "invented"),
    [
        ("", False, (), False),
        ("--stronglyTyped", True, (), False),
        ("--stronglyTyped --fp16", True, (), False),
        ("--fp16", False, (HALF,), False),
        ("--bf16 --fp16", False, (HALF, BRAIN), False),
        ("--best", False, (HALF, BRAIN), True),
        ("--int8", False, (), True),
        ("--best --calib=scales", False, (HALF, BRAIN), False),
        ("&&&& PASSED TensorRT.trtexec [TensorRT v8601] # trtexec --best", False, (HALF,), True),
        ("&&&& PASSED TensorRT.trtexec [TensorRT v110100] # trtexec --onnx=m.onnx", True, (), False),
        ("tensorrt_rtx --onnx=m.onnx", True, (), False),
    ],
)
def test_arithmetic(line, obeys, narrow, invented):
    arithmetic = parse_trtexec(line).arithmetic(quantized=False)
    assert (arithmetic.obeys_types, arithmetic.may_narrow_to, arithmetic.uncalibrated_int8) == (obeys, narrow, invented)
    assert not parse_trtexec(line).arithmetic(quantized=True).uncalibrated_int8


def test_tf32():
    assert BuildSettings().arithmetic(False) == TENSORRT
    assert not parse_trtexec("--noTF32").arithmetic(False).tf32
    assert not parse_trtexec("NVIDIA_TF32_OVERRIDE=0 trtexec --verbose").arithmetic(False).tf32


def test_shapes_inputs_and_plugins():
    build = parse_trtexec(
        "--minShapes='a:0':1x3,b:1 --maxShapes='a:0':8x3,b:4 --shapes=b:2 --staticPlugins=C:\\ops.dll "
        "--loadInputs='a:0':C:\\data\\a.bin,b:b.bin"
    )
    assert build.shapes == {"a:0": (8, 3), "b": (2,)}
    assert build.load_inputs == ("a:0=C:\\data\\a.bin", "b=b.bin")
    assert build.plugins == (Path("C:\\ops.dll"),)
    assert parse_trtexec("--profile=0 --optShapes=x:1 --profile=1 --optShapes=x:5 --useProfile=1").shapes == {"x": (5,)}


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("--tacticSources=-CUDNN --memPoolSize=workspace:1G", "Not applied: --tacticSources, --memPoolSize"),
        ("--fp16 --layerPrecisions=*norm*:fp32", "bind nothing"),
        ("--fp16 --layerPrecisions=a:fp32 --precisionConstraints=obey", "real builds only"),
        ("--inputIOFormats=fp16:hwc8", "layouts are not applied"),
        ("--stronglyTyped --int8", "--int8 has no effect"),
        ("--loadEngine=m.plan", "engine:FILE"),
        ("trtexec --fp16 \\\n # --int8 \\\n --noTF32", "Ignored: --int8 ("),
        ("# trtexec --int8\ntrtexec --fp16", "Ignored: --int8 ("),
        ("trtexec --fp16\ntrtexec --int8", "Ignored: --int8 ("),
        ("docker run --rm image trtexec --fp16 | tee --append log", "Ignored: --rm, --append ("),
        ("--onnx=m.onnx--fp16 --saveEngine='a --int8'", "Ignored: --fp16, --int8 ("),
        ("--shapes=x:1 --shapes=x:2", "Only the last"),
        ("--loadInputs=a:a.bin --loadInputs=b:b.bin", "Only the first"),
    ],
)
def test_what_is_not_followed_is_noted(line, note):
    assert note in " ".join(parse_trtexec(line).notes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--notf32", "Did you mean --noTF32"),
        ("--shapes x:1", "not a flag"),
        ("--shapes=x:1*3", "expected a shape"),
        ("--shapes", "--shapes"),
        ("--staticPlugins", "no value"),
        ("trtexec --fp16 $TRTEXEC_FLAGS --int8", "not a flag"),
        ("--fp16=0", "--fp16"),
        ("--loadInputs=x.bin", "name:value"),
        ("--layerPrecisions=a:half", "expected one of"),
        ("--useDLACore=0", "DLA"),
        ("--sparsity=force", "timing only"),
        ("--best --stronglyTyped", "contradicts"),
        ("--outputIOFormats=int8:chw", "scales"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(UsageError, match=message):
        parse_trtexec(line)


def test_escaped_spaces_and_apostrophes_are_kept_in_values():
    build = parse_trtexec("--plugins=my\\ ops.so --plugins=C:\\O'Brien\\R&D's.dll")
    assert build.plugins == (Path("my ops.so"), Path("C:\\O'Brien\\R&D's.dll"))


@pytest.mark.parametrize("well_formed", [True, False])
def test_every_flag_is_honoured_refused_or_noted(well_formed):
    rng, accepted_count = random.Random(0), 0
    switches = ["fp16", "bf16", "int8", "noTF32", "fp8"]
    noise = [*"#|&;<>'\"`^\\\n$", " # ", " | tee ", " && ", " > ", " trtexec ", " --onnx=", "\n$ ", "\nC:\\"]
    for _ in range(1000):
        text = rng.choice(INVOCATIONS)
        for flag in rng.sample([*(f"--{name}" for name in switches), *rng.sample(PATH_FLAGS, 2)], 7):
            is_noisy = not well_formed and rng.random() < 0.3
            text += "".join(rng.choices([*noise, " "], k=2)) if is_noisy else rng.choice(SEPARATORS)
            text += flag
        try:
            build = parse_trtexec(text)
        except UsageError:
            assert not well_formed, text
            continue
        accepted_count += 1
        for name in switches:
            assert name in build.flags or (not well_formed and f"--{name}" in " ".join(build.notes)), text
    assert accepted_count > 300


def test_adjustments():
    best = parse_trtexec("--best --precisionConstraints=obey --shapes=x:4")
    no_int8, advice = best.adjust("no-int8", quantized=False)
    assert (no_int8.precisions, advice) == (["fp16", "bf16"], "--fp16 --bf16 in place of --best")
    typed, _ = best.adjust("as-typed", quantized=False)
    assert typed.format_arguments() == ["--shapes=x:4", "--stronglyTyped"]
    assert typed.adjust("as-typed", False) is best.adjust("no-int8", quantized=True) is None


def test_the_command_suits_the_version(make):
    model = make("(float16[n, 2] x, float[2] b) => (float[n, 2] y) { f = Cast<to=1>(x)  y = Mul(f, b) }")
    samples = [{"x": np.ones((n, 2)), "b": np.ones(2)} for n in (2, 1, 4)]

    def create_argv(**version):
        return shlex.split(BuildSettings(**version).format_command(model, Path("new model.onnx"), samples))

    files = ["--onnx=new model.onnx", "--saveEngine=new model.engine"]
    shapes = ["--minShapes=x:1x2", "--optShapes=x:2x2", "--maxShapes=x:4x2"]
    assert create_argv() == ["trtexec", *files, "--stronglyTyped", *shapes]
    assert create_argv(major=1, rtx=True) == ["tensorrt_rtx", *files, *shapes]
    assert create_argv(major=8)[3:6] == ["--fp16", "--precisionConstraints=obey", "--layerPrecisions=/y[0]:fp32"]

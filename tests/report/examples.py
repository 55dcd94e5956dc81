"""Reports with invented figures: one for each command, a crowded one, and random ones."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from whydiff.metrics.summaries import ProfilePoint, ValueRange
from whydiff.report import FORMAT_VERSION, BuildCost, Comparison, Pair, Report, Reproducer
from whydiff.report.results import Change, Finding, Fix, Neighbour, OutputResult

SPECIAL_NAMES = (
    "[bold red]x[/] [/nothing] :smile: [link=a]b[/link]",
    "</title></text></svg><script>document.title='ran'</script><img src=x onerror=alert(1)>",
    '" onload="alert(1)" \' {{ 7 * 7 }} &amp;',
    "\x1b[2J\x1b]0;title\x07\x9b31m\r\n\t\x00",
    "left\u202eright\u2066\u2028\ud800",
    "層" * 150,
    "long/" * 400,
    "",
)

_NORM = "/blocks.4/norm1/"
OVERFLOW = Finding(
    cause="overflow",
    nodes=tuple(f"/blocks.{block}/norm1/{op}" for block in range(4, 8) for op in ("Pow", "ReduceMean")),
    headline="overflow in 4 RMSNorms, first at /blocks.4/norm1/Pow",
    detail="x reaches 402, so x² passes fp16's 65504 in 8 of 32 rows, and the Div then returns 0 for them.",
    evidence="observed",
    proof="with these 8 nodes in fp32, the engine's error is 0.004.",
    repeats=4,
    values=ValueRange(
        _NORM + "Pow_output_0",
        "fp16",
        2.0**-14,
        65504.0,
        -18,
        (*(round(9000 * math.exp(-(((i - 19) / 6.5) ** 2))) for i in range(33)), 4, 11, 8),
        12,
    ),
    neighbourhood=(
        Neighbour("/blocks.3/mlp/fc2/MatMul", "MatMul", (), False),
        Neighbour("/blocks.3/Add_1", "Add", ("/blocks.3/mlp/fc2/MatMul",), False),
        Neighbour(_NORM + "Pow", "Pow", ("/blocks.3/Add_1",), True),
        Neighbour(_NORM + "ReduceMean", "ReduceMean", (_NORM + "Pow",), True),
        Neighbour(_NORM + "Sqrt", "Sqrt", (_NORM + "ReduceMean",), False),
        Neighbour(_NORM + "Div", "Div", ("/blocks.3/Add_1", _NORM + "Sqrt"), False),
    ),
)
_PROFILE = tuple(
    ProfilePoint(
        position,
        f"/blocks.{position // 30}/" + ("norm1/Pow" if position % 30 == 3 else f"Node_{position}"),
        math.inf if position >= 120 and position % 30 == 3 else floor if position < 123 else position / 1000,
        floor,
    )
    for position in range(240)
    for floor in [2e-4 * math.sqrt(1 + position) * (1 + 0.2 * math.sin(position))]
)
DIAGNOSE = Report(
    command="diagnose",
    verdict="diverges",
    evidence="observed",
    model="model.onnx",
    target="TensorRT 11.4",
    reference="the model in fp32",
    inputs="4 samples from inputs.npz",
    error=0.24,
    floor=0.003,
    formats="fp16",
    cost=BuildCost(2, 1, 41.3),
    findings=(OVERFLOW,),
    notes=("/head/Mul overflows too, but the Tanh after it absorbs that.",),
    outputs=(
        OutputResult("pooled", "expected", 0, 0.002, 0.002, 0.003, 0.011, 0.999998),
        OutputResult("hidden", "diverges", 2, 0.24, 0.003, 1.0, 17.5, 0.9707),
    ),
    predicted_error=0.22,
    profile=_PROFILE,
    next_step="whydiff fix model.onnx --inputs inputs.npz --output fixed.onnx",
    versions={"whydiff": "0.1.0", "tensorrt": "11.4"},
)
REPAIR = Fix(
    path="fixed.onnx",
    passed=True,
    evidence="observed",
    changes=(Change("rescale", OVERFLOW.nodes, "Scaled the input of 4 RMSNorms by 1/16, so that x² stays in fp16."),),
    error_before=0.24,
    error_after=0.004,
    floor=0.003,
    widened_nodes=2,
    samples=4,
    unseen_samples=2,
    latency_before_ms=1.21,
    latency_after_ms=1.25,
    build_command="trtexec --onnx=fixed.onnx --stronglyTyped",
)
FIX = replace(DIAGNOSE, command="fix", fix=REPAIR, next_step=None)
_TARGETS = ("ONNX Runtime CPU", "ONNX Runtime CUDA", "TensorRT 11.4")
COMPARISON = Comparison(
    _TARGETS,
    (
        Pair(_TARGETS[0], _TARGETS[1], "expected", "observed", 8e-4, 6e-4, 0.0021, "feats 1x200x80"),
        Pair(_TARGETS[0], _TARGETS[2], "match", "observed", 3e-7, 2e-7, 1e-6, "feats 1x50x80"),
        Pair(_TARGETS[1], _TARGETS[2], "expected", "observed", 7e-4, 6e-4, 0.0019, "feats 1x200x80"),
    ),
    {"TF32": ("off", "on", "off")},
)
COMPARE = replace(
    DIAGNOSE,
    command="compare",
    verdict="expected",
    error=8e-4,
    floor=6e-4,
    formats="TF32",
    findings=(),
    outputs=(),
    profile=(),
    notes=(),
    predicted_error=None,
    comparison=COMPARISON,
    next_step=None,
)
REDUCE = replace(
    DIAGNOSE,
    command="reduce",
    reproducer=Reproducer("repro", 2400, 6, 0.31, False, ("model.onnx", "inputs.npz", "README.md")),
    next_step=None,
)
EXAMPLES: dict[str, Report] = {report.command: report for report in (DIAGNOSE, FIX, COMPARE, REDUCE)}


def create_large_report(report: Report) -> Report:
    """`report` with far more of everything than a screen holds."""
    prose = "a sentence that goes on " * 30
    nodes = tuple(f"/layers.{index}/Pow" for index in range(50_000))
    findings = (replace(OVERFLOW, nodes=nodes, headline=prose, detail=prose, proof=prose), *[OVERFLOW] * 299)
    targets = tuple(f"target {index}" for index in range(30))
    pairs = tuple(replace(COMPARISON.pairs[0], first=a, second=b) for a in targets for b in targets if a < b)
    changes = (Change("island", nodes, prose), *REPAIR.changes * 299)
    return replace(
        report,
        model="directory/" * 50 + "model.onnx",
        inputs=prose,
        findings=findings,
        notes=(prose,) * 200,
        outputs=DIAGNOSE.outputs * 250,
        fix=report.fix and replace(REPAIR, passed=False, changes=changes, remaining=(prose,) * 50),
        comparison=report.comparison and Comparison(targets, pairs, dict.fromkeys(targets, targets)),
        reproducer=report.reproducer and replace(report.reproducer, files=nodes[:500]),
    )


def replace_all_text(value: Any, text: str, hint: Any = Report) -> Any:
    """`value` with `text` in every field that holds free text."""
    if hasattr(value, "__dataclass_fields__"):
        members = hints(value.__class__).items()
        return replace(value, **{name: replace_all_text(getattr(value, name), text, inner) for name, inner in members})
    if isinstance(value, tuple):
        return tuple(replace_all_text(item, text, str) for item in value)
    if isinstance(value, dict):
        return {text + key: replace_all_text(item, text, str) for key, item in value.items()}
    return text if isinstance(value, str) and get_origin(hint) is not Literal else value


@cache
def hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls)


def create_random_report(seed: int) -> Report:
    return replace(_random(Report, random.Random(seed)), format_version=FORMAT_VERSION)


def _random(hint: Any, rng: random.Random) -> Any:
    generic_type, arguments = get_origin(hint), get_args(hint)
    if hasattr(hint, "__dataclass_fields__"):
        return hint(**{name: _random(inner, rng) for name, inner in hints(hint).items()})
    if generic_type is Literal:
        return rng.choice(arguments)
    if generic_type is tuple:
        return tuple(_random(arguments[0], rng) for _ in range(rng.randrange(4)))
    if generic_type is dict:
        return {_random(str, rng): _random(arguments[1], rng) for _ in range(rng.randrange(3))}
    if arguments:
        return _random(arguments[0], rng) if rng.random() < 0.6 else None
    choices: dict[Any, tuple[Any, ...]] = {
        str: (*SPECIAL_NAMES, "a", "b", "c"),
        bool: (True, False),
        int: (0, 1, -1, rng.randrange(1000), 2**63 - 1, 1 - 2**63),
        float: (0.0, -1.0, math.inf, 5e-324, 1.7e308, rng.random(), 10 ** rng.uniform(-9, 9)),
    }
    return rng.choice(choices[hint])

from __future__ import annotations

import io
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from report.examples import (
    COMPARE,
    DIAGNOSE,
    EXAMPLES,
    FIX,
    OVERFLOW,
    REDUCE,
    REPAIR,
    SPECIAL_NAMES,
    create_large_report,
    create_random_report,
    replace_all_text,
)
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from whydiff.report import Report, print_report, to_text


def print_to_string(report: Report, encoding: str = "utf-8") -> str:
    buffer = io.BytesIO()
    stream = io.TextIOWrapper(buffer, encoding, newline="")
    print_report(report, Console(file=stream, width=100, height=30, force_terminal=True, color_system="standard"))
    return buffer.getvalue().decode(encoding)


def test_a_diagnosis_starts_with_the_headline() -> None:
    assert to_text(replace(DIAGNOSE, outputs=DIAGNOSE.outputs[:1])).splitlines() == [
        "DIVERGES  model.onnx on TensorRT 11.4: relative L2 error 0.24, where fp16 rounding alone gives 0.003",
        "Error observed, floor predicted. Reference: the model in fp32. Inputs: 4 samples from inputs.npz.",
        "",
        "overflow in 4 RMSNorms, first at /blocks.4/norm1/Pow",
        "  x reaches 402, so x² passes fp16's 65504 in 8 of 32 rows, and the Div then returns 0 for them.",
        "  Observed: with these 8 nodes in fp32, the engine's error is 0.004.",
        "",
        "Note: /head/Mul overflows too, but the Tanh after it absorbs that.",
        "",
        "Cost: 2 target builds, 1 from the cache, 41 s.",
        "Next: whydiff fix model.onnx --inputs inputs.npz --output fixed.onnx",
    ]


def test_a_prediction_is_never_called_observed() -> None:
    finding = replace(OVERFLOW, evidence="predicted")
    text = to_text(replace(DIAGNOSE, evidence="predicted", error=math.inf, findings=(finding,)))
    assert "NaN, Inf or a wrong shape" in text
    assert "Error and floor predicted, not observed." in text
    assert "  Predicted: with these 8 nodes" in text
    assert "not observed" in to_text(replace(FIX, fix=replace(REPAIR, evidence="predicted")))


def test_outputs_are_listed_by_severity_where_their_verdicts_differ() -> None:
    text = to_text(DIAGNOSE)
    assert text.index("hidden  diverges") < text.index("pooled  expected")
    assert "hidden" not in to_text(replace(DIAGNOSE, outputs=DIAGNOSE.outputs[1:] * 2))


@pytest.mark.parametrize(
    ("report", "label", "parts"),
    [
        (FIX, "FIXED", ["0.24 -> 0.004", "Scaled", "1.21 ms before", "2 of them held out", "Build: trtexec"]),
        (replace(FIX, fix=replace(REPAIR, passed=False, remaining=("a NaN",))), "NOT FIXED", ["Remaining: a NaN"]),
        (replace(FIX, fix=replace(REPAIR, changes=())), "NOTHING TO FIX", ["Wrote fixed.onnx"]),
        (replace(FIX, verdict="expected"), "HEADROOM ADDED", []),
        (replace(FIX, fix=None), "NOT FIXED", []),
        (COMPARE, "EXPECTED", ["3e-07 match      0.0007 expected", "off  on   off", "feats 1x200x80"]),
        (REDUCE, "REDUCED", ["2,400 nodes -> 6", "Wrote 3 files to repro", "Not anonymised", "README.md"]),
        (replace(REDUCE, reproducer=None), "NOT REDUCED", []),
    ],
)
def test_each_command_reports_its_outcome(report: Report, label: str, parts: list[str]) -> None:
    text = to_text(report)
    assert text.startswith(f"{label}  model.onnx")
    assert [part for part in parts if part not in text] == []


@pytest.mark.parametrize("command", EXAMPLES)
@pytest.mark.parametrize("width", [80, 100, 160])
def test_a_large_report_fits_one_screen_and_counts_the_rest(command: str, width: int) -> None:
    text = to_text(create_large_report(EXAMPLES[command]), width)
    assert len(text.splitlines()) <= max(30, 3000 // width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert f"and {200 - text.count('Note: ')} more notes in the JSON" in text
    assert "more findings in the JSON" in text


def test_only_commands_exceed_the_width() -> None:
    for seed in range(40):
        width = 20 + 3 * seed
        for line in to_text(create_random_report(seed), width).splitlines():
            assert cell_len(line) <= width or line.startswith(("Next: ", "Build: ")), seed


def test_a_long_command_can_be_pasted() -> None:
    command = "whydiff fix " + "'a  directory/[x].onnx' " * 20 + "--output fixed.onnx"
    report = replace(DIAGNOSE, next_step=command)
    assert to_text(report, 40).endswith(f"\nNext: {command}\n")
    assert command in print_to_string(report)


def test_colour_changes_no_text() -> None:
    coloured = print_to_string(DIAGNOSE)
    assert "\x1b[1;31mDIVERGES" in coloured
    assert Text.from_ansi(coloured).plain.rstrip() == to_text(DIAGNOSE).rstrip()


def test_an_ascii_terminal_gets_escapes() -> None:
    assert r"x\xb2" in print_to_string(DIAGNOSE, "ascii")


@pytest.mark.parametrize("command", EXAMPLES)
def test_names_stay_text(command: str) -> None:
    markup, _, _, controls, bidi = (replace_all_text(EXAMPLES[command], name) for name in SPECIAL_NAMES[:5])
    assert SPECIAL_NAMES[0] in print_to_string(markup)
    for report, shown in ((controls, r"\x1b[2J\x1b]0;title\x07"), (bidi, r"left\u202eright\u2066\u2028\ud800")):
        assert shown in print_to_string(report)
        assert to_text(report).replace("\n", "").isprintable()


def test_importing_loads_no_heavy_library() -> None:
    code = "import sys, whydiff.report; print(*{'numpy', 'onnx', 'onnx_ir', 'jinja2', 'cattrs'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"

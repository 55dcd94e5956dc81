"""`fix --precision fp16` beside ModelOpt AutoCast, and a fix on inputs that it has not seen. Errors are predicted."""

import statistics
from pathlib import Path

import whydiff
from benchmarks.bench import (
    TRANSFORMER_MODELS,
    BenchmarkContext,
    format_table,
    format_usage,
    get_inputs_path,
    run_whydiff,
)
from benchmarks.peers import Usage, count_fp32_nodes, run_autocast

LOWERING_OPTIONS = ("--precision", "fp16", "--target", "emulate")


def get_output_path(context: BenchmarkContext, tool: str, model: Path) -> Path:
    (context.directory / tool).mkdir(exist_ok=True)
    return context.directory / tool / model.name


def measure_lowering(context: BenchmarkContext) -> str:
    rows, nodes, totals = [], [0, 0], [Usage(0, 0, 0, "")] * 2
    for model in context.export_models("pretrained"):
        files = [get_output_path(context, tool, model) for tool in ("whydiff", "autocast")]
        usage, report = run_whydiff("fix", model, *LOWERING_OPTIONS, "--output", files[0])
        usages = [usage, run_autocast(context.peers, model, get_inputs_path(model), files[1])]
        counts = list(map(count_fp32_nodes, files))
        # Both files get the same check: emulated, against the fp32 source.
        check_options = ("--target", "emulate", "--reference", model)
        errors = [
            run_whydiff("diagnose", file, *check_options, inputs=get_inputs_path(model))[1]["error"] for file in files
        ]
        name = model.stem + " (failed)" * (not report["fix"]["passed"])
        rows.append([name, *counts, *(f"{error:.1e}" for error in errors), *map(format_usage, usages)])
        nodes = [a + b for a, b in zip(nodes, counts, strict=True)]
        if model.stem in TRANSFORMER_MODELS:
            totals = [total.add_usage(each) for total, each in zip(totals, usages, strict=True)]
    rows += [
        ["**All**", *nodes, "", "", "", ""],
        [f"**{', '.join(TRANSFORMER_MODELS)}**", "", "", "", "", *map(format_usage, totals)],
    ]
    return format_table(["Model", "fp32 nodes", "AutoCast's", "Error", "AutoCast's", "Cost", "AutoCast's"], rows)


def measure_sentences(context: BenchmarkContext) -> str:
    def create_row(model: Path) -> list[object]:
        fixed = get_output_path(context, "whydiff", model)
        run_whydiff("fix", model, *LOWERING_OPTIONS, "--output", fixed)
        samples = sorted(model.with_suffix(".sentences").iterdir())
        reports = [whydiff.diagnose(fixed, target="emulate", reference=model, inputs=sample) for sample in samples]
        # The floor is that of the model as it was before the fix, with its faults computed exactly.
        floors = [
            whydiff.diagnose(model, target="emulate", precision="fp16", inputs=sample).floor for sample in samples
        ]
        ratio = max(report.error / floor for report, floor in zip(reports, floors, strict=True))
        errors = sorted(report.error for report in reports)
        error_cells = (f"{error:.1e}" for error in (statistics.median(errors), errors[-2], errors[-1]))
        return [model.stem, f"{sum(report.ok for report in reports)} of {len(samples)}", f"{ratio:.2f}", *error_cells]

    models = [
        model
        for model in context.export_models("pretrained", *TRANSFORMER_MODELS)
        if model.with_suffix(".sentences").exists()
    ]
    return format_table(
        ["Model", "`expected`", "Worst error over floor", "Median error", "Second worst", "Worst"],
        map(create_row, models),
    )

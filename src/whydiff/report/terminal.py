"""A report on one screen of a terminal."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from whydiff.report import wording
from whydiff.report.model import Report
from whydiff.report.results import Comparison, Finding, Fix, OutputResult

# One screen of a typical terminal, and the narrowest width that is rendered.
SCREEN_LINES, SCREEN_COLUMNS, _MIN_COLUMNS = 30, 100, 20
# Characters, from the widths of the cells: for all output columns, per target of a matrix, and per table column.
_MIN_FULL_TABLE_WIDTH, _MATRIX_COLUMN_WIDTH, _MIN_COLUMN_WIDTH = 90, 19, 4
_COLOURS = {"good": "green", "fair": "cyan", "bad": "red"}
_VERDICT_COLOURS: dict[str, str] = {verdict: _COLOURS[tone] for verdict, tone in wording.TONES.items()}


@dataclass(frozen=True)
class _Layout:
    """How much of each part is shown."""

    findings: int
    # How many of those findings show more than their headline.
    explained: int
    rows: int
    notes: int
    paragraph_lines: int


# The first of these that fits the screen is used.
_LAYOUTS = (
    _Layout(12, 12, 12, 12, 6),
    _Layout(8, 5, 8, 6, 4),
    _Layout(6, 4, 6, 4, 3),
    _Layout(6, 3, 5, 3, 3),
    _Layout(5, 2, 4, 2, 3),
    _Layout(4, 2, 4, 2, 2),
    _Layout(3, 1, 3, 1, 2),
    _Layout(2, 1, 3, 1, 1),
    _Layout(1, 0, 2, 1, 1),
)


def to_text(report: Report, width: int = SCREEN_COLUMNS) -> str:
    return "\n".join(line.plain for line in _fit_to_screen(report, width, "utf-8")) + "\n"


def print_report(report: Report, console: Console) -> None:
    # Soft wrapping leaves long commands to the terminal, so that they can be pasted.
    console.print(Text("\n").join(_fit_to_screen(report, console.width, console.encoding)), soft_wrap=True)


def _fit_to_screen(report: Report, width: int, encoding: str) -> list[Text]:
    width = max(width, _MIN_COLUMNS)
    height = max(SCREEN_LINES, SCREEN_LINES * SCREEN_COLUMNS // width)
    for layout in _LAYOUTS:
        lines = _Renderer(width, encoding, layout).render_lines(report)
        if sum(1 + max(line.cell_len - 1, 0) // width for line in lines) <= height:
            break
    return lines


class _Renderer:
    def __init__(self, width: int, encoding: str, layout: _Layout) -> None:
        self.width = width
        self.encoding = encoding
        self.layout = layout
        self.console = Console(file=io.StringIO(), width=width)

    def render_lines(self, report: Report) -> list[Text]:
        blocks = [self.format_headline(report)]
        if report.comparison:
            blocks += [self.format_matrix(report.comparison), self.format_settings(report.comparison)]
        if reproducer := report.reproducer:
            title = self.wrap_paragraph(wording.format_reproducer(reproducer), lines=3)
            blocks.append(title + self.format_items(reproducer.files, "file", self.layout.rows))
        # A fix's changes explain its findings.
        blocks += self.format_findings(report.findings, 0 if report.fix else self.layout.explained)
        blocks += self.format_fix(report.fix) if report.fix else [self.format_outputs(report.outputs)]
        blocks.append(self.format_items(report.notes, "note", self.layout.notes, "Note: "))
        blocks.append(
            self.wrap_paragraph(wording.format_cost(report), "dim")
            + self.format_command("Build: ", report.fix.build_command if report.fix else None)
            + self.format_command("Next: ", report.next_step)
        )
        return [line for block in blocks if block for line in (Text(), *block)][1:]

    def format_headline(self, report: Report) -> list[Text]:
        headline = wording.create_headline(report)
        lines = self.wrap_paragraph(f"{headline.label}  {headline.sentence}", lines=16, hanging_indent=2)
        lines[0].stylize(f"bold {_COLOURS[headline.tone]}", 0, len(headline.label))
        return lines + self.wrap_paragraph(wording.format_basis(report), "dim", lines=self.layout.paragraph_lines + 1)

    def format_findings(self, findings: Sequence[Finding], explained: int) -> list[list[Text]]:
        shown = findings[: self.layout.findings]
        blocks = [
            self.wrap_paragraph(finding.headline, "bold", hanging_indent=2)
            + self.wrap_paragraph(finding.detail, prefix="  ")
            + self.wrap_paragraph(wording.format_proof(finding), prefix="  ")
            for finding in shown[:explained]
        ]
        brief = [
            line
            for finding in shown[explained:]
            for line in self.wrap_paragraph(finding.headline, "bold", prefix=f"{finding.evidence.capitalize()}: ")
        ]
        return [*blocks, brief + self.format_omitted_count(len(findings) - len(shown), "finding")]

    def format_outputs(self, outputs: tuple[OutputResult, ...]) -> list[Text]:
        if len({output.verdict for output in outputs}) < 2:
            return []
        rows = [wording.format_output_row(output) for output in wording.sort_by_severity(outputs)[: self.layout.rows]]
        columns = 7 if self.width >= _MIN_FULL_TABLE_WIDTH else 4
        table = self.format_table([row[:columns] for row in (wording.OUTPUT_COLUMNS, *rows)])
        return table + self.format_omitted_count(len(outputs) - len(rows), "output")

    def format_fix(self, fix: Fix) -> list[list[Text]]:
        changes = self.format_items([change.summary for change in fix.changes], "change", self.layout.rows, "Changed: ")
        constants = list(map(wording.format_constant_change, fix.constants))
        changes += self.format_items(constants, "constant", self.layout.rows, "Constant: ")
        facts = [line for fact in wording.format_fix_facts(fix) for line in self.wrap_paragraph(fact, lines=2)]
        return [changes, facts + self.format_items(fix.remaining, "open problem", self.layout.rows, "Remaining: ")]

    def format_matrix(self, comparison: Comparison) -> list[Text]:
        pairs = wording.create_pair_matrix(comparison, self.count_visible_targets())
        rows = [["", *(f"[{column + 1}]" for column in range(len(pairs) - 1))]]
        for row, name in enumerate(comparison.targets[: len(pairs)]):
            cells = (f"{wording.format_cell(pair.error)} {pair.verdict}" if pair else "-" for pair in pairs[row][:row])
            rows.append([f"[{row + 1}] {name}", *cells])
        hidden = self.format_omitted_count(len(comparison.targets) - len(pairs), "target")
        return self.format_table(rows) + hidden + self.wrap_paragraph(wording.format_max_error_pair(comparison))

    def format_settings(self, comparison: Comparison) -> list[Text]:
        if not comparison.settings:
            return []
        size = min(len(comparison.targets), self.count_visible_targets())
        rows = [[name, *values[:size]] for name, values in list(comparison.settings.items())[: self.layout.rows]]
        header = ["Settings that differ", *(f"[{column + 1}]" for column in range(size))]
        omitted = self.format_omitted_count(len(comparison.settings) - len(rows), "setting")
        return self.format_table([header, *rows]) + omitted

    def count_visible_targets(self) -> int:
        return max(2, min(self.layout.rows + 1, self.width // _MATRIX_COLUMN_WIDTH))

    def format_table(self, rows: Sequence[Sequence[str]]) -> list[Text]:
        """Aligns columns under a header, narrowing the widest column until all of them fit."""
        cells = [[self.escape_text(wording.truncate_middle(cell, self.width)) for cell in row] for row in rows]
        widths = [max(cell_len(row[i]) for row in cells if i < len(row)) for i in range(max(map(len, cells)))]
        while sum(widths) + 2 * (len(widths) - 1) > self.width and max(widths) > _MIN_COLUMN_WIDTH:
            widths[widths.index(max(widths))] -= 1
        lines: list[Text] = []
        for row in cells:
            line = Text(style="" if lines else "dim")
            for column, (cell, width) in enumerate(zip(row, widths, strict=False)):
                colour = _VERDICT_COLOURS.get(cell.rpartition(" ")[2], "") if column else ""
                text = Text(wording.truncate_middle(cell, width), colour)
                text.truncate(width, overflow="crop", pad=True)
                line.append_text(text).append("  ")
            line.rstrip()
            line.truncate(self.width, overflow="crop")
            lines.append(line)
        return lines

    def format_items(self, items: Sequence[str], noun: str, limit: int, prefix: str = "  ") -> list[Text]:
        lines = [line for item in items[:limit] for line in self.wrap_paragraph(item, prefix=prefix)]
        return lines + self.format_omitted_count(len(items) - limit, noun)

    def format_omitted_count(self, count: int, noun: str) -> list[Text]:
        return self.wrap_paragraph(wording.format_omitted_count(count, noun), "dim") if count > 0 else []

    def format_command(self, prefix: str, command: str | None) -> list[Text]:
        return [Text.assemble((prefix, "bold"), self.escape_text(command))] if command else []

    def wrap_paragraph(
        self, text: str, style: str = "", prefix: str = "", lines: int = 0, hanging_indent: int = 0
    ) -> list[Text]:
        """Wraps `text` after `prefix`, and cuts it off after `lines`, which by default the layout sets."""
        if not text:
            return []
        limit = lines or self.layout.paragraph_lines
        width = self.width - len(prefix)
        escaped = self.escape_text(text[: (limit + 1) * width])
        first = Text(escaped).wrap(self.console, width)[0].plain
        remainder = escaped[len(first) :].lstrip()
        rest = [line.plain for line in Text(remainder).wrap(self.console, width - hanging_indent)] if remainder else []
        wrapped = [Text(prefix).append(first.rstrip(), style)]
        wrapped += [Text(" " * (len(prefix) + hanging_indent) + line.rstrip(), style) for line in rest[: limit - 1]]
        if len(rest) >= limit:
            wrapped[-1].truncate(self.width - 4, overflow="crop")
            wrapped[-1].rstrip()
            wrapped[-1].append(" ...")
        return wrapped

    def escape_text(self, text: str) -> str:
        return wording.escape_unprintable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

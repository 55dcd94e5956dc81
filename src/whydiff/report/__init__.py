"""One report value, rendered as terminal text, JSON and HTML."""

from whydiff.report.model import FORMAT_VERSION, BuildCost, Report
from whydiff.report.page import to_html
from whydiff.report.results import Comparison, Finding, Pair, Reproducer
from whydiff.report.serialization import from_json, load_report, to_json
from whydiff.report.terminal import print_report, to_text

__all__ = [
    "FORMAT_VERSION",
    "BuildCost",
    "Comparison",
    "Finding",
    "Pair",
    "Report",
    "Reproducer",
    "from_json",
    "load_report",
    "print_report",
    "to_html",
    "to_json",
    "to_text",
]

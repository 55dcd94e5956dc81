"""A report as one HTML page that needs no network and no script."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from whydiff.formatting import format_count
from whydiff.report import charts, drawing, wording
from whydiff.report.model import Report

if TYPE_CHECKING:
    from jinja2 import Template


def to_html(report: Report) -> str:
    return _load_template().render(report=report).lstrip()


@cache
def _load_template() -> Template:
    import jinja2
    from markupsafe import Markup

    def escape_text(value: object) -> object:
        return wording.escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("whydiff.report"),
        autoescape=True,
        finalize=escape_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    style = (files("whydiff.report") / "templates" / "page.css").read_text(encoding="utf-8")
    # The content security policy admits this one style sheet, by its hash, and nothing else.
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(wording=wording, charts=charts, drawing=drawing)
    environment.globals.update(style=Markup(style), style_digest=Markup(digest))
    filters = wording.format_cell, wording.truncate_middle, wording.format_constant_change, format_count
    environment.filters.update({function.__name__: function for function in filters})
    return environment.get_template("page.html")

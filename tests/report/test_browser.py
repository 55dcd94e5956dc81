"""The pages in Chromium, each in a frame as wide as a phone. The script belongs to the page that holds the frames."""

from __future__ import annotations

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from typing import Any

import pytest
from report.examples import COMPARISON, EXAMPLES, FIX, REDUCE, SPECIAL_NAMES, create_large_report, replace_all_text

from whydiff.report import to_html, wording

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome") or ""
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

NAME = "".join(SPECIAL_NAMES[:5])
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)
INSPECT = """
<pre id="result"></pre>
<script>
onload = () => {
  const pages = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const script = Object.assign(page.createElement("script"), {textContent: "window.ran = true"});
    page.head.append(script);
    script.remove();
    pages[frame.name] = {
      ran: Boolean(frame.contentWindow.ran),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      height: page.documentElement.scrollHeight,
      background: frame.contentWindow.getComputedStyle(page.body).backgroundColor,
      foreign: all("script, img, [onload], [onerror]").length,
      titles: all(".node title").slice(0, 6).map(title => title.textContent),
      culpritWidth: page.querySelector(".confirmed")?.getBoundingClientRect().width,
      curveWidth: page.querySelector("polyline.error")?.getBoundingClientRect().width,
    };
  }
  document.getElementById("result").textContent = JSON.stringify(pages);
};
</script>
"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Any]:
    directory = tmp_path_factory.mktemp("pages")
    awkward = replace_all_text(replace(FIX, comparison=COMPARISON, reproducer=REDUCE.reproducer), NAME)
    reports = {**EXAMPLES, "crowded": create_large_report(FIX), "awkward": awkward}
    for name, report in reports.items():
        (directory / f"{name}.html").write_text(to_html(report), encoding="utf-8")
    frames = "".join(f'<iframe name="{name}" src="{name}.html" width="360"></iframe>' for name in reports)
    (directory / "frames.html").write_text(frames + INSPECT, encoding="utf-8")
    command = [
        CHROMIUM,
        *FLAGS.split(),
        f"--user-data-dir={directory / 'profile'}",
        (directory / "frames.html").as_uri(),
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    run = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=False)
    result = re.search(r'<pre id="result">(.+?)</pre>', run.stdout)
    assert result, run.stderr
    return json.loads(html.unescape(result[1]))


def test_the_policy_admits_the_style_sheet_and_no_script(pages: dict[str, Any]) -> None:
    for page in pages.values():
        assert page["background"] in ("rgb(244, 245, 247)", "rgb(17, 20, 25)")
        assert not page["ran"]


def test_every_page_fits_a_phone(pages: dict[str, Any]) -> None:
    assert {name: page["overflow"] for name, page in pages.items()} == dict.fromkeys(pages, 0)


def test_the_figures_are_drawn(pages: dict[str, Any]) -> None:
    assert pages["diagnose"]["culpritWidth"] > 150
    assert pages["diagnose"]["curveWidth"] > 200
    assert "/blocks.4/norm1/ReduceMean (ReduceMean)" in pages["diagnose"]["titles"]


def test_names_stay_text(pages: dict[str, Any]) -> None:
    shown = wording.escape_unprintable(NAME)
    assert pages["awkward"]["foreign"] == 0
    assert set(pages["awkward"]["titles"]) == {f"{shown} ({shown})"}


def test_a_large_page_is_collapsed(pages: dict[str, Any]) -> None:
    assert pages["crowded"]["height"] < 30_000

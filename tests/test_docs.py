import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from nets import Net
from transcripts import check_transcripts

import whydiff

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = (
    "cli",
    "demo",
    "api",
    "request",
    "report",
    "repair",
    "reduction",
    "diagnosis",
    "analysis",
    "transforms",
    "targets",
    "emulator",
    "metrics",
    "graph",
    "tensors",
)


def test_the_manuals_commands_and_code_run(tmp_path):
    printed = [output for page in PAGES for output in check_transcripts(page, tmp_path)]
    blocks = [
        code for page in PAGES for code in re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    ]
    assert len(printed) > 5
    assert len(blocks) > 2
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)


def test_the_documented_entry_point_adds_a_target(tmp_path, monkeypatch):
    text = (ROOT / "docs/contributing.md").read_text("utf-8").partition("## Add a target")[2]
    source, project = (re.search(rf"^```{kind}\n(.*?)^```", text, re.M | re.S)[1] for kind in ("python", "toml"))
    [(group, entries)] = tomllib.loads(project)["project"]["entry-points"].items()
    [(name, factory)] = entries.items()
    (tmp_path / f"{factory.partition(':')[0]}.py").write_text(source)
    (metadata := tmp_path / "example-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\n{name} = {factory}\n")
    monkeypatch.syspath_prepend(tmp_path)
    net = Net()
    model = net.model(net.op("Tanh", net.input("x", net.normal(8, 16))))
    assert whydiff.diagnose(model, inputs=net.feeds, target=name).verdict == "match"


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("examples/**/*.md")], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = {f"whydiff.{name}" for name in LAYERS[: LAYERS.index(layer)]}
    for file in (*ROOT.glob(f"src/whydiff/{layer}/**/*.py"), *ROOT.glob(f"src/whydiff/{layer}.py")):
        imports = [node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
        assert not above & {".".join(node.module.split(".")[:2]) for node in imports}, file

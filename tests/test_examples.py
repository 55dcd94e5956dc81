import shutil
from pathlib import Path

import pytest
from transcripts import check_transcripts

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", sorted(page.parent.name for page in EXAMPLES.glob("*/README.md")))
def test_an_example_prints_what_its_page_shows(tmp_path, name):
    directory = shutil.copytree(EXAMPLES / name, tmp_path / name)
    assert len(check_transcripts(directory / "README.md", directory)) > 2
    assert "stand-in" in (directory / "README.md").read_text(encoding="utf-8")
    assert f"({name}/README.md)" in (EXAMPLES / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("shown", "error_message"),
    [
        ("$ whydiff demo\nDIVERGES  ... error 9.9, where\noverflow in\nOther lines are prose.", None),
        ("$ whydiff diagnose \\\n  absent.onnx\nwhydiff: ...absent.onnx", None),
        ("$ whydiff demo\nMATCH  ...", "No line"),
        ("$ whydiff demo\nunderflow in", "No line"),
        ("$ whydiff diagnose absent.onnx", "Exit status 2"),
        ("$ python absent.py", "Exit status 2"),
    ],
)
def test_a_transcript_must_match_the_actual_output(tmp_path, shown, error_message):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n{shown}\n```\n")
    if error_message:
        with pytest.raises(AssertionError, match=error_message):
            check_transcripts(page, tmp_path)
    else:
        assert len(check_transcripts(page, tmp_path)) == 1

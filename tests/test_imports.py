import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def list_imported_test_modules(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if getattr(node, "module", None) else ""
            names += [prefix + alias.name for alias in node.names]
    return [name for name in names if any(part.startswith("test_") for part in name.split("."))]


@pytest.mark.parametrize("source", ["import a.test_b", "from a.test_b import c", "from . import test_b"])
def test_every_form_of_import_is_detected(source):
    assert len(list_imported_test_modules(source)) == 1


def test_no_module_imports_a_test_module():
    violations = {
        path: imports
        for path in TESTS.rglob("*.py")
        if (imports := list_imported_test_modules(path.read_text("utf-8")))
    }
    assert violations == {}

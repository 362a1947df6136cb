"""The folders import each other only in the directions that the architecture allows."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "lowering": ("latebind.lowering",),
    "codegen": ("latebind.codegen", "latebind.lowering"),
    "runtime_ext": ("latebind.runtime_ext",),
    "backend": ("latebind",),
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_downwards_and_never_at_inductor(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for path in files:
        for name in imported_names(path):
            assert not name.startswith("latebind") or name.startswith(MAY_IMPORT[folder]), (
                f"{path} imports {name}"
            )
            assert not name.startswith("torch._inductor"), f"{path} imports {name}"

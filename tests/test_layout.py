"""The folders depend on each other, and on PyTorch's private names, only as the architecture allows."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import pytest

from latebind import _torch_release

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MAY_IMPORT = {
    "lowering": ("latebind.lowering",),
    "codegen": ("latebind.codegen", "latebind.lowering"),
    "runtime_ext": ("latebind.runtime_ext",),
    "backend": ("latebind",),
}
# What the loop IR is made of: types, sizes, tensors and the operations that the host calls. No analysis.
IR_MODULES = ("dtypes", "expr", "functions", "ir", "printer", "sizes", "values")
IR_TERMS = ["lowering.errors", *(f"lowering.tensor_ir.{name}" for name in IR_MODULES)]
LOWERING_BASE = ["lowering.errors", "lowering.discovery", "lowering.targets", "lowering.torch_private"]
IR = [*LOWERING_BASE, "lowering.tensor_ir", "lowering.library"]
CAPTURE = ["_capture", "_boundary", "_torch_private", "lowering"]
# By folder: what it may import besides itself.
LAYERS = {
    "lowering/tensor_ir": IR,
    "lowering/library": IR,
    "lowering/analysis": IR,
    "lowering/frontend": IR,
    "lowering/rules": [*IR, "lowering.frontend"],
    "lowering/passes": [
        *IR,
        "lowering.analysis",
        "lowering.frontend.builder",
        "lowering.frontend.tensor_operations",
    ],
    "backend/_torch_private": ["_progress", "lowering"],
    "backend/_tracer": CAPTURE,
    "backend/_control_flow": [*CAPTURE, "_tracer.interface", "_tracer.interruptions"],
    "backend/_gradients": [*CAPTURE, "_tracer"],
    "backend/_whole_frame": [*CAPTURE, "_tracer", "_control_flow", "_export", "_gradients", "_eager"],
    "backend/_export": [*CAPTURE, "_tracer", "_control_flow", "_progress"],
}
CODEGEN_MAY_IMPORT = {
    "codegen/loops": IR_TERMS,
    "codegen/schedule": ["codegen.loops", *IR, "lowering.analysis"],
    "codegen/triton": ["codegen.loops", *IR_TERMS],
    # A call of a routine converts its constants, and may quote the routine's message.
    "codegen/cpp": [
        "codegen.loops",
        "codegen.needs",
        *IR_TERMS,
        "lowering.tensor_ir.scalar",
        "lowering.library",
        "lowering.discovery",
    ],
}
JOIN_A_SCHEDULER_AND_A_PRINTER = [ROOT / "codegen" / target / "__init__.py" for target in ("cpp", "triton")]
# A private name has a part that starts with one underscore. These are documented, or stable across releases.
PRIVATE = re.compile(r"torch(\.\w+)*\._[A-Za-z]")
SPELT_AS_PRIVATE = ("torch._check", "torch.ops.", "torch.utils._pytree")


def sources(folder):
    found = {path: ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py")}
    assert found
    return found.items()


def names_used(tree):
    """What a file imports, and the dotted names that it spells out from `torch`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its direction"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and (name := ast.unparse(node)).startswith("torch."):
            yield name


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_downwards_and_private_names_stay_together(folder):
    for path, tree in sources(folder):
        for name in names_used(tree):
            assert not name.startswith("latebind") or name.startswith(MAY_IMPORT[folder]), (path, name)
            assert not name.startswith("torch._inductor"), (path, name)
            if PRIVATE.match(name) and not name.startswith(SPELT_AS_PRIVATE):
                assert "torch_private" in str(path.relative_to(ROOT)), (path, name)


@pytest.mark.parametrize("folder", CODEGEN_MAY_IMPORT)
def test_scheduling_and_printing_meet_only_in_the_loop_ir(folder):
    allowed = tuple(f"latebind.{name}." for name in [folder.replace("/", "."), *CODEGEN_MAY_IMPORT[folder]])
    for path, tree in sources(folder):
        if path not in JOIN_A_SCHEDULER_AND_A_PRINTER:
            ours = [name for name in names_used(tree) if name.startswith("latebind")]
            assert [name for name in ours if not f"{name}.".startswith(allowed)] == [], path


def module_name(path):
    folder, *rest = path.relative_to(ROOT).with_suffix("").parts
    (package,) = (
        name for name, place in PROJECT["tool"]["setuptools"]["package-dir"].items() if place == folder
    )
    return ".".join([package, *rest]).removesuffix(".__init__")


@pytest.mark.parametrize("folder", LAYERS)
def test_each_layer_imports_only_those_below_it(folder):
    allowed = (f"{module_name(ROOT / folder)}.", *(f"latebind.{name}." for name in LAYERS[folder]))
    for path, tree in sources(folder):
        ours = [name for name in names_used(tree) if name.startswith("latebind")]
        assert [name for name in ours if not f"{name}.".startswith(allowed)] == [], path


def test_no_imports_form_a_cycle():
    """Those inside functions, and those for the type checker, count too."""
    trees = {module_name(path): tree for folder in MAY_IMPORT for path, tree in sources(folder)}
    imports = {
        module: {name if name in trees else name.rpartition(".")[0] for name in names_used(tree)} & set(trees)
        for module, tree in trees.items()
    }
    assert imports["latebind._pipeline"]
    graphlib.TopologicalSorter(imports).prepare()


def test_pytorch_is_patched_only_through_the_gate():
    for path, tree in sources("backend/_torch_private"):
        imported = {name.rpartition(".")[2] for name in names_used(tree) if name.startswith("torch.")}
        written = [
            ast.unparse(node)
            for node in ast.walk(tree)
            if (isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr")
            or (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node).partition(".")[0] in {"torch", *imported}
            )
        ]
        # `isolation` swaps one of Dynamo's tables for the length of a call, and changes no function.
        assert not written or path.stem in ("gate", "isolation"), (path, written)


def test_codegen_imports_no_pass():
    for path, tree in sources("codegen"):
        assert [name for name in names_used(tree) if name.startswith("latebind.lowering.passes")] == [], path


def test_the_project_lists_every_package():
    setuptools = PROJECT["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert sorted(setuptools["packages"]) == sorted(found)


def test_the_oldest_declared_release_of_pytorch_is_the_oldest_accepted():
    major, oldest = _torch_release.OLDEST
    assert f"torch>={major}.{oldest}" in PROJECT["project"]["dependencies"]

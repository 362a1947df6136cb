"""The runtime and generated code compile without a warning, under GCC and under Clang."""

import subprocess
import sysconfig

import pytest
import torch
import torch.nn.functional as F

from latebind import runtime_ext
from latebind._package.machines import installed_executorch
from latebind.codegen.cpp import print_program
from latebind.codegen.toolchain import Runtime, Toolchain

pytestmark = pytest.mark.parametrize("compiler", ["g++", "clang++"])


def assert_no_warnings(compiler, monkeypatch, *arguments):
    """Compiles with the toolchain's own flags."""
    monkeypatch.setenv("CXX", f"{compiler} -Wall -Wextra")
    command = Toolchain.for_this_machine(Runtime(*runtime_ext.FOLDERS)).command
    assert "-w" not in command
    result = subprocess.run(
        [*command, f"-I{runtime_ext.INCLUDE}", *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr[:4000]) == (0, "")


@pytest.mark.slow
def test_the_runtime(compiler, monkeypatch):
    executorch = installed_executorch() / "include"
    others = [
        sysconfig.get_path("include"),
        runtime_ext.eigen_folder(),
        executorch,
        executorch / "executorch/runtime/core/portable_type/c10",
    ]
    flags = [f"-I{runtime_ext.SOURCES}", *(f"-isystem{folder}" for folder in others)]
    flags += ["-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_USE_THREADPOOL", '-DPYTHON_ABI="any"']
    sources = [
        path for path in runtime_ext.SOURCES.glob("*/*.cpp") if path.parent != runtime_ext.BINDINGS
    ]  # JNI
    assert_no_warnings(compiler, monkeypatch, "-fsyntax-only", *flags, *sources)


def varied(x, index):
    torch._assert_async(x.isfinite().all(), "is this a trigraph??/")
    kept = x[x[:, 0] > 0] * x[x > 0].log().sum()
    _, halved = torch.while_loop(lambda n, v: n > 0, lambda n, v: (n - 1, v / 2), (index.sum(), x[0].clone()))
    is_positive, is_small = x[index, 0] > 0, x[index, 1].abs() < 1
    return (
        (kept @ x.T).softmax(1).amax(0),
        x.index_add(0, index, x[index]),
        (is_positive & is_small).cumprod(0, dtype=torch.bool),
        F.pad(halved, (2, 0)),
    )


def test_generated_code(compiler, monkeypatch, plan, tmp_path):
    source = tmp_path / "program.cpp"
    source.write_text(print_program(plan("cpu", varied, torch.randn(6, 20), torch.tensor([1, 0, 1]))).source)
    assert_no_warnings(compiler, monkeypatch, "-c", source, "-o", tmp_path / "program.o")

"""Packages that several tests share, since each takes seconds to compile."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import latebind
from latebind._cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


class Ledger(torch.nn.Module):
    """Has state, writes to an input, and returns views and numbers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("table", torch.arange(10.0))
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, totals, index):
        self.calls += 1
        totals += self.table[index][:, None]
        return self.calls, totals.t(), self.table[2:5], (index > 4).sum().item(), index[None], self.nothing


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("packages")


@pytest.fixture(scope="session")
def ledger(folder):
    rows = Dim("rows", max=100_000)
    example = torch.zeros(4, 3), torch.arange(4)
    program = latebind.export(Ledger(), example, dynamic_shapes=({0: rows}, {0: rows}))
    return latebind.package(program, folder / "ledger.lbp")


@pytest.fixture
def eager_ledger():
    return Ledger()


@pytest.fixture(scope="session")
def detector(folder):
    runpy.run_path(str(EXAMPLES / "package_detector.py"))["main"](folder / "detector.lbp")
    return folder / "detector.lbp"


@pytest.fixture(scope="session")
def build_c(folder):
    """Builds a C program as a user would, against what `latebind runtime` writes."""
    runtime = folder / "runtime"
    assert main(["runtime", "-o", str(runtime)]) == 0

    def build(source):
        flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-pthread", f"-I{runtime}/include"]
        linking = [f"-L{runtime}/lib", "-llatebind", f"-Wl,-rpath,{runtime}/lib"]
        subprocess.run(["cc", *flags, source, *linking, "-o", folder / source.stem], check=True)
        return folder / source.stem

    return build


@pytest.fixture(scope="session")
def example(build_c):
    return build_c(EXAMPLES / "run_package.c")


@pytest.fixture(scope="session")
def emulator():
    return shutil.which("qemu-x86_64") or pytest.skip("needs QEMU (apt install qemu-user)")

"""The machines that CPU code is built for: their compilers, and their copies of ExecuTorch's libraries."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

from torch.backends.cpu import get_cpu_capability

from latebind import runtime_ext
from latebind._package.container import replacing
from latebind._package.native import architecture_of
from latebind._package.old_glibc import for_old_glibc
from latebind.codegen import cache
from latebind.codegen.toolchain import Runtime, Toolchain
from latebind.lowering.errors import SetupError
from latebind.runtime_ext import libraries

TARGETS = ("cpu", "aarch64")
# XNNPACK's library comes after those that it links to.
EXECUTORCH_LIBRARIES = ("libexecutorch.so", "libexecutorch_threadpool.so", "libexecutorch_backend_xnnpack.so")
_ARCHITECTURES = ("x86_64", "aarch64")


@dataclass(frozen=True)
class Machine:
    architecture: str
    compiler: Toolchain

    @property
    def is_cross(self) -> bool:
        return self.architecture != platform.machine()

    @property
    def levels(self) -> tuple[str, ...]:
        """Each costs a compilation, so AVX-512 is left to the machines that can try it, unless asked for."""
        if self.architecture != "x86_64":
            return ("armv8-a",)
        is_wanted = get_cpu_capability() == "AVX512" or os.environ.get("LATEBIND_CPU_LEVEL") == "x86-64-v4"
        return ("x86-64", "x86-64-v3", "x86-64-v4")[: 2 + is_wanted]

    @property
    def usual_level(self) -> str:
        """For a library that holds one level: the highest that has been tested and that runs here."""
        has_avx2 = self.architecture == "x86_64" and get_cpu_capability() in ("AVX2", "AVX512")
        return self.levels[has_avx2]

    def toolchain(self, level: str | None = None) -> Toolchain:
        """By default for the lowest level, as the hosts are, since they do the choosing."""
        return for_old_glibc(self.compiler.portable(level or self.levels[0]), self.architecture)

    def package_toolchain(self, level: str) -> Toolchain:
        """Few processors still lack AVX2, so their code is optimised less, and compiles a third sooner."""
        toolchain = self.toolchain(level)
        return replace(toolchain, command=(*toolchain.command, "-O1")) if level == "x86-64" else toolchain

    def python_toolchain(self) -> Toolchain:
        """Debian keeps a `pyconfig.h` for each architecture. Ours agree in all that the stable ABI uses."""
        toolchain, headers = self.package_toolchain(self.levels[0]), Path(sysconfig.get_path("include"))
        own = headers.parent / str(sysconfig.get_config_var("MULTIARCH")) / headers.name / "pyconfig.h"
        if not self.is_cross or not own.is_file():
            return toolchain
        folder = cache.folder() / f"headers-{cache.key_of(own.read_text())}"
        stand_in = folder / f"{self.architecture}-linux-gnu" / headers.name / own.name
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        with replacing(stand_in) as file:
            file.write(own.read_bytes())
        return replace(toolchain, command=(*toolchain.command, f"-I{folder}"))

    def executorch_libraries(self) -> Path:
        """The folder that holds `EXECUTORCH_LIBRARIES` for this architecture."""
        return (_aarch64_executorch() if self.is_cross else installed_executorch()) / "lib"


def for_target(target: str) -> Machine:
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        raise SetupError(
            "latebind builds packages on Linux for x86_64 and aarch64, but not here.",
            advice="latebind.to_sources writes the model as C++ on any system.",
        )
    native = Toolchain.for_this_machine(Runtime(*runtime_ext.FOLDERS))
    if target in ("cpu", platform.machine()):
        return Machine(platform.machine(), native)
    name, *flags = shlex.split(os.environ.get("LATEBIND_AARCH64_CXX", "")) or ["aarch64-linux-gnu-g++"]
    if (found := shutil.which(name)) is None:
        raise SetupError(
            f'latebind needs a cross compiler for target="aarch64", but {name!r} was not found.',
            advice="Install one (on Debian or Ubuntu: apt install g++-aarch64-linux-gnu),"
            " or name it in LATEBIND_AARCH64_CXX.",
        )
    for_native = shlex.split(os.environ.get("CXX", ""))[1:]
    ours = native.command[1 : len(native.command) - len(for_native)]
    return Machine(target, replace(native, command=(found, *ours, *flags)))


def installed_executorch() -> Path:
    if (folder := libraries.executorch_folder()) is None:
        raise SetupError(
            "latebind needs the libraries of the executorch wheel for this model.",
            advice="Install latebind again with its dependencies, which include it.",
        )
    return folder


def _aarch64_executorch() -> Path:
    """The unpacked aarch64 wheel: the user's, or else one that pip fetches into the cache."""
    if given := os.environ.get("LATEBIND_AARCH64_EXECUTORCH"):
        for folder in (Path(given), Path(given) / "executorch"):
            if _holds_aarch64_libraries(folder):
                return folder
        raise SetupError(
            f"LATEBIND_AARCH64_EXECUTORCH names {given!r}, which lacks ExecuTorch's aarch64 libraries.",
            advice=_fetching_advice(),
        )
    folder = cache.folder() / f"executorch-{_executorch_version()}-aarch64"
    if not _holds_aarch64_libraries(folder):
        _fetch(folder)
    return folder


def _holds_aarch64_libraries(folder: Path) -> bool:
    paths = (folder / "lib" / name for name in EXECUTORCH_LIBRARIES)
    return all(path.is_file() and architecture_of(path.read_bytes()) == "aarch64" for path in paths)


def _executorch_version() -> str:
    installed_executorch()
    return importlib.metadata.version("executorch").partition("+")[0]


def _wheel_arguments() -> list[str]:
    platform_only = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64"]
    return [*platform_only, f"executorch=={_executorch_version()}"]


def _fetching_advice() -> str:
    command = shlex.join(["pip", "install", "--target", "DIR", *_wheel_arguments()])
    return f"Run `{command}` where pip can reach an index, and set LATEBIND_AARCH64_EXECUTORCH=DIR."


def _fetch(folder: Path) -> None:
    print(f"latebind: fetching ExecuTorch's aarch64 wheel with pip, into {folder}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="building-") as workshop:
        command = [sys.executable, "-m", "pip", "download", "--dest", workshop, *_wheel_arguments()]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SetupError(
                "latebind needs XNNPACK from ExecuTorch's aarch64 wheel, which pip could not fetch:\n"
                + result.stderr.strip()[-1000:],
                advice=_fetching_advice(),
            )
        with zipfile.ZipFile(next(Path(workshop).glob("*.whl"))) as wheel:
            wanted = tuple(f"executorch/{part}/" for part in ("include", "lib", "share"))
            wheel.extractall(workshop, [name for name in wheel.namelist() if name.startswith(wanted)])
        if _holds_aarch64_libraries(folder):  # Another process was faster.
            return
        shutil.rmtree(folder, ignore_errors=True)
        try:
            (Path(workshop) / "executorch").rename(folder)
        except OSError:
            if not _holds_aarch64_libraries(folder):
                raise

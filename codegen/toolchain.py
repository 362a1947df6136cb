"""Finds a C++ compiler and builds shared libraries with it, through the cache."""

from __future__ import annotations

import errno
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from latebind.codegen import cache
from latebind.codegen.needs import Needs
from latebind.lowering.errors import CompileError, SetupError

# Integers wrap and floats are not contracted, so that results are eager's.
_EXACT = ("-fwrapv", "-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing")
_FLAGS = ("-std=c++17", "-O2", "-fPIC", *_EXACT, "-fvisibility=hidden")
# For others' projects, whose own flags may say the opposite. Even a debug build is optimised.
PORTABLE_FLAGS = ("-O2", "-fno-fast-math", *_EXACT, "-fexceptions")
_INCLUDED = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
_OUT_OF_ROOM = {errno.ENOSPC: "No space left on device", errno.EDQUOT: "quota exceeded"}


@dataclass(frozen=True)
class Runtime:
    """Where the runtime's headers are, and the sources that some of them have."""

    include: Path
    kernels: Path
    eigen: Callable[[], Path]  # It is looked for only when a kernel includes it.

    def files_for(self, source: str, beside: Path, needs: Needs | None = None) -> list[Path]:
        """The runtime's headers and sources that building `source` takes."""
        headers = needs.headers if needs else _includes(source)
        return self.dependencies(headers, [self.include, beside])

    def dependencies(self, headers: Sequence[str], folders: Sequence[Path]) -> list[Path]:
        """These headers, those that they reach, and the kernel sources that define what they declare."""
        found: list[Path] = []
        pending = [headers]
        while pending:
            for name in pending.pop():
                candidates = [folder / name for folder in (*folders, self.kernels)]
                if name.startswith("latebind/"):
                    candidates.append(self.kernels / Path(name).with_suffix(".cpp").name)
                new = [path for path in dict.fromkeys(candidates) if path not in found and path.is_file()]
                found += new
                pending += (_includes(_read(path)) for path in new)
        return found


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    runtime: Runtime
    is_portable: bool = False  # Its libraries go into files, and are not loaded from the cache.
    always_linked: tuple[str, ...] = ()

    @staticmethod
    def for_this_machine(runtime: Runtime) -> Toolchain:
        if sys.platform == "win32":
            raise SetupError(
                "latebind does not support torch.compile on Windows.",
                advice="Use WSL. To ship a model, build what latebind.to_sources writes with MinGW.",
            )
        chosen = shlex.split(os.environ.get("CXX", ""))
        found = next(filter(None, map(shutil.which, chosen[:1] or ["g++", "clang++", "c++"])), None)
        if found is None:
            problem = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found on PATH"
            raise SetupError(
                f"latebind needs a C++ compiler, but {problem}.",
                advice="Install g++ (on Debian or Ubuntu: apt install g++), or set CXX to a C++17 compiler.",
            )
        native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
        # Flags in CXX come last, so that they win.
        return Toolchain((found, *_FLAGS, native, *chosen[1:]), runtime)

    def portable(self, level: str) -> Toolchain:
        """Builds stripped code for every processor of an `-march` level, whatever CXX asks for."""
        kept = [flag for flag in self.command[1:] if not flag.startswith("-m")]
        return Toolchain((self.command[0], *kept, f"-march={level}", "-s"), self.runtime, is_portable=True)

    def shared_library(
        self,
        source: str,
        flags: Sequence[str] = (),
        beside: Path | None = None,
        linked: Sequence[str] = (),
        needs: Needs | None = None,
    ) -> Path:
        """Builds `source`, with the runtime's kernels that it needs.

        `beside` holds its own headers, and `linked` are more arguments for the linker. Generated code comes
        with its `needs`. A handwritten file needs what it includes.
        """
        linked = [*linked, *self.always_linked]
        needs = needs or Needs(_includes(source))
        folders = [self.runtime.include, *([beside] if beside else [])]
        files = self.runtime.dependencies(needs.headers, folders)
        kernels = [path for path in files if path.suffix == ".cpp"]
        flags = [*flags, *(f"-I{folder}" for folder in folders)]
        cores = _cores()
        parts, with_f64 = min(needs.parts, cores), needs.float64_routines

        def build(library: Path) -> None:
            main = library.with_suffix(".cpp")
            main.write_text(source, encoding="utf-8")

            def compile_part(part: int) -> Path:
                built = library.with_suffix(f".{part}.o")
                self.run(*flags, f"-DLB_PARTS={parts}", f"-DLB_PART={part}", "-c", main, "-o", built)
                return built

            with ThreadPoolExecutor(cores) as pool:
                own, kernel_objects = (
                    pool.map(compile_part, range(parts)),
                    pool.map(functools.partial(self._kernel_object, with_f64=with_f64), kernels),
                )
                objects = [*own, *kernel_objects]
            self.run("-shared", *objects, *linked, "-o", library, "-ldl", "-lpthread")

        key = self._key(source, files, [*flags, *linked, f"float64={with_f64}"])
        library = cache.cached(f"{key}.so", build)
        return library if self.is_portable else cache.loadable(library)

    def object_file(self, source: str, flags: Sequence[str], beside: Path) -> Path:
        """Compiles `source` alone, to be `linked` into a library."""
        flags = [*flags, f"-I{self.runtime.include}", f"-I{beside}"]

        def build(built: Path) -> None:
            built.with_suffix(".cpp").write_text(source, encoding="utf-8")
            self.run(*flags, "-c", built.with_suffix(".cpp"), "-o", built)

        return cache.cached(f"{self._key(source, self.runtime.files_for(source, beside), flags)}.o", build)

    def _kernel_object(self, path: Path, with_f64: bool) -> Path:
        source = _read(path)
        flags = ["-DLB_NO_FLOAT64"] if "LB_FOR_FLOATS" in source and not with_f64 else []
        headers = [file for file in self.runtime.files_for(source, path.parent) if file.suffix != ".cpp"]
        if uses_eigen(headers):  # Its assertions would quote their paths.
            flags += ["-isystem", str(self.runtime.eigen()), f"-ffile-prefix-map={self.runtime.eigen()}=."]
        name = f"{path.stem}-{self._key(source, headers, flags)}.o"
        return cache.cached(
            name, lambda built: self.run(*flags, f"-I{self.runtime.include}", "-c", path, "-o", built)
        )

    def _key(self, source: str, files: Sequence[Path], flags: Sequence[str]) -> str:
        # The compiler is told apart by its file, so that a warm cache starts no process.
        program = os.stat(self.command[0])
        compiler = f"{self.command} {program.st_size} {program.st_mtime_ns}"
        settings = (flag for flag in flags if not flag.startswith("-I"))
        return cache.key_of(compiler, _processor(), *settings, source, *map(_read, files))

    def run(self, *arguments: str | Path) -> None:
        in_english = os.environ | {"LC_ALL": "C"}
        try:
            result = subprocess.run(
                [*self.command, *arguments], capture_output=True, text=True, errors="replace", env=in_english
            )
        except OSError as error:
            raise SetupError(f"latebind could not run {self.command[0]}: {error}") from None
        if result.returncode:
            for number, message in _OUT_OF_ROOM.items():
                if message in result.stderr:
                    raise OSError(number, message)  # The cache tries another folder.
            raise CompileError(
                f"{self.command[0]} failed on latebind's code:\n{result.stderr[:4000]}",
                advice="Set CXX to GCC 12, Clang 14 or newer. If that is what ran, please report this.",
            )


def uses_eigen(files: Sequence[Path]) -> bool:
    return any("#include <Eigen/" in _read(path) for path in files)


def _includes(source: str) -> tuple[str, ...]:
    return tuple(_INCLUDED.findall(source))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@functools.cache
def _processor() -> str:
    """What `-march=native` depends on."""
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        lines = [platform.processor()]
    wanted = ("flags", "Features", "model name", "CPU part")
    return " ".join([platform.machine(), *([line for line in lines if line.startswith(wanted)] or lines)])

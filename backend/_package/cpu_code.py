"""Builds the native parts of a CPU package: its code for each level, its libraries and its hosts."""

from __future__ import annotations

import hashlib
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from latebind import _cpu, runtime_ext
from latebind._export.flatten import FlatProgram
from latebind._package.container import Blobs, Json
from latebind._pipeline import first_gpu
from latebind.codegen.cpp import print_program
from latebind.codegen.toolchain import Runtime, Toolchain
from latebind.lowering import ir
from latebind.lowering.boundary import lower_graph
from latebind.lowering.errors import CompileError
from latebind.lowering.passes import optimise
from latebind.lowering.verifier import verify
from latebind.runtime_ext import libraries

# By architecture, lowest first. The hosts are built for the lowest, since they do the choosing.
_LEVELS = {"x86_64": ("x86-64", "x86-64-v3", "x86-64-v4"), "aarch64": ("armv8-a",)}
# What XNNPACK's library links to, in the order in which they load.
_XNNPACK_NEEDS = ("libexecutorch.so", "libexecutorch_threadpool.so")


def _toolchains() -> dict[str, Toolchain]:
    if sys.platform != "linux" or platform.machine() not in _LEVELS:
        raise CompileError(f"latebind builds packages on Linux for {' and '.join(_LEVELS)}, but not here.")
    toolchain = Toolchain.for_this_machine(Runtime(runtime_ext.INCLUDE, runtime_ext.KERNELS))
    return {level: toolchain.portable(level) for level in _LEVELS[platform.machine()]}


def lower(flat: FlatProgram) -> ir.Program:
    if device := first_gpu(flat.graph):
        raise CompileError(
            f"latebind cannot package a program with tensors on {device} for the CPU.",
            advice='Pass target="cuda", or export the model on the CPU.',
        )
    program = lower_graph(flat.graph, flat.constant_inputs)
    optimise(program)
    verify(program)
    return program


def add_code(flat: FlatProgram, program: ir.Program, blobs: Blobs) -> Json:
    """Returns the members of the manifest that locate it."""
    source, toolchains = print_program(program).source, _toolchains()
    bundled = _xnnpack() if _uses_xnnpack(program) else {}
    with ThreadPoolExecutor(len(toolchains) + 1) as pool:
        code = {level: pool.submit(each.shared_library, source) for level, each in toolchains.items()}
        host = pool.submit(
            _cpu.build_python_host, next(iter(toolchains.values())), runtime_ext.PYTHON_PACKAGE_HOST
        )
    return {
        "architecture": platform.machine(),
        "code": [
            {"level": level, "data": blobs.add(built.result().read_bytes())} for level, built in code.items()
        ],
        "libraries": [{"name": name, "data": blobs.add(data)} for name, data in bundled.items()],
        "python_host": blobs.add(host.result().read_bytes()),
    }


def c_library() -> Path:
    """The library behind `latebind/package.h`. Its threads outlive packages, so it is never unloaded."""
    source = runtime_ext.C_PACKAGE_HOST.read_text(encoding="utf-8")
    lowest = next(iter(_toolchains().values()))
    toolchain = Toolchain((*lowest.command, "-Wl,-z,nodelete,-soname,liblatebind.so"), lowest.runtime)
    return toolchain.shared_library(source, beside=runtime_ext.SOURCES)


def _uses_xnnpack(program: ir.Program) -> bool:
    def may_use(call: ir.Call) -> bool:
        is_preferred = call.arguments.get("groups", 1) != 1 or platform.machine() != "x86_64"
        wanted = call.arguments.get("frozen") or (call.routine == "convolution" and is_preferred)
        return bool(wanted) and call.results[0].dtype != torch.float64

    return any(may_use(op) for op in ir.all_ops(program.body) if isinstance(op, ir.Call))


def _xnnpack() -> dict[str, bytes]:
    """The libraries under new names of the same length, which spell a hash of their contents.

    The dynamic loader matches libraries by name. With their own, these would be mistaken for those of
    whichever ExecuTorch the application has, and the other way round.
    """
    path = libraries.xnnpack_path()
    if path is None:
        raise CompileError(
            "latebind needs XNNPACK to package this model, and takes it from the executorch wheel.",
            advice="Install it: pip install 'executorch>=1.5,<1.6'",
        )
    files = {name: path.with_name(name).read_bytes() for name in (*_XNNPACK_NEEDS, path.name)}
    stem = "lb" + hashlib.sha256(b"".join(files.values())).hexdigest()[: len("executorch") - 2]
    names = {name: name.replace("executorch", stem) for name in files}

    def renamed(data: bytes) -> bytes:
        for old, new in names.items():
            data = data.replace(f"{old}\0".encode(), f"{new}\0".encode())
        return data

    return {names[name]: renamed(data) for name, data in files.items()}

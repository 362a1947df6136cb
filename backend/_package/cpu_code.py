"""Builds the native parts of a CPU package: its code for each level, its libraries and its hosts."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from latebind import _cpu, runtime_ext
from latebind._dump import Dump
from latebind._export.flatten import FlatProgram
from latebind._package.container import Blobs, Json
from latebind._package.machines import EXECUTORCH_LIBRARIES, Machine
from latebind._pipeline import first_gpu
from latebind.codegen.cpp import print_program
from latebind.lowering.errors import CompileError
from latebind.lowering.targets import CPP, Target
from latebind.lowering.tensor_ir import ir


def target_of(flat: FlatProgram) -> Target:
    if device := first_gpu(flat.graph):
        raise CompileError(
            f"latebind cannot package a program with tensors on {device} for the CPU.",
            advice='Pass target="cuda", or export the model on the CPU.',
        )
    return CPP


@dataclass(frozen=True)
class Builder:
    machine: Machine
    target_of = staticmethod(target_of)

    def add_code(self, flat: FlatProgram, program: ir.Program, blobs: Blobs, dump: Dump) -> Json:
        """Returns the members of the manifest that locate it."""
        machine, printed = self.machine, print_program(program)
        dump.code(printed)
        bundled = _xnnpack(machine) if uses_xnnpack(program, machine.architecture) else {}
        with ThreadPoolExecutor(len(machine.levels) + 1) as pool:
            code = {
                level: pool.submit(
                    machine.package_toolchain(level).shared_library, printed.source, needs=printed.needs
                )
                for level in machine.levels
            }
            host = pool.submit(
                _cpu.build_python_host, machine.python_toolchain(), runtime_ext.PYTHON_PACKAGE_HOST
            )
        return {
            "architecture": machine.architecture,
            "code": [
                {"level": level, "data": blobs.add(built.result().read_bytes())}
                for level, built in code.items()
            ],
            "libraries": [
                {"name": name, "data": blobs.add_once(name, data)} for name, data in bundled.items()
            ],
            "python_host": blobs.add_once("python_host", host.result().read_bytes()),
            "python_host_version": 2,
        }


def c_library(machine: Machine) -> Path:
    """The library behind `latebind/package.h`. Its threads outlive packages, so it is never unloaded."""
    source = runtime_ext.C_PACKAGE_HOST.read_text(encoding="utf-8")
    linked = ["-Wl,-z,nodelete,-soname,liblatebind.so"]
    return machine.toolchain().shared_library(source, beside=runtime_ext.SOURCES, linked=linked)


def uses_xnnpack(program: ir.Program, architecture: str) -> bool:
    def may_use(call: ir.Call) -> bool:
        if architecture not in call.description.xnnpack_on:
            return False
        return bool(call.arguments.get("frozen")) and call.result.dtype != torch.float64

    return any(may_use(op) for op in ir.all_ops(program.body) if isinstance(op, ir.Call))


def _xnnpack(machine: Machine) -> dict[str, bytes]:
    """The libraries under new names of the same length, which spell a hash of their contents.

    The dynamic loader matches libraries by name. With their own, these would be mistaken for those of
    whichever ExecuTorch the application has, and the other way round.
    """
    folder = machine.executorch_libraries()
    files = {name: (folder / name).read_bytes() for name in EXECUTORCH_LIBRARIES}
    stem = "lb" + hashlib.sha256(b"".join(files.values())).hexdigest()[: len("executorch") - 2]
    names = {name: name.replace("executorch", stem) for name in files}

    def renamed(data: bytes) -> bytes:
        for old, new in names.items():
            data = data.replace(f"{old}\0".encode(), f"{new}\0".encode())
        return data

    return {names[name]: renamed(data) for name, data in files.items()}

"""`latebind.package`: from an exported program to a file."""

from __future__ import annotations

import errno
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from typing import Protocol

from torch.export import ExportedProgram

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind import _progress
from latebind._export.flatten import FlatProgram, flatten_program
from latebind._package import container, cpu_code, interface, machines
from latebind.lowering import fallbacks, ir
from latebind.lowering.errors import CompileError


@_progress.stage("building the package")
def package(program: ExportedProgram, path: str | os.PathLike[str], target: str = "cpu") -> Path:
    """Compiles `program`, with its weights as they are now, into one file that runs without Python.

    `program` comes from `latebind.export` or `torch.export`. The file at `path` is replaced only once the
    new one is whole. Raises `CompileError`, listing them all, if any operators have no native code.
    """
    path = Path(path)
    check_request("package", program, path)
    builder = _builder(target)
    flat, blobs = flatten_program(program), container.Blobs()
    lowered = builder.lower(flat)
    manifest = describe(program, flat, lowered, target, blobs)
    container.write(path, manifest | builder.add_code(flat, lowered, blobs), blobs)
    return path


def check_request(function: str, program: object, path: Path) -> None:
    """Finds now what would otherwise fail after compiling."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"latebind.{function} takes an ExportedProgram, but got {type(program).__name__}."
            " Call latebind.export(model, args) first."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path.parent))


def describe(
    program: ExportedProgram, flat: FlatProgram, lowered: ir.Program, target: str, blobs: container.Blobs
) -> container.Json:
    """The members that every manifest has. The weights go into `blobs`."""
    refuse_fallbacks(lowered)
    signature, convention = interface.describe(flat, lowered, argument_names(program))
    return {
        "latebind": importlib.metadata.version("latebind"),
        "target": target,
        "signature": signature,
        "convention": convention,
        "weights": interface.add_weights(flat, lowered, blobs),
    }


class _Builder(Protocol):
    """What builds one target's code."""

    def lower(self, flat: FlatProgram) -> ir.Program: ...

    def add_code(self, flat: FlatProgram, program: ir.Program, blobs: container.Blobs) -> container.Json: ...


def _builder(target: str) -> _Builder:
    if target in machines.TARGETS:
        return cpu_code.Builder(machines.for_target(target))
    if target != "cuda":
        problem = f"latebind cannot package for target={target!r}, which is not available."
        raise CompileError(
            problem, advice='Use "cpu", for machines of this architecture, "aarch64" or "cuda".'
        )
    if importlib.util.find_spec("triton") is None:
        raise CompileError(
            'latebind needs Triton for target="cuda".', advice="Install it: pip install triton"
        )
    from latebind._package import cuda_code

    return cuda_code


def argument_names(program: ExportedProgram) -> list[str]:
    call = program.module_call_graph[0].signature
    return list((call and call.forward_arg_names) or ())


def refuse_fallbacks(program: ir.Program) -> None:
    if listed := fallbacks.listed(program):
        raise CompileError(
            "\n".join(["latebind cannot package these operators, which only PyTorch can run.", *listed]),
            advice="Write them with other operators, or move them out of the exported model.",
        )

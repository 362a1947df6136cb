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
from latebind._export.flatten import FlatProgram, flatten_program
from latebind._package import container, cpu_code, interface
from latebind.lowering import fallbacks, ir
from latebind.lowering.errors import CompileError


def package(program: ExportedProgram, path: str | os.PathLike[str], target: str = "cpu") -> Path:
    """Compiles `program`, with its weights as they are now, into one file that runs without Python.

    `program` comes from `latebind.export` or `torch.export`. The file at `path` is replaced only once the
    new one is whole. Raises `CompileError`, listing them all, if any operators have no native code.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"latebind.package takes an ExportedProgram, but got {type(program).__name__}."
            " Call latebind.export(model, args) first."
        )
    builder = _builder(target)
    path = Path(path)
    if not path.parent.is_dir():  # Found now, and not after compiling.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path.parent))

    flat, blobs = flatten_program(program), container.Blobs()
    lowered = builder.lower(flat)
    refuse_fallbacks(lowered)
    signature, convention = interface.describe(flat, lowered, argument_names(program))
    manifest = {
        "latebind": importlib.metadata.version("latebind"),
        "target": target,
        "signature": signature,
        "convention": convention,
        "weights": interface.add_weights(flat, lowered, blobs),
        **builder.add_code(flat, lowered, blobs),
    }
    container.write(path, manifest, blobs)
    return path


class _Builder(Protocol):
    """The module that builds one target's code."""

    def lower(self, flat: FlatProgram) -> ir.Program: ...

    def add_code(self, flat: FlatProgram, program: ir.Program, blobs: container.Blobs) -> container.Json: ...


def _builder(target: str) -> _Builder:
    if target == "cpu":
        return cpu_code
    if target != "cuda":
        problem = f"latebind cannot package for target={target!r}, which is not available."
        raise CompileError(problem, advice='Use "cpu", for machines of this architecture, or "cuda".')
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
    listed = dict.fromkeys(
        f"{fallbacks.name(op.target)}, because {op.reason}:\n"
        + (op.location.describe() if op.location else "  (no source line)")
        for op in ir.all_ops(program.body)
        if isinstance(op, ir.Fallback)
    )
    if listed:
        raise CompileError(
            "\n".join(["latebind cannot package these operators, which only PyTorch can run.", *listed]),
            advice="Write them with other operators, or move them out of the exported model.",
        )

"""`latebind.package`: from an exported program to a file."""

from __future__ import annotations

import errno
import importlib.metadata
import os
from pathlib import Path

from torch.export import ExportedProgram

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind._export.flatten import FlatProgram, flatten_program
from latebind._package import container, interface, native
from latebind.lowering import fallbacks, ir
from latebind.lowering.boundary import lower_graph
from latebind.lowering.errors import CompileError
from latebind.lowering.passes import optimise
from latebind.lowering.verifier import verify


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
    if target != "cpu":
        raise CompileError(
            f"latebind cannot package for target={target!r}: it is not available.", advice='Use "cpu".'
        )
    path = Path(path)
    if not path.parent.is_dir():  # Found now, and not after compiling.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path.parent))

    flat, blobs = flatten_program(program), container.Blobs()
    lowered = lower_natively(flat)
    signature, convention = interface.describe(flat, lowered, argument_names(program))
    manifest = {
        "latebind": importlib.metadata.version("latebind"),
        "target": target,
        "signature": signature,
        "convention": convention,
        "weights": interface.add_weights(flat, lowered, blobs),
        **native.add_code(lowered, blobs),
    }
    container.write(path, manifest, blobs)
    return path


def argument_names(program: ExportedProgram) -> list[str]:
    call = program.module_call_graph[0].signature
    return list((call and call.forward_arg_names) or ())


def lower_natively(flat: FlatProgram) -> ir.Program:
    """A planned program for the CPU that needs nothing of ATen."""
    program = lower_graph(flat.graph, flat.constant_inputs)
    optimise(program)
    verify(program)
    refuse_fallbacks(program)
    return program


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

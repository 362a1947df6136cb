"""`latebind.package`: from an exported program to a file."""

from __future__ import annotations

import contextlib
import errno
import importlib.metadata
import importlib.util
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram

import latebind.lowering.rules  # noqa: F401 (registers them)
from latebind import _progress
from latebind._dump import Dump
from latebind._export.flatten import FlatProgram, State, flatten_program
from latebind._export.state.ownership import ownership_of
from latebind._package import container, cpu_code, interface, machines, methods, packing, undo
from latebind._package.convention import Convention
from latebind._pipeline import plan
from latebind.lowering.errors import CompileError, SetupError
from latebind.lowering.frontend import fallbacks
from latebind.lowering.targets import Target
from latebind.lowering.tensor_ir import ir

_DEEPEST = 256  # `kDeepest` in json.h
_OF_EACH_METHOD = ("name", "signature", "convention", "weights", "code", "delegate")


@_progress.stage("building the package")
def package(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    path: str | os.PathLike[str],
    target: str = "cpu",
) -> Path:
    """Compiles `program`, with its weights as they are now, into one file that runs without Python.

    `program` comes from `latebind.export` or `torch.export`. A dict of programs from one model gives a
    package with a method for each, and these share their weights and state. The file at `path` is replaced
    only once the new one is whole. Raises `CompileError`, listing them all, if any operators have no native
    code.
    """
    path = Path(path)
    programs = requested("package", program, path)
    builder, blobs = _builder(target), container.Blobs()
    with own_errors():
        flats = flatten_together(programs)
        if target == "cuda":
            _check_for_cuda(flats.values())
        compiled = {
            name: _build(programs[name], flat, builder, target, blobs) for name, flat in flats.items()
        }
        if target != "cuda":
            packing.count_packings(list(compiled.values()))
    built = [each for each, _ in compiled.values()]
    manifest = manifest_of(built, list(programs) if isinstance(program, Mapping) else None)
    if len(built) > 1:
        manifest["libraries"] = max((each["libraries"] for each in built), key=len)
    container.write(path, manifest, blobs)
    return path


def manifest_of(described: Sequence[container.Json], names: Sequence[str] | None) -> container.Json:
    if names is None:
        return described[0]
    manifest, *others = (each | {"name": name} for each, name in zip(described, names, strict=True))
    if others:
        manifest["methods"] = [{key: each[key] for key in _OF_EACH_METHOD if key in each} for each in others]
    return manifest


def _build(
    program: ExportedProgram, flat: FlatProgram, builder: _Builder, target: str, blobs: container.Blobs
) -> tuple[container.Json, ir.Program]:
    dump = Dump(flat.graph)
    lowered = plan(flat.graph, flat.constant_inputs, builder.target_of(flat), dump.stage)
    spared = () if target == "cuda" else undo.protect_state(flat, lowered, host_may_fail=False)
    described = describe(program, flat, lowered, target, blobs, spared)
    return described | builder.add_code(flat, lowered, blobs, dump), lowered


def _check_for_cuda(flats: Collection[FlatProgram]) -> None:
    advice = "Package it for the CPU."
    if len(flats) > 1:
        raise CompileError("latebind cannot package several methods for CUDA.", advice=advice)
    for each in (each for flat in flats for each in flat.inputs):
        if isinstance(each, State) and each.varying_dims:
            problem = f"latebind cannot package `{each.name}` for CUDA, since its size changes between calls."
            raise CompileError(problem, advice=advice)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Reports a fault of the compiler's own as one."""
    try:
        yield
    except (CompileError, MemoryError, Warning):
        raise
    except OSError as error:
        advice = "It builds in its cache folder, which LATEBIND_CACHE_DIR sets."
        raise SetupError(f"latebind could not build the program: {error}", advice=advice) from error
    except Exception as error:
        problem = f"latebind could not compile the program: {type(error).__name__}: {error}"
        raise CompileError(problem, advice="This is a fault in latebind. Please report it.") from error


def flatten_together(programs: Mapping[str, ExportedProgram]) -> dict[str, FlatProgram]:
    flats = {name: flatten(each) for name, each in programs.items()}
    if len(flats) == 1:
        return flats
    return methods.joined(flats, {name: ownership_of(each) for name, each in programs.items()})


def flatten(program: ExportedProgram) -> FlatProgram:
    """Looks at the weights first, since flattening reads them."""
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    held = {**program.state_dict, **program.constants}
    for spec in program.graph_signature.input_specs:
        if spec.arg.name in used and isinstance(tensor := held.get(str(spec.target)), torch.Tensor):
            interface.require_data(tensor, str(spec.target))
    return flatten_program(program)


def requested(function: str, program: Any, path: Path) -> Mapping[str, ExportedProgram]:
    """The programs by name. Finds now what would otherwise fail after compiling."""
    programs = program if isinstance(program, Mapping) and program else {"forward": program}
    for name, each in programs.items():
        methods.check_name(name)
        if not isinstance(each, ExportedProgram):
            raise TypeError(
                f"latebind.{function} takes an ExportedProgram, but got {type(each).__name__}."
                " Call latebind.export(model, args) first."
            )
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path.parent))
    container.check_replaceable(path)
    return programs


def describe(
    program: ExportedProgram,
    flat: FlatProgram,
    lowered: ir.Program,
    target: str,
    blobs: container.Blobs,
    spared: Collection[int],
) -> container.Json:
    """The members that every manifest has. The weights go into `blobs`."""
    refuse_fallbacks(lowered)
    signature, convention = interface.describe(flat, lowered, argument_names(program))
    if _depth(convention) > _DEEPEST:
        raise CompileError("latebind cannot package arguments or results that are nested so deeply.")
    Convention(convention)  # What this cannot follow would be a file that does not load.
    return {
        "latebind": importlib.metadata.version("latebind"),
        "target": target,
        "signature": signature,
        "convention": convention,
        "weights": interface.add_weights(flat, lowered, blobs, spared),
    }


class _Builder(Protocol):
    """What builds one target's code."""

    def target_of(self, flat: FlatProgram) -> Target: ...

    def add_code(
        self, flat: FlatProgram, program: ir.Program, blobs: container.Blobs, dump: Dump
    ) -> container.Json: ...


def _builder(target: str) -> _Builder:
    if target in machines.TARGETS:
        return cpu_code.Builder(machines.for_target(target))
    if target != "cuda":
        problem = f"latebind cannot package for target={target!r}, which is not available."
        raise CompileError(
            problem, advice='Use "cpu", for machines of this architecture, "aarch64" or "cuda".'
        )
    if importlib.util.find_spec("triton") is None:
        raise SetupError('latebind needs Triton for target="cuda".', advice="Install it: pip install triton")
    from latebind._package import cuda_code

    return cuda_code


def _depth(item: object) -> int:
    children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    return 1 + max(map(_depth, children), default=0)


def argument_names(program: ExportedProgram) -> list[str]:
    call = program.module_call_graph[0].signature
    return list((call and call.forward_arg_names) or ())


def refuse_fallbacks(program: ir.Program) -> None:
    if listed := fallbacks.listed(program):
        raise CompileError(
            "\n".join(["latebind cannot package these operators, which only PyTorch can run.", *listed]),
            advice="Write them with other operators, or move them out of the exported model.",
        )

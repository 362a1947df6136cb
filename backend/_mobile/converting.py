"""`latebind.to_executorch`: from an exported program to a .pte, its library and the library's sources."""

from __future__ import annotations

import os
import platform
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from latebind import _pipeline, _progress
from latebind._dump import Dump
from latebind._export.flatten import FlatProgram
from latebind._mobile import delegate, output_planning, pte, schema
from latebind._package import building, container, cpu_code, machines, summary, undo
from latebind.codegen.cpp import CppProgram, print_program
from latebind.lowering.errors import CompileError, SetupError
from latebind.lowering.tensor_ir import ir

_NOT_IN_KOTLIN = ("bool", "int16", "bfloat16", "complex64", "complex128")


@_progress.stage("building for ExecuTorch")
def to_executorch(
    program: ExportedProgram | Mapping[str, ExportedProgram],
    path: str | os.PathLike[str],
    target: str = "cpu",
    *,
    capacity: output_planning.Capacity = None,
) -> Path:
    """Compiles `program` for ExecuTorch, and reports on stderr what memory it planned.

    For "model.pte" it also writes "libmodel.so", which holds the code, and "model-sources/", which builds
    that library with CMake or Swift. Where the library cannot be built, it warns and writes the rest. A dict
    of programs from one model gives a method for each, and these share their weights and state.

    An output has room for its proven bound. `capacity` is the room for those that have none, in rows: the
    product of the sizes that vary. A dict sets it by the output's name, with `None` for the rest.
    """
    path = Path(path)
    programs = building.requested("to_executorch", program, path)
    version = pte.NAMED_METHODS if isinstance(program, Mapping) else pte.ONE_PROGRAM
    if target not in machines.TARGETS:
        problem = f"latebind cannot convert for target={target!r}, which is not available."
        raise CompileError(problem, advice='Use "cpu", for machines of this architecture, or "aarch64".')

    with building.own_errors():
        flats, blobs = building.flatten_together(programs), container.Blobs()
        compiled = [_compile(programs[name], flat, target, blobs) for name, flat in flats.items()]
    methods, lowered, printed = zip(*compiled, strict=True)
    outputs = [output for each in methods for output in each["signature"]["outputs"]]
    capacities = output_planning.checked_capacities(capacity, outputs)
    with building.own_errors():
        for method, each in zip(methods, lowered, strict=True):
            method["delegate"] = _for_delegate(method["signature"], each, capacities)
        manifest = building.manifest_of(methods, list(programs) if version == pte.NAMED_METHODS else None)
        model = delegate.Model(printed, methods, version)
        library, sources = pte.library_beside(path), pte.sources_beside(path)
        manifest["delegate"] |= {"version": version, "model": model.id}
        manifest["delegate"] |= {"library": library.name, "sources": sources.name}
        code = _build_where_possible(model, target, manifest)
        payload = container.serialise(manifest, blobs)
        size = sum(map(len, payload))
        plan = schema.program(manifest, size)
        files = {path: [pte.head(plan, size), *payload]}
        files |= {} if code is None else {library: [code]}
        for name, text in model.project(path.stem).items():
            files[sources / name] = [text]
    container.write_together(files)
    _warn_of_kotlin(outputs)
    print(summary.conversion_report(path, manifest), file=sys.stderr)
    return path


def _build_where_possible(model: delegate.Model, target: str, manifest: container.Json) -> bytes | None:
    """The library, which it describes in the manifest."""
    try:
        machine = machines.for_target(target)
        machines.installed_executorch()
    except SetupError as error:
        warnings.warn(
            f"{manifest['delegate']['library']} is left out; build it from its sources. {error}", stacklevel=4
        )
        manifest["architecture"] = platform.machine() if target == "cpu" else target
        manifest["delegate"]["level"] = "any processor"
        return None
    code = model.build(machine).read_bytes()
    manifest["architecture"] = machine.architecture
    manifest["delegate"] |= {"level": machine.usual_level, "library_fingerprint": pte.fingerprint(code)}
    return code


def _warn_of_kotlin(outputs: Sequence[container.Json]) -> None:
    unreadable = [
        f"{each['name']} ({each['dtype']})"
        for each in outputs
        if each["dtype"] in _NOT_IN_KOTLIN and not each["is_number"]
    ]
    if unreadable:
        warnings.warn(
            f"ExecuTorch's Android library cannot hand these outputs to Kotlin: {', '.join(unreadable)}."
            " For Android, return them as uint8, int32 or float32.",
            stacklevel=4,
        )


def _compile(
    program: ExportedProgram, flat: FlatProgram, target: str, blobs: container.Blobs
) -> tuple[container.Json, ir.Program, CppProgram]:
    output_planning.require_maxima(flat)
    dump = Dump(flat.graph)
    lowered = _pipeline.plan(flat.graph, flat.constant_inputs, cpu_code.target_of(flat), dump.stage)
    spared = undo.protect_state(flat, lowered, host_may_fail=True)  # An output may exceed its capacity.
    described = building.describe(program, flat, lowered, target, blobs, spared)
    dump.code(printed := print_program(lowered))
    return described, lowered, printed


def _for_delegate(
    signature: container.Json, lowered: ir.Program, capacities: Mapping[Any, int]
) -> container.Json:
    outputs = output_planning.plan_outputs(signature, lowered, capacities)
    return {
        "draws": any(isinstance(op, ir.Call) and op.description.draws for op in ir.all_ops(lowered.body)),
        "outputs": outputs,
        "planned_bytes": output_planning.planned_bytes(outputs),
    }

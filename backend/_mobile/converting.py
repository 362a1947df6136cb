"""`latebind.to_executorch`: from an exported program to a .pte, its library and the library's sources."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.export import ExportedProgram

from latebind import _pipeline, _progress
from latebind._dump import Dump
from latebind._mobile import delegate, output_planning, pte, schema
from latebind._package import building, container, cpu_code, machines, summary, undo
from latebind.codegen.cpp import print_program
from latebind.lowering.errors import CompileError
from latebind.lowering.tensor_ir import ir


@_progress.stage("building for ExecuTorch")
def to_executorch(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    target: str = "cpu",
    *,
    capacity: output_planning.Capacity = None,
) -> Path:
    """Compiles `program` for ExecuTorch, and reports on stderr what memory it planned.

    For "model.pte" it also writes "libmodel.so", which holds the code, and "model-sources/", a CMake project
    that builds that library with any other toolchain.

    An output has room for its proven bound. `capacity` is the room for those that have none, in rows: the
    product of the sizes that vary. A dict sets it by the output's name, with `None` for the rest.
    """
    path = Path(path)
    building.check_request("to_executorch", program, path)
    if target not in machines.TARGETS:
        problem = f"latebind cannot convert for target={target!r}, which is not available."
        raise CompileError(problem, advice='Use "cpu", for machines of this architecture, or "aarch64".')
    machine = machines.for_target(target)

    with building.own_errors():
        flat, blobs = building.flatten(program), container.Blobs()
        output_planning.require_maxima(flat)
        dump = Dump(flat.graph)
        lowered = _pipeline.plan(flat.graph, flat.constant_inputs, cpu_code.target_of(flat), dump.stage)
        spared = undo.protect_state(flat, lowered, host_may_fail=True)  # An output may exceed its capacity.
        manifest = building.describe(program, flat, lowered, target, blobs, spared)
    capacities = output_planning.checked_capacities(capacity, manifest["signature"]["outputs"])
    with building.own_errors():
        outputs = output_planning.plan_outputs(manifest["signature"], lowered, capacities)
        printed = print_program(lowered)
        dump.code(printed)
        model = delegate.Model(machine, printed, manifest)
        code = model.build().read_bytes()
        library, sources = pte.library_beside(path), pte.sources_beside(path)
        manifest["architecture"] = machine.architecture
        manifest["delegate"] = {
            "version": pte.PAYLOAD_VERSION,
            "model": model.id,
            "level": model.level,
            "draws": any(isinstance(op, ir.Call) and op.description.draws for op in ir.all_ops(lowered.body)),
            "library": library.name,
            "library_fingerprint": pte.fingerprint(code),
            "sources": sources.name,
            "outputs": outputs,
            "planned_bytes": output_planning.planned_bytes(outputs),
        }
        payload = container.serialise(manifest, blobs)
        size = sum(map(len, payload))
        plan = schema.program(manifest["signature"], outputs, size)
        files = {path: [pte.head(plan, size), *payload]}
        files[library] = [code]
        for name, text in model.project(path.stem).items():
            files[sources / name] = [text]
    _write_together(files)
    print(summary.conversion_report(path, manifest), file=sys.stderr)
    return path


def _write_together(files: Mapping[Path, Sequence[bytes | memoryview]]) -> None:
    """No file is replaced until all are written, and the first is replaced last."""
    folders = sorted({folder for path in files for folder in path.parents if not folder.is_dir()})
    try:
        for folder in folders:
            folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as staged:
            for path, pieces in files.items():
                file = staged.enter_context(container.replacing(path))
                file.writelines(pieces)
                file.flush()
    except BaseException:
        for folder in reversed(folders):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise

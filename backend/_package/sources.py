"""`latebind.to_sources`: from an exported program to a folder that any C++17 toolchain builds."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.export import ExportedProgram

from latebind import _progress, runtime_ext
from latebind._dump import Dump
from latebind._export.flatten import FlatProgram
from latebind._package import building, container, cpu_code, packing, project_files, undo
from latebind._package.project_files import RUNTIME
from latebind._pipeline import plan
from latebind.codegen import cache
from latebind.codegen.cpp import CppProgram, print_program
from latebind.codegen.toolchain import PORTABLE_FLAGS
from latebind.lowering.tensor_ir import ir

WEIGHTS = "model.weights"
_BINDINGS = {
    "CMakeLists.txt": "CMakeLists.txt",
    "jni/latebind_jni.cpp": "latebind_jni.cpp",
    "java/latebind/Model.java": "Model.java",
    "java/latebind/Tensor.java": "Tensor.java",
}

_MODEL = """\
// The functions of latebind/package.h, for the programs that are linked with this file.
#include "package/c_api.h"
#include "package/linked_code.h"

extern "C" {{
{declarations}}}

namespace lb::package {{
static const lb_program* const kPrograms[] = {{{programs}}};
static const LinkedSymbol kSymbols[] = {{
{symbols}    {{nullptr, nullptr}}}};
const LinkedModel kLinkedModel = {{"{id}", kPrograms, {count}, kSymbols}};
}}  // namespace lb::package
"""


@_progress.stage("writing the sources")
def to_sources(
    program: ExportedProgram | Mapping[str, ExportedProgram], folder: str | os.PathLike[str]
) -> Path:
    """Writes `program` as C++, with its weights and with projects for CMake, Java and Swift.

    It needs no compiler. The library that these build has the C API of packages, and loads no code at run
    time. A dict of programs gives a method for each. The folder is made if it is missing. No file in it is
    replaced until all are written, and files of other names stay.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), os.fspath(folder))
    programs = building.requested("to_sources", program, folder / WEIGHTS if folder.exists() else folder)
    with building.own_errors():
        flats, blobs = building.flatten_together(programs), container.Blobs()
        compiled = [_compile(programs[name], flat, blobs) for name, flat in flats.items()]
        packing.count_packings(compiled)
        codes = [print_program(lowered) for _, lowered in compiled]
        methods = [described for described, _ in compiled]
        interfaces = [{name: each[name] for name in ("signature", "weights")} for each in methods]
        model = cache.key_of(*(code.source for code in codes), json.dumps(interfaces))[:16]
        manifest = building.manifest_of(methods, list(programs) if isinstance(program, Mapping) else None)
        # On x86 only int8 layers run in XNNPACK, and these sources keep to that on every processor.
        has_int8 = any(cpu_code.uses_xnnpack(lowered, "x86_64") for _, lowered in compiled)
        files = _project(codes, model, has_int8)
    weights = container.serialise(manifest | {"model": model, "architecture": "any", "libraries": []}, blobs)
    container.write_together({folder / WEIGHTS: weights} | {folder / name: [x] for name, x in files.items()})
    return folder


def _compile(
    program: ExportedProgram, flat: FlatProgram, blobs: container.Blobs
) -> tuple[container.Json, ir.Program]:
    lowered = plan(flat.graph, flat.constant_inputs, cpu_code.target_of(flat), Dump(flat.graph).stage)
    spared = undo.protect_state(flat, lowered, host_may_fail=False)
    return building.describe(program, flat, lowered, "sources", blobs, spared) | {"code": []}, lowered


def _project(codes: Sequence[CppProgram], model: str, has_int8: bool) -> dict[str, bytes]:
    """By their paths in the folder."""
    needs = project_files.needs_of(codes)
    kernels = RUNTIME.files_for("", runtime_ext.SOURCES, needs)
    kernels = [path for path in kernels if has_int8 or not path.name.endswith("xnnpack.cpp")]
    symbols = [f"latebind_program_{model}_{number}" for number in range(len(codes))]
    functions = project_files.xnnpack_functions(kernels) if has_int8 else []
    registration = _MODEL.format(
        declarations="".join(
            [
                *(f"extern const lb_program {each};\n" for each in symbols),
                *(f"void {each}();\n" for each in functions),
            ]
        ),
        programs=", ".join(f"&{each}" for each in symbols),
        symbols="".join(f'    {{"{each}", {each}}},\n' for each in functions),
        id=model,
        count=len(codes),
    )
    paths = sorted({*kernels, *RUNTIME.files_for(registration, runtime_ext.SOURCES)})
    files = {_place_of(path): path.read_bytes() for path in paths} | {"src/model.cpp": registration.encode()}
    for number, (code, symbol) in enumerate(zip(codes, symbols, strict=True)):
        files[f"src/program_{number}.cpp"] = project_files.renamed(code, symbol).encode()
    sources = sorted(name for name in files if name.endswith(".cpp"))
    flags = [*PORTABLE_FLAGS, "-fvisibility=hidden", "-DLB_FLOATS_IN_XNNPACK=0", f"-Dlb=lb_{model}"]
    flags += [] if needs.float64_routines else ["-DLB_NO_FLOAT64"]
    files |= project_files.eigen_files(kernels)
    files |= {name: (runtime_ext.BINDINGS / source).read_bytes() for name, source in _BINDINGS.items()}
    files["sources.txt"] = _lines(sources)
    files["compile_flags.txt"] = _lines(["-std=c++17", "-Iinclude", "-Isrc", "-isystemeigen", *flags])
    swift = project_files.SwiftPackage("LatebindModel", "include", ["src", "eigen"], flags)
    return files | {"Package.swift": swift.manifest({WEIGHTS: None} | files, sources)}


def _place_of(path: Path) -> str:
    """The public header is alone in its folder, since Swift imports all that is there."""
    if path == runtime_ext.C_PACKAGE_HEADER:
        return "include/latebind/package.h"
    root = next(
        x for x in (runtime_ext.INCLUDE, runtime_ext.KERNELS, runtime_ext.SOURCES) if x in path.parents
    )
    return f"src/{path.relative_to(root).as_posix()}"


def _lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()

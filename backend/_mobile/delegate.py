"""A model's native library, which holds its code and the delegate, and the CMake project that builds it."""

from __future__ import annotations

import importlib.metadata
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from latebind import runtime_ext
from latebind._package import machines, project_files
from latebind._package.container import Json
from latebind._package.project_files import RUNTIME
from latebind.codegen import cache
from latebind.codegen.cpp import CppProgram, syntax
from latebind.codegen.toolchain import PORTABLE_FLAGS

# The delegate runs before the processor is checked, so it must share no inline function with the kernels.
_OWN_NAMESPACE = "-Dlb=lb_delegate"
_DEFINITIONS = ("C10_USING_CUSTOM_GENERATED_MACROS", "ET_EVENT_TRACER_ENABLED", "ET_USE_THREADPOOL", "NDEBUG")
_SWIFT_FRAMEWORKS = '.package(url: "https://github.com/pytorch/executorch.git", branch: "swiftpm-1.5.1")'

_REGISTRATION = """\
// Registers the model with the delegate when the library loads.
#include "executorch/model.h"
#include "executorch/python_signals.h"

#ifndef LB_LEVEL
#define LB_LEVEL ""
#endif

extern "C" {{
__attribute__((visibility("default"))) lb_python latebind_python_{id} = {{}};
__attribute__((visibility("default"))) lb_mark* latebind_mark_{id} = nullptr;  // set while Python profiles
{declarations}}}

namespace {{
lb_status poll(lb_host*) {{ return lb::delegate::poll_python(latebind_python_{id}); }}

void mark(const char* kernel, const char* location, const char* module) {{
  if (lb_mark* const listener = latebind_mark_{id}) listener(kernel, location, module);
}}

const lb_symbol symbols[] = {{
    {{"lb_mark", reinterpret_cast<void (*)()>(mark)}},
    {{"lb_poll", reinterpret_cast<void (*)()>(poll)}},
{symbols}    {{nullptr, nullptr}}}};
}}  // namespace
"""

_METHOD = """
static const char interface_{number}[] =
{interface};

extern "C" {{
extern const lb_program {program};
__attribute__((visibility("default"))) lb_model {model} = {{
    "{id}", &{program}, interface_{number}, LB_LEVEL, symbols}};
}}

static const bool registered_{number} = lb::delegate::register_model({model}, {version});
"""


class Model:
    """Its `id` covers the code and the layout of the weights, but not their values."""

    def __init__(self, codes: Sequence[CppProgram], methods: Sequence[Json], version: int) -> None:
        self._version = version
        self._interfaces = [{name: each[name] for name in ("signature", "weights")} for each in methods]
        self.id = cache.key_of(*(code.source for code in codes), json.dumps([version, self._interfaces]))[:16]
        self._source = codes[0].source
        self._later_sources = [project_files.renamed(x, self._program(n)) for n, x in enumerate(codes[1:], 1)]
        self._needs = project_files.needs_of(codes)
        self._kernel_files = RUNTIME.files_for(self._source, runtime_ext.SOURCES, self._needs)
        self._functions = project_files.xnnpack_functions(self._kernel_files)

    def build(self, machine: machines.Machine) -> Path:
        lowest, toolchain = machine.toolchain(), machine.toolchain(machine.usual_level)
        headers = machines.installed_executorch() / "include"
        flags = [
            *(f"-D{name}" for name in _DEFINITIONS),
            f"-DEXECUTORCH_RELEASE={importlib.metadata.version('executorch')}",  # for the cache's key
            *("-fno-rtti", _OWN_NAMESPACE, f"-I{headers}", f"-ffile-prefix-map={headers}=."),
            f"-I{headers / 'executorch/runtime/core/portable_type/c10'}",
        ]
        own = [_OWN_NAMESPACE, f'-DLB_LEVEL="{machine.usual_level}"']
        backend = runtime_ext.DELEGATE.read_text(encoding="utf-8")
        with ThreadPoolExecutor(2) as pool:
            objects = [
                pool.submit(lowest.object_file, backend, flags, runtime_ext.SOURCES),
                pool.submit(lowest.object_file, self._registration(), own, runtime_ext.SOURCES),
                *(
                    pool.submit(toolchain.object_file, x, [], runtime_ext.SOURCES)
                    for x in self._later_sources
                ),
            ]
        linked = [
            *(str(each.result()) for each in objects),
            *self._executorch(machine),
            "-Wl,-Bsymbolic,-z,nodelete",
        ]
        return toolchain.shared_library(self._source, linked=linked, needs=self._needs)

    def _executorch(self, machine: machines.Machine) -> list[str]:
        """How to link it. For another machine, empty libraries of the same names do as well."""
        names = machines.EXECUTORCH_LIBRARIES[: None if self._functions else -1]
        if machine.is_cross:
            build = machine.toolchain().shared_library
            empty = [str(build("", linked=[f"-Wl,-soname,{name}"])) for name in names]
            return ["-Wl,--push-state,--no-as-needed", *empty, "-Wl,--pop-state,-rpath,$ORIGIN"]
        folder = machine.executorch_libraries()
        return [*(str(folder / name) for name in names), "-Wl,-rpath,$ORIGIN"]

    def _program(self, number: int) -> str:
        """The symbol of a method's code. The CMake project renames the first."""
        return f"latebind_program_{self.id}_{number}" if number else "latebind_program"

    def _registration(self) -> str:
        common = _REGISTRATION.format(
            id=self.id,
            declarations="".join(f"void {name}();\n" for name in self._functions),
            symbols="".join(f'    {{"{name}", {name}}},\n' for name in self._functions),
        )
        return common + "".join(map(self._method_registration, range(len(self._interfaces))))

    def _method_registration(self, number: int) -> str:
        text = json.dumps(self._interfaces[number], ensure_ascii=False).replace('{"name": ', '\n{"name": ')
        name = f"{self.id}.{number}" if number else self.id
        return _METHOD.format(
            number=number,
            id=name,
            model=f"latebind_model_{name.replace('.', '_')}",
            program=self._program(number),
            version=self._version,
            interface="\n".join(f"    {syntax.string(line)}" for line in text.split("\n")),
        )

    def project(self, stem: str) -> dict[str, bytes]:
        """The files of the CMake project, by their paths in its folder."""
        own = runtime_ext.DELEGATE.read_text(encoding="utf-8") + self._registration()
        paths = {runtime_ext.DELEGATE, *RUNTIME.files_for(own, runtime_ext.SOURCES)}
        root = runtime_ext.INCLUDE.parent
        files = {
            path.relative_to(root).as_posix(): path.read_bytes()
            for path in sorted({*paths, *self._kernel_files})
        }
        files["public/latebind/delegate.h"] = runtime_ext.DELEGATE_HEADER.read_bytes()
        files |= project_files.eigen_files(self._kernel_files)
        files |= {"program.cpp": self._source.encode(), "model.cpp": self._registration().encode()}
        files |= {f"program_{n}.cpp": source.encode() for n, source in enumerate(self._later_sources, 1)}
        name = re.sub(r"[^\w.+-]", "_", stem, flags=re.ASCII)
        sources = [each for each in files if each.endswith(".cpp")]
        settings = {
            "NAME": f"latebind_{name}",
            "FILE": f'"{name}"',
            "ID": self.id,
            "USES_XNNPACK": "ON" if self._functions else "OFF",
            "SOURCES": " ".join(sources),
        }
        files["model.cmake"] = "".join(
            f"set(MODEL_{key} {value})\n" for key, value in settings.items()
        ).encode()
        files["CMakeLists.txt"] = runtime_ext.DELEGATE_PROJECT.read_bytes()
        return files | {"Package.swift": self._swift_package(name).manifest(files, sources)}

    def _swift_package(self, name: str) -> project_files.SwiftPackage:
        names = [f"-Dlb=lb_{self.id}", f"-Dlatebind_program=latebind_program_{self.id}"]
        products = ["executorch", *(["backend_xnnpack"] if self._functions else [])]
        return project_files.SwiftPackage(
            "latebind_" + re.sub(r"\W", "_", name),
            "public",
            ["include", "src", "eigen"],
            [*PORTABLE_FLAGS, "-fno-rtti", "-DC10_USING_CUSTOM_GENERATED_MACROS", *names],
            [_SWIFT_FRAMEWORKS],
            [f'.product(name: "{each}", package: "executorch")' for each in products],
        )

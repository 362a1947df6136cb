"""Builds many programs as one library, which takes a tenth of the time of building each."""

import ctypes
import os
import re

from latebind import _cpu, _pipeline, runtime_ext
from latebind._aten_fallback import aten_fallback
from latebind.codegen.needs import Needs
from latebind.codegen.toolchain import Runtime, Toolchain

_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
_ROUTINE_IN_F64 = re.compile(r"<f64>\(\s*host\b")
_ENTRY = re.compile(r'extern "C".* latebind_program =')
# Without forced inlining, the programs share each template's code.
_QUICKLY = ("-O0", "-Dalways_inline=unused")
_CHOOSER = """
extern "C" {{
__attribute__((visibility("default"))) lb_program latebind_program;
__attribute__((visibility("default"))) void choose(int number) {{
  const lb_program programs[] = {{{}}};
  latebind_program = programs[number];
}}
}}
"""


class Bundle:
    def __init__(self, sources):
        self.numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
        includes = sorted({line for source in self.numbers for line in _INCLUDE.findall(source)})
        parts = [_renamed(source, f"program{number}") for source, number in self.numbers.items()]
        chooser = _CHOOSER.format(", ".join(f"entry_program{number}" for number in self.numbers.values()))
        toolchain = Toolchain.for_this_machine(Runtime(*runtime_ext.FOLDERS))
        source = "".join([*includes, *parts, chooser])
        headers = tuple(line.split('"')[1] for line in includes)
        needs = Needs(headers, float64_routines=bool(_ROUTINE_IN_F64.search(source)))
        self.path = toolchain.shared_library(source, _QUICKLY, needs=needs)
        self.library, self.host = ctypes.CDLL(self.path), _cpu._host(toolchain)

    def run(self, program, code, arguments):
        """The host knows one entry point in a library, so a program is loaded for just this call."""
        self.library.choose(self.numbers[code.source])
        fallbacks = tuple(map(aten_fallback, code.fallbacks))
        needs, constants = code.input_needs.encode(), tuple(program.constants)
        loaded = self.host.load(os.fsencode(self.path), needs, constants, fallbacks)
        return _pipeline._with_constant_outputs(loaded, program.body.yielded)(arguments)


def _renamed(source, name):
    source = _INCLUDE.sub("", source).replace("namespace {", f"namespace {name} {{", 1)
    source = source.replace("<lb::Instance, lb::run>", f"<lb::{name}::Instance, lb::{name}::run>")
    return _ENTRY.sub(f"const lb_program entry_{name} =", source)

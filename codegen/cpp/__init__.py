"""The C++ target: the program is scheduled for the CPU, and its loop IR is printed."""

from latebind.codegen.cpp.host import CppProgram, print_module
from latebind.codegen.schedule.cpu import schedule
from latebind.lowering.tensor_ir import ir

__all__ = ["CppProgram", "print_program"]


def print_program(program: ir.Program) -> CppProgram:
    return print_module(schedule(program))

"""The C++ target."""

from latebind.codegen.cpp.host import CppProgram, print_program

__all__ = ["CppProgram", "print_program"]

"""The Triton target: kernels, and a Python host program that keeps sizes on the device."""

from latebind.codegen.triton.host import TritonProgram, print_program

__all__ = ["TritonProgram", "print_program"]

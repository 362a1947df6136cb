"""The Triton target: kernels, and a Python host program that keeps sizes on the device."""

from latebind.codegen.triton.host import TritonProgram, print_program
from latebind.codegen.triton.launches import STATUS_READ

__all__ = ["STATUS_READ", "TritonProgram", "print_program"]

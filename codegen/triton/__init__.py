"""The Triton target: the program is scheduled for a GPU, and its loop IR is printed."""

import torch

from latebind.codegen.schedule.gpu import schedule
from latebind.codegen.schedule.gpu.launches import STATUS_READ
from latebind.codegen.triton.host import TritonProgram, print_module
from latebind.lowering.tensor_ir import ir

__all__ = ["STATUS_READ", "TritonProgram", "print_program"]


def print_program(program: ir.Program, device: torch.device) -> TritonProgram:
    """`device` is where the kernels run: the CPU, if they are interpreted."""
    return print_module(schedule(program, device))

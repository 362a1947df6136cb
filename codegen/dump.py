"""The loop IR of a planned program as text, for people to read."""

from __future__ import annotations

from typing import Literal

import torch

from latebind.codegen import cpp, triton
from latebind.lowering import ir
from latebind.lowering.values import CPU


def loop_ir_text(program: ir.Program, target: Literal["cpu", "triton"], device: torch.device = CPU) -> str:
    """Its kernels have the names that they have in the target's source. `device` is where Triton's run.

    Code that has been printed already has the same text, as its `loop_ir`.
    """
    printed = cpp.print_program(program) if target == "cpu" else triton.print_program(program, device)
    return printed.loop_ir

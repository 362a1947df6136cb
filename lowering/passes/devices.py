"""Moves work on the CPU to the GPU where only the GPU's kernels read it, so that it can fuse into them."""

from __future__ import annotations

from collections import defaultdict

import torch

from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Value


def move_to_readers(program: ir.Program, device: torch.device) -> None:
    readers: dict[Value, list[ir.Op]] = defaultdict(list)
    for op in reversed(list(ir.all_ops(program.body))):
        for value in op.results if isinstance(op, ir.Map) else ():
            if len(op.results) == 1 and all(_loads_on(reader, value, device) for reader in readers[value]):
                value.device = device
        for value in ir.own_tensors_read(op):
            readers[value].append(op)


def _loads_on(reader: ir.Op, value: Value, device: torch.device) -> bool:
    return isinstance(reader, ir.Kernel) and reader.result.device == device and value not in reader.operands

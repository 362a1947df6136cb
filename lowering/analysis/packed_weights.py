"""Which parts of its weights a planned program packs for matrix products."""

from __future__ import annotations

from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.values import Part, Storage, part_of, storage_of


def packed_parts(program: ir.Program) -> dict[Storage, set[Part | None]]:
    """For the memory of each tensor, the parts that products pack. None stands for any other read."""
    found: dict[Storage, set[Part | None]] = {}
    for op in ir.all_ops(program.body):
        if isinstance(op, ir.View):
            continue
        others = ir.own_tensors_read(op)
        if isinstance(op, ir.Call) and op.routine == "matmul" and op.arguments["frozen"]:
            right = op.arguments["right"]
            found.setdefault(storage_of(right), set()).add(part_of(right))
            if sum(operand is right for operand in op.operands) == 1:
                others.remove(right)
        for value in others:
            found.setdefault(storage_of(value), set()).add(None)
    return found

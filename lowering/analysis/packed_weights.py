"""Which parts of its weights a planned program packs for matrix products."""

from __future__ import annotations

from typing import NamedTuple

from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Storage, Value, storage_of


class Part(NamedTuple):
    """Elements of a weight, in the order in which they are read."""

    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


def part_of(value: Value) -> Part | None:
    """None unless it lies in a frozen argument, at a place that is known now."""
    shape, strides = value.shape, value.strides or ()
    if value.rank == 3 and (shape[0] == 1 or strides[0] == 0):  # one matrix, whatever the batch
        shape, strides = shape[1:], strides[1:]
    is_fixed = not any(size.free_symbols for size in (value.offset, *shape, *strides))
    return Part(value.offset, shape, strides) if is_fixed and storage_of(value).first.frozen else None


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

"""Brings sizes from data together, so that a host which must wait for one gets the others with it."""

from __future__ import annotations

from typing import Any

from latebind.lowering.tensor_ir import expr, ir


def hoist_sizes(program: ir.Program) -> None:
    for block in ir.all_blocks(program.body):
        ops: list[ir.Op] = []
        for op in block.ops:
            ops.insert(_place_for(op, ops) if _defines_size(op) else len(ops), op)
        block.ops = ops


def _defines_size(op: ir.Op) -> bool:
    return isinstance(op, ir.Filter) or (isinstance(op, ir.Define) and bool(expr.loads([op.value])))


def _place_for(op: ir.Op, earlier: list[ir.Op]) -> int:
    """The end of the first run of such operations that `op` can join."""
    needs, place = needs_of(op), len(earlier)
    for position in reversed(range(len(earlier))):
        other = earlier[position]
        run_goes_on = position + 1 < len(earlier) and _defines_size(earlier[position + 1])
        if _defines_size(other) and not run_goes_on:
            place = position + 1
        must_precede = other.has_effects and not is_unrelated_check(other, needs)
        if must_precede or not needs.isdisjoint(other.results):
            break
    return place


def needs_of(op: ir.Op) -> set[Any]:
    tensors = ir.own_tensors_read(op)
    return {*tensors, *ir.own_symbols_read(op), *ir.layout_symbols(tensors)}


def is_unrelated_check(op: ir.Op, needs: set[Any]) -> bool:
    """Any other check may be what makes an operation safe."""
    return (
        isinstance(op, ir.Check) and not ir.own_tensors_read(op) and needs.isdisjoint(ir.own_symbols_read(op))
    )

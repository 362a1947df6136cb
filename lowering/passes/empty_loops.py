"""Guards the loads that are in range only because a loop runs, since printers hoist them out of it.

In `(x[:1] * x).sum()`, `x[0]` is the same at every step, and does not exist when there is none.
"""

from __future__ import annotations

import functools

from latebind.lowering import ir, positions, scalar, sizes
from latebind.lowering.expr import Expr, Load, Reduce, walk
from latebind.lowering.sizes import Symbol


def guard_hoisted_loads(program: ir.Program) -> None:
    for op in ir.all_ops(program.body):
        if isinstance(op, ir.Kernel):
            inner = [*op.vars[1:], *(expr.var for expr in walk(op.expressions) if isinstance(expr, Reduce))]
            may_be_zero = {
                s for var in inner if not sizes.at_most(1, var.extent) for s in var.extent.free_symbols
            }
            guarded = functools.partial(_guarded, may_be_zero)
            if any(guarded(expr) is not expr for expr in walk(op.expressions)):
                op.replace_operands(scalar.rewriter(guarded))


def _guarded(may_be_zero: set[Symbol], expr: Expr) -> Expr:
    if not isinstance(expr, Load):
        return expr
    for index, extent in zip(expr.indices, expr.value.shape, strict=True):
        is_fixed = positions.as_size(index) is not None
        if (
            is_fixed
            and not may_be_zero.isdisjoint(extent.free_symbols)
            and not positions.within(index, extent)
        ):
            exists = scalar.lift(expr.value.numel) > 0
            return scalar.guard(exists, expr, scalar.const(0, expr.dtype))
    return expr

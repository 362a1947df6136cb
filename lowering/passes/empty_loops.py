"""Guards the loads that are in range only because a loop runs, since printers hoist them out of it.

In `(x[:1] * x).sum()`, `x[0]` is the same at every step, and does not exist when there is none. Keeping
such a load inside its loop would keep all that depends on it there too, such as `x[:1].sum()`.
"""

from __future__ import annotations

import functools
import operator

from latebind.lowering.passes.rewriting import kernels, rewrite
from latebind.lowering.tensor_ir import bounds, ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Guard, Index, Load, Reduce, walk
from latebind.lowering.tensor_ir.sizes import Symbol


def guard_hoisted_loads(program: ir.Program) -> None:
    for op in kernels(program):
        inner = [*op.vars[1:], *(expr.var for expr in walk(op.expressions) if isinstance(expr, Reduce))]
        may_be_zero = {
            s for var in inner if not sizes.at_most(1, var.extent) for s in var.extent.free_symbols
        }
        rewrite(op, functools.partial(_guarded, may_be_zero, {}))


def _guarded(may_be_zero: set[Symbol], conditions: dict[Expr, Expr], expr: Expr) -> Expr:
    """`conditions` has those of the guards made so far. What is reached through one needs it too."""
    if not isinstance(expr, Load | Index):
        return expr
    needed = [conditions[part] for part in walk(expr.children) if part in conditions] if conditions else []
    if isinstance(expr, Load):
        needed += _unproven_ranges(expr, may_be_zero)
    if not needed:
        return expr
    condition = functools.reduce(operator.and_, dict.fromkeys(needed))
    guarded = scalar.guard(condition, expr, scalar.const(0, expr.dtype))
    if isinstance(guarded, Guard):
        conditions[guarded] = condition
    return guarded


def _unproven_ranges(load: Load, may_be_zero: set[Symbol]) -> list[Expr]:
    """A test of each index that no loop moves, and that may be out of range when a loop is empty."""
    return [
        (index >= 0) & (index < extent)
        for index, extent in zip(load.indices, load.value.shape, strict=True)
        if positions.as_size(index) is not None
        and not may_be_zero.isdisjoint(extent.free_symbols)
        and not bounds.within(index, extent)
    ]

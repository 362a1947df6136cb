"""Decides which loops step a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.accesses import jumps
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.expr import Expr, Reduce, Var, loads, walk

# Reductions up to this long stay in registers, as windows do.
SHORT_REDUCTION = 64


def varying_with(
    var: Var, roots: Sequence[Expr], stop: Callable[[Expr], bool] = lambda _: False
) -> list[Expr]:
    """The subexpressions that depend on `var`, without looking inside those where `stop` holds."""
    found: dict[Expr, None] = {}
    pending = list(roots)
    while pending:
        expr = pending.pop()
        if var in expr.free and expr not in found:
            found[expr] = None
            pending += () if stop(expr) else expr.children
    return list(found)


def reductions_over(var: Var, roots: Sequence[Expr]) -> list[Reduce]:
    """The reductions that are computed anew for each value of `var`."""
    return [expr for expr in varying_with(var, roots) if isinstance(expr, Reduce)]


def should_vectorise(var: Var, roots: Sequence[Expr], stored: Sequence[Expr] = ()) -> bool:
    """Whether to vectorise the loop over `var` that computes `roots` and stores at these addresses."""
    if sizes.at_most(var.extent, 2):
        return False
    inner = reductions_over(var, roots)
    if any(var in reduction.start.free | reduction.stop.free for reduction in inner):
        return False
    if long := [reduction for reduction in inner if not sizes.at_most(reduction.var.extent, 7)]:
        # Either this loop or the reductions' own can be vectorised: take the one that streams memory.
        advantage = 0
        for reduction in long:
            addresses = [load.indices[0] for load in loads([reduction.body]) if reduction.var in load.free]
            advantage += jumps(addresses, reduction.var) - jumps(addresses, var)
        return advantage > 0
    addresses = [*stored, *(load.indices[0] for load in loads(roots) if var in load.free)]
    arithmetic = sum(placement.own_cost(expr) for expr in walk(roots) if var in expr.free) - len(addresses)
    return max(arithmetic, 0) >= 3 * jumps(addresses, var)

"""Divides a normalised sum once, at its end, so that one loop gives both it and its normaliser.

In `(softmax(x) * v).sum()` each term is divided by a sum over the same range, so each `exp` would be
computed in two loops. `sum(e * v) / sum(e)` needs one. Where that could overflow or underflow and the
sum as written would not, the sum as written is computed instead.
"""

from __future__ import annotations

import math

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.passes.rewriting import kernels, rewrite
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Apply, Expr, Reduce, walk
from latebind.lowering.tensor_ir.functions import FUNCTIONS

# With less work than this in common, a second loop costs about as much as the test that spares it.
_WORTH_SHARING = FUNCTIONS["exp"].cost


def defer_normalisers(program: ir.Program) -> None:
    for kernel in kernels(program):
        rewrite(kernel, _deferred)


def _deferred(expr: Expr) -> Expr:
    if not (isinstance(expr, Reduce) and expr.combine == "add" and expr.dtype.is_floating_point):
        return expr
    for divisor in _divisors(expr.body):
        if expr.var in divisor.free:
            continue
        term = _undivided(expr.body, divisor)
        if _can_share_a_loop(expr, term, divisor):
            total = scalar.bind("add", expr.var, expr.start, expr.stop, expr.where, term)
            # Then no term is smaller than it was, and none overflowed.
            is_safe = (scalar.apply("abs", divisor) >= 1) & (scalar.apply("abs", total) < math.inf)
            return scalar.guard(is_safe, total / divisor, expr)
    return expr


def _divisors(term: Expr) -> list[Expr]:
    """What a product is divided by, however it is bracketed."""
    found, pending, seen = [], [term], set()
    while pending:
        part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        match part:
            case Apply("mul" | "neg", factors):
                pending += factors
            case Apply("div", (dividend, divisor)):
                found.append(divisor)
                pending.append(dividend)
    return found


def _undivided(term: Expr, divisor: Expr) -> Expr:
    """`term` without one of its divisions by `divisor`."""
    if isinstance(term, Apply) and term.function == "div" and term.arguments[1] is divisor:
        return term.arguments[0]
    parts = list(term.children)
    position = next(n for n, part in enumerate(parts) if divisor in _divisors(part))
    parts[position] = _undivided(parts[position], divisor)
    return scalar.rebuild(term, parts)


def _can_share_a_loop(reduction: Reduce, term: Expr, divisor: Expr) -> bool:
    """Whether the divisor comes from a reduction over the same range that repeats costly work of `term`."""
    needed = set(walk([term]))
    for other in walk([divisor]):
        if not isinstance(other, Reduce) or other in needed:
            continue
        if Loop.of(other) == Loop.of(reduction) and other.where is reduction.where:
            shared = (part for part in walk([other.body]) if part in needed and reduction.var in part.free)
            if sum(map(placement.own_cost, shared)) >= _WORTH_SHARING:
                return True
    return False

"""Divides a softmax-weighted sum once, at its end, so that one pass gives both it and the normaliser."""

from __future__ import annotations

from latebind.lowering import ir, scalar
from latebind.lowering.expr import Apply, Expr, Reduce
from latebind.lowering.passes.rewriting import kernels, rewrite
from latebind.lowering.placement import Loop


def defer_normalisers(program: ir.Program) -> None:
    for kernel in kernels(program):
        rewrite(kernel, _deferred)


def _arguments(expr: Expr, function: str) -> tuple[Expr, ...]:
    return expr.arguments if isinstance(expr, Apply) and expr.function == function else ()


def _reduces(expr: Expr, combine: str, body: Expr, like: Reduce) -> bool:
    return (
        isinstance(expr, Reduce)
        and (expr.combine, Loop.of(expr)) == (combine, Loop.of(like))
        and expr.body is body
        and expr.where is like.where
    )


def _is_softmax(weight: Expr, normaliser: Expr, over: Reduce) -> bool:
    """Then weights are at most 1 and the normaliser at least 1, so deferring it underflows nothing."""
    shifted = _arguments(weight, "exp") and _arguments(weight.children[0], "sub")
    return (
        bool(shifted)
        and _reduces(shifted[1], "maximum", shifted[0], over)
        and _reduces(normaliser, "add", weight, over)
    )


def _as_ratio(share: Expr) -> tuple[Expr, ...]:
    """The numerator and denominator of `a / b` or `a * (1 / b)`."""
    factors = _arguments(share, "mul")
    if factors and (inverse := _arguments(factors[1], "div")) and inverse[0] is scalar.const(1, share.dtype):
        return factors[0], inverse[1]
    return _arguments(share, "div")


def _deferred(expr: Expr) -> Expr:
    if not (isinstance(expr, Reduce) and expr.combine == "add"):
        return expr
    factors = _arguments(expr.body, "mul")
    for share, value in zip(factors, reversed(factors), strict=True):
        if (ratio := _as_ratio(share)) and _is_softmax(ratio[0], ratio[1], expr):
            weight, normaliser = ratio
            total = scalar.bind("add", expr.var, expr.start, expr.stop, expr.where, weight * value)
            return total / scalar.maximum(normaliser, 1)  # It is 0 for an empty range.
    return expr

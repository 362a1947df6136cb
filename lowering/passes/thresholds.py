"""Moves a threshold ahead of a costly increasing function: `sigmoid(x) > c` mostly needs only `x`.

The function is still evaluated in a narrow band around the crossing, so the answer is exactly the same.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable

from latebind.lowering.passes.rewriting import kernels, rewrite
from latebind.lowering.tensor_ir import ir, scalar
from latebind.lowering.tensor_ir.expr import Apply, Const, Expr, walk

# Each function's inverse, and the open range of thresholds in which it is well conditioned.
_INVERSES: dict[str, tuple[Callable[[float], float], float, float]] = {
    "sigmoid": (lambda y: math.log(y / (1 - y)), 1e-30, 0.999),
    "tanh": (math.atanh, -0.999, 0.999),
    "exp": (math.log, 1e-30, 1e30),
}
# Far wider than the functions' error of a few units in the last place.
_RELATIVE_MARGIN = 1e-4


def move_thresholds(program: ir.Program) -> None:
    for op in kernels(program):
        nodes = list(walk(op.expressions))
        if any(_threshold(expr) for expr in nodes):
            uses = Counter([*op.expressions, *(child for expr in nodes for child in expr.children)])
            rewrite(op, functools.partial(_banded, uses))


def _threshold(expr: Expr) -> tuple[Apply, float, bool] | None:
    """The function, the threshold, and whether the comparison holds above it."""
    if isinstance(expr, Apply) and expr.function in ("lt", "le"):
        less, greater = expr.arguments
        for function, limit, holds_above in ((less, greater, False), (greater, less, True)):
            if isinstance(function, Apply) and function.function in _INVERSES and isinstance(limit, Const):
                _, least, greatest = _INVERSES[function.function]
                if least < limit.value < greatest and abs(limit.value) > 1e-30:
                    return function, limit.value, holds_above
    return None


def _banded(uses: Counter[Expr], expr: Expr) -> Expr:
    found = _threshold(expr)
    if found is None or uses[found[0]] > 1:  # Then the function is evaluated anyway.
        return expr
    function, limit, holds_above = found
    inverse, (x,) = _INVERSES[function.function][0], function.arguments
    low, high = (inverse(limit + side * abs(limit) * _RELATIVE_MARGIN) for side in (-1, 1))
    return scalar.guard((x >= low) & (x <= high), expr, x > high if holds_above else x < low)

"""Special functions, as formulas over the IR's elementary ones."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.rules.pointwise import elementwise, pointwise
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.scalar import apply, cast, eq, where
from latebind.lowering.tensor_ir.values import Value


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda rest, own: rest * x + own, reversed(lower), cast(highest, x.dtype))


# The error function's inverse


def _inverse_error(y: Expr, tail: Expr, steps: int) -> Expr:
    """The `x >= 0` whose erf is `y` and whose erfc is `tail`. Only the smaller of the two need be exact."""
    is_central = y < 0.5
    # Winitzki's approximation is good to three digits.
    depth = -where(is_central, apply("log1p", -y * y), apply("log", tail * (1 + y))) / 0.147
    shift = (2 / math.pi - depth * 0.147**2 / 2) / 0.147
    root = apply("sqrt", shift * shift + depth)
    x = apply("sqrt", where(is_central, depth / (root + shift), root - shift))
    for _ in range(steps):  # Newton's method on log(erfc), which is nearly a parabola.
        excess = where(is_central, y - apply("erf", x), apply("erfc", x) - tail)
        slope = apply("exp", -x * x) * (2 / math.sqrt(math.pi))
        x = x + apply("log1p", excess / tail) * (tail + excess) / slope
    return where(eq(tail, 0), math.inf, x)


def _steps_for(x: Expr) -> int:
    return 4 if x.dtype == torch.float64 else 2


def _erfinv(y: Expr) -> Expr:
    size = apply("abs", y)
    return apply("copysign", _inverse_error(size, 1 - size, _steps_for(y)), y)


def _normal_quantile(p: Expr) -> Expr:
    wide = cast(p, torch.float64)  # In float32, the density underflows before the least probability does.
    y = 2 * wide - 1
    size = _inverse_error(apply("abs", y), 2 * where(y < 0, wide, 1 - wide), _steps_for(p))
    return apply("copysign", size * math.sqrt(2), y)


pointwise("erfinv", _erfinv)
pointwise("special_ndtri", _normal_quantile)


# Derivatives of log(gamma): a recurrence moves the argument up to where Stirling's series is exact.

_SHIFT = 10
_EVEN_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _digamma(x: Expr) -> Expr:
    is_reflected = x < 0
    start = where(is_reflected, 1 - x, x)
    far = start + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_EVEN_BERNOULLI, 1))])
    passed = functools.reduce(operator.add, (1 / (start + k) for k in range(_SHIFT - 1, 0, -1))) + 1 / start
    value = apply("log", far) - 0.5 / far - series - passed
    fraction = x - apply("round", x)
    reflected = value - math.pi / apply("tan", math.pi * fraction)
    return where(is_reflected, where(eq(fraction, 0), math.nan, reflected), value)


def _trigamma(x: Expr) -> Expr:
    is_reflected = x < 0.5
    start = where(is_reflected, 1 - x, x)
    step = 1 / (start + _SHIFT)
    value = step * (_polynomial(step * step, [1, *_EVEN_BERNOULLI]) + step / 2)
    for k in reversed(range(_SHIFT)):
        value = value + 1 / ((start + k) * (start + k))
    sine = apply("sin", math.pi * x)
    return where(is_reflected, math.pi**2 / (sine * sine) - value, value)


pointwise("digamma", _digamma)


@lowers("polygamma")
def polygamma(b: Builder, order: int, x: Value) -> Value:
    if order not in (0, 1):
        raise Unsupported("its order is above 1")
    return elementwise(b, [x], _trigamma if order else _digamma)


# Modified Bessel functions


def _scaled_bessel(order: int, x: Expr) -> Expr:
    """`exp(-|x|) I(x)`: by its power series up to where the asymptotic one is exact."""
    border, near_terms, far_terms = (20, 36, 24) if x.dtype == torch.float64 else (9, 18, 9)
    size = apply("abs", x)
    # In powers of `size / border`, so that no coefficient underflows.
    near = [
        (border / 2) ** (2 * k) / math.factorial(k) / math.factorial(k + order) for k in range(near_terms)
    ]
    far = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, far_terms):
        far.append(far[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    near_value = _polynomial(size * size / border**2, near) * apply("exp", -size) * (size / 2 if order else 1)
    value = where(size < border, near_value, _polynomial(1 / size, far) / apply("sqrt", size))
    return apply("copysign", value, x) if order else value


def _bessel(order: int, x: Expr) -> Expr:
    return apply("exp", apply("abs", x)) * _scaled_bessel(order, x)


pointwise("i0", functools.partial(_bessel, 0))
pointwise("special_i1", functools.partial(_bessel, 1))
pointwise("special_i0e", functools.partial(_scaled_bessel, 0))
pointwise("special_i1e", functools.partial(_scaled_bessel, 1))

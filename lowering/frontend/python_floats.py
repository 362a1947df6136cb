"""Python's arithmetic on floats, with its exceptions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

import torch

from latebind.lowering.frontend.builder import Builder
from latebind.lowering.tensor_ir import scalar
from latebind.lowering.tensor_ir.expr import Const, Expr
from latebind.lowering.tensor_ir.scalar import apply, eq, ne, where

# Where these give infinity they overflow. Any other function is then outside its domain, as log(0) is.
_GROWING = frozenset(["cosh", "exp", "exp2", "expm1", "hypot", "pow", "sinh"])
_TOTAL = frozenset(["asinh", "atan", "atan2", "copysign", "erf", "erfc", "fabs", "tanh"])
MATH_FUNCTIONS = (
    _GROWING
    | _TOTAL
    | frozenset(
        [
            "acos",
            "acosh",
            "asin",
            "atanh",
            "cos",
            "fmod",
            "log",
            "log10",
            "log1p",
            "log2",
            "sin",
            "sqrt",
            "tan",
        ]
    )
)


def remainder(x: Expr, y: Expr) -> Expr:
    rest = apply("fmod", x, y)
    return where(ne(rest, 0) & ne(y < 0, rest < 0), rest + y, rest)


def floor_division(x: Expr, y: Expr) -> Expr:
    """`floor(x / y)` can be one too large, where the quotient rounds up to a whole number."""
    rest = apply("fmod", x, y)
    exact = (x - rest) / y
    exact = where(ne(rest, 0) & ne(y < 0, rest < 0), exact - 1, exact)
    whole = apply("floor", exact)
    whole = where(exact - whole > 0.5, whole + 1, whole)
    return where(eq(y, 0), x / y, where(eq(exact, 0), apply("copysign", exact, x / y), whole))


def is_finite(x: Expr) -> Expr:
    return apply("abs", x) < math.inf


def _any(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions)


def call_math(b: Builder, name: str, *operands: Expr) -> Expr:
    """As `math` does, this takes a NaN or an infinity that no operand accounts for as an error."""
    if name == "log" and len(operands) == 2:
        top, bottom = (call_math(b, name, x) for x in operands)
        b.check(ne(bottom, 0), "float division by zero", error=ZeroDivisionError)
        return top / bottom
    if name == "hypot" and len(operands) != 2:
        return functools.reduce(functools.partial(call_math, b, name), operands, scalar.lift(0.0))
    result = apply("abs" if name == "fabs" else name, *operands)
    if name in _TOTAL:
        return result
    is_defined = eq(result, result) | _any(ne(x, x) for x in operands)
    is_in_range = ne(apply("abs", result), math.inf) | _any(~is_finite(x) for x in operands)
    if name == "pow":
        is_defined &= is_in_range | ne(operands[0], 0)
    b.check(
        is_defined if name in _GROWING else is_defined & is_in_range, "math domain error", error=ValueError
    )
    if name in _GROWING:
        b.check(is_in_range, "math range error", error=OverflowError)
    return result


def power(b: Builder, x: Expr, y: Expr) -> Expr:
    divides_by_zero = eq(x, 0) & (y < 0) & is_finite(y)
    b.check(~divides_by_zero, "0.0 cannot be raised to a negative power", error=ZeroDivisionError)
    is_special = ~(is_finite(x) & is_finite(y))
    message = "a negative number to a fractional power is complex, which a compiled number cannot be"
    b.check(eq(apply("floor", y), y) | ~(x < 0) | is_special, message, error=ValueError)
    result = apply("pow", x, y)
    b.check(is_finite(result) | is_special, "the power is too large for a float", error=OverflowError)
    return result


def round_to_digits(x: Expr, digits: Expr) -> Expr:
    """Rounds the exact value of `x`: 0.15 is a little less than it looks, so it gives 0.1.

    That is exact up to 22 digits either way, which is as far as a float holds powers of ten.
    """
    count = scalar.minimum(apply("abs", digits), 308.0)
    unit = (
        scalar.lift(float(10 ** int(count.value))) if isinstance(count, Const) else apply("pow", 10.0, count)
    )
    size = apply("abs", x)
    rounded = where(digits < 0, _to_multiple(size, unit), _to_fraction(size, unit))
    return where(is_finite(x) & (digits <= 308), apply("copysign", rounded, x), x)


def _to_multiple(x: Expr, unit: Expr) -> Expr:
    rest = apply("fmod", x, unit)
    below = apply("round", (x - rest) / unit)
    goes_up = (2 * rest > unit) | (eq(2 * rest, unit) & ne(apply("fmod", below, 2.0), 0))
    return where(below < 2.0**53, (below + scalar.cast(goes_up, torch.float64)) * unit, x)


def _to_fraction(x: Expr, unit: Expr) -> Expr:
    scaled = x * unit
    below, lost = apply("floor", scaled), _rounding_error(x, unit)
    is_false_tie = eq(scaled - below, 0.5) & ne(lost, 0)
    whole = where(is_false_tie, where(lost > 0, below + 1, below), apply("round", scaled))
    return where(scaled < 2.0**53, whole / unit, x)


def _rounding_error(x: Expr, y: Expr) -> Expr:
    """The exact product less the rounded one, by Dekker's method: products of 26-bit halves are exact."""

    def halves(value: Expr) -> tuple[Expr, Expr]:
        spread = value * (2.0**27 + 1)
        high = spread - (spread - value)
        return high, value - high

    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    return x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low

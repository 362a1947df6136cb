"""Recognises an activation by what it computes, however a rule or the user wrote it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from latebind.lowering.tensor_ir.expr import Apply, Const, Expr, walk

# A sum of products of `x` and of functions of it: the coefficient of each product, by its sorted factors.
Polynomial = dict[tuple[str, ...], float]

_GATED: dict[str, Polynomial] = {
    "gelu": {("x",): 0.5, ("erf", "x"): 0.5},
    "silu": {("sigmoid", "x"): 1.0},
}
# What `x` is multiplied by inside each function, where a polynomial names that function.
_SLOPES = {"erf": math.sqrt(0.5), "sigmoid": 1.0, "exp": -1.0}
# A constant that was rounded to float32 twice, or typed with seven digits, is the same constant.
_TOLERANCE = 3e-7
# No way to write these activations is deeper, and this bounds the search.
_DEEPEST = 7


@dataclass(frozen=True)
class Clamped:
    operand: Expr
    low: float = -math.inf
    high: float = math.inf

    def limit(self, value: float) -> float:
        return min(max(value, self.low), self.high)


def with_constant(element: Expr, function: str) -> tuple[Expr, float] | None:
    """The other argument and the constant, if `element` applies a function that commutes to them."""
    match element:
        case Apply(name, (operand, Const(value))) | Apply(name, (Const(value), operand)):
            if name == function and not math.isnan(value):
                return operand, value
    return None


def clamped(element: Expr) -> Clamped:
    """What is left of `element` without the constant bounds around it."""
    outer = _outer_bound(element)
    if outer is None:
        return Clamped(element)
    inner = clamped(outer.operand)
    return Clamped(inner.operand, outer.limit(inner.low), outer.limit(inner.high))


def _outer_bound(element: Expr) -> Clamped | None:
    if found := with_constant(element, "maximum"):
        return Clamped(found[0], low=found[1])
    if found := with_constant(element, "minimum"):
        return Clamped(found[0], high=found[1])
    # `where(x > 0, x, 0)` is no clamp, since it turns NaN into 0.
    match element:
        case Apply("where", (Apply("lt" | "le", (left, right)), Const(value) as limit, operand)):
            if math.isnan(value):
                return None
            if (left, right) == (operand, limit):
                return Clamped(operand, low=value)
            if (left, right) == (limit, operand):
                return Clamped(operand, high=value)
    return None


def gated(element: Expr) -> tuple[str, Expr] | None:
    """The name and the argument of the GELU or the SiLU that `element` computes."""
    for x in _possible_arguments(element):
        polynomial = _expanded(element, x, _DEEPEST)
        for name, definition in _GATED.items():
            if polynomial is not None and _are_equal(polynomial, definition):
                return name, x
    return None


def _possible_arguments(element: Expr) -> Iterator[Expr]:
    """What each gate is applied to, with and without its constant factors."""
    for part in walk([element]):
        if isinstance(part, Apply) and part.function in (*_SLOPES, "erfc"):
            varying = [part.arguments[0]]
            while len(varying) == 1:
                yield (x := varying[0])
                is_product = isinstance(x, Apply) and x.function in ("mul", "div", "neg")
                varying = [each for each in x.children if is_product and not isinstance(each, Const)]


def _expanded(element: Expr, x: Expr, depth: int) -> Polynomial | None:
    if element is x:
        return {("x",): 1.0}
    if isinstance(element, Const):
        return {(): float(element.value)}
    if not isinstance(element, Apply) or depth == 0:
        return None
    arguments = []
    for argument in element.arguments:
        if (polynomial := _expanded(argument, x, depth - 1)) is None:
            return None
        arguments.append(polynomial)
    match element.function, arguments:
        case "neg", [a]:
            return _scaled(a, -1)
        case "add", [a, b]:
            return _sum(a, b)
        case "sub", [a, b]:
            return _sum(a, _scaled(b, -1))
        case "mul", [a, b]:
            return _product(a, b)
        case "div", [a, b]:
            inverse = _inverse(b)
            return None if inverse is None else _product(a, inverse)
        case function, [a]:
            return _applied(function, a)
    return None


def _applied(function: str, argument: Polynomial) -> Polynomial | None:
    if function == "erfc":
        erf = _applied("erf", argument)
        return None if erf is None else _sum({(): 1.0}, _scaled(erf, -1))
    if function in _SLOPES and _are_equal(argument, {("x",): _SLOPES[function]}):
        return {(function,): 1.0}
    if function == "erf" and _are_equal(argument, {("x",): -_SLOPES[function]}):
        return {(function,): -1.0}
    return None


def _inverse(divisor: Polynomial) -> Polynomial | None:
    """Of a constant, or of a multiple of `1 + exp(-x)`."""
    constant = divisor.get(())
    if not constant:
        return None
    if len(divisor) == 1:
        return {(): 1 / constant}
    return {("sigmoid",): 1 / constant} if _are_equal(divisor, {(): constant, ("exp",): constant}) else None


def _scaled(a: Polynomial, factor: float) -> Polynomial:
    return {factors: coefficient * factor for factors, coefficient in a.items()}


def _sum(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Like terms are not combined: `(x + 1e8) - 1e8` is not `x` in floats."""
    return a | b if a.keys().isdisjoint(b) else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial | None:
    terms = {tuple(sorted(left + right)): a[left] * b[right] for left, right in itertools.product(a, b)}
    return terms if len(terms) == len(a) * len(b) else None


def _are_equal(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=_TOLERANCE) for key in a)

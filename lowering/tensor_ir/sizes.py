"""Size algebra: integer polynomials over symbols, floor division, min and max, with proofs of order.

sympy's own `Min`, `Max` and `floor` query its assumption system, which is slow and knows nothing of
our bounds, so these are functions of our own. Every size is kept expanded, so that equal
polynomials compare equal.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import sympy

from latebind.lowering.errors import Location

Size: TypeAlias = sympy.Expr
SizeLike: TypeAlias = Size | int

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)
INT64_LIMIT = 1 << 63
_PROOF_DEPTH = 4
# What a tensor's size, and a product of sizes such as a number of elements, are taken to stay below.
_LARGEST_SIZE, _LARGEST_PRODUCT = 1 << 32, 1 << 40


class Symbol(sympy.Dummy):
    """An integer with one definition in the program, and the bounds proven where it is defined."""

    lower: int | None
    upper: Size | None
    location: Location | None
    # The most that its magnitude can be, for any integer but a number of elements, which has None.
    magnitude: int | None

    @staticmethod
    def create(
        name: str, lower: int | None = 0, upper: Size | None = None, location: Location | None = None
    ) -> Symbol:
        symbol = Symbol(name)
        symbol.lower, symbol.upper, symbol.location = lower, upper, location
        symbol.magnitude = INT64_LIMIT if lower is None else None
        return symbol


class FloorDiv(sympy.Function):
    """Python's `//`, except that a zero divisor gives 0."""


class Min(sympy.Function):
    pass


class Max(sympy.Function):
    pass


@functools.lru_cache(maxsize=1 << 14)
def size(value: SizeLike) -> Size:
    if isinstance(value, int):
        return sympy.Integer(value)
    if value.is_Add:
        return sympy.Add(*map(size, value.args))
    if value.is_Mul or (value.is_Pow and value.base.is_Add):
        factors = value.args if value.is_Mul else [value.base] * int(value.exp)
        terms = [ONE]
        for factor in factors:
            terms = [a * b for a in terms for b in sympy.Add.make_args(size(factor))]
        return sympy.Add(*map(_without_indicators, terms))
    return _without_indicators(value) if value.is_Pow else value


def _without_indicators(term: Size) -> Size:
    """Broadcasting multiplies by `min(1, n)`, which says nothing beside itself or `n`."""
    if not term.has(Min):
        return term
    powers = term.as_powers_dict()
    for atom, power in powers.items():
        if isinstance(atom, Min) and ONE in atom.args and _plainly_nonnegative(atom):
            is_implied = any(other != ONE and other in powers for other in atom.args)
            term = term / atom ** (power if is_implied else power - 1)
    return term


def product(sizes: Iterable[SizeLike]) -> Size:
    return size(math.prod(sizes))


def is_size(value: object) -> bool:
    return isinstance(value, sympy.Expr)


def static(value: SizeLike) -> int | None:
    return int(value) if isinstance(value, int) or value.is_Integer else None


@functools.lru_cache(maxsize=1 << 14)
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    if divisor.is_Add:
        if not divisor.free_symbols <= dividend.free_symbols:
            return ZERO if dividend == 0 else None
        leading = divisor.args[-1]
        terms = sympy.Add.make_args(dividend)
        candidates = [q for term in terms if (q := exact_quotient(term, leading)) is not None]
        return next((q for q in (sympy.Add(*candidates), *candidates) if size(q * divisor) == dividend), None)
    terms = [term / divisor for term in sympy.Add.make_args(dividend)]
    for factor in (factor for term in terms for factor in sympy.Mul.make_args(term)):
        if (factor.is_Rational and not factor.is_Integer) or (factor.is_Pow and factor.exp < 0):
            return None
    return sympy.Add(*terms)


def floor_div(dividend: SizeLike, divisor: SizeLike) -> Size:
    """`dividend // divisor`, simplified on the understanding that the divisor is not 0."""
    a, b = size(dividend), size(divisor)
    if a.is_Integer and b.is_Integer:
        return size(int(a) // int(b)) if b != 0 else ZERO
    if (whole := exact_quotient(a, b)) is not None:
        return whole
    quotients = {term: exact_quotient(term, b) for term in sympy.Add.make_args(a)}
    whole = sympy.Add(*(q for q in quotients.values() if q is not None))
    rest = sympy.Add(*(term for term, q in quotients.items() if q is None))
    if rest.is_Integer and b.is_Integer:
        return whole + int(rest) // int(b)
    if rest == -1 and is_nonnegative(b):
        return whole - 1
    offset, inner = rest.as_coeff_Add()
    if isinstance(inner, FloorDiv) and all(each.is_Integer and each > 0 for each in (inner.args[1], b)):
        # As after two strided layers. One formula for the size shows that two such paths agree.
        return whole + floor_div(inner.args[0] + offset * inner.args[1], inner.args[1] * b)
    return whole + FloorDiv(rest, b)


def ceil_div(dividend: SizeLike, divisor: SizeLike) -> Size:
    return floor_div(dividend + divisor - 1, divisor)


def mod(dividend: SizeLike, divisor: SizeLike) -> Size:
    return size(dividend - divisor * floor_div(dividend, divisor))


def minimum(first: SizeLike, second: SizeLike) -> Size:
    a, b = size(first), size(second)
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    return Min(*sorted((a, b), key=to_text))


def maximum(first: SizeLike, second: SizeLike) -> Size:
    a, b = size(first), size(second)
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    return Max(*sorted((a, b), key=to_text))


def clamp(value: SizeLike, low: SizeLike, high: SizeLike) -> Size:
    return minimum(maximum(value, low), high)


def at_most(a: SizeLike, b: SizeLike) -> bool:
    """Whether `a <= b` is proven. False means "not known"."""
    return is_nonnegative(size(b - a))


@functools.lru_cache(maxsize=1 << 16)
def is_nonnegative(value: Size, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `value >= 0` is proven. False means "not known"."""
    if _plainly_nonnegative(value):
        return True
    if value.is_Integer or depth == 0:
        return False

    def holds_with(atom: Size, replacement: Size) -> bool:
        return is_nonnegative(size(_replace_factor(value, atom, replacement)), depth - 1)

    for atom in _factors(value):
        slope = size(_replace_factor(value, atom, atom + 1) - value)
        if isinstance(atom, Min | Max) and all(holds_with(atom, choice) for choice in atom.args):
            return True
        if atom in _factors(slope):
            continue
        # `value` is linear in this atom, so the atom's worst case decides.
        if _plainly_nonnegative(-slope):
            if any(holds_with(atom, bound) for bound in _upper_bounds(atom)):
                return True
        elif _plainly_nonnegative(slope) and any(holds_with(atom, bound) for bound in _lower_bounds(atom)):
            return True
    return False


def _plainly_nonnegative(value: Size) -> bool:
    least = _least(value)
    return least is not None and least >= 0


def _factors(value: Size) -> list[Size]:
    factors = (f for term in sympy.Add.make_args(value) for f in sympy.Mul.make_args(term))
    return list(dict.fromkeys(f.base if f.is_Pow else f for f in factors if not f.is_Integer))


def _replace_factor(value: Size, atom: Size, replacement: Size) -> Size:
    if value.is_Add or value.is_Mul or value.is_Pow:
        return value.func(*(_replace_factor(part, atom, replacement) for part in value.args))
    return replacement if value == atom else value


def _lower_bounds(atom: Size) -> list[Size]:
    if isinstance(atom, Max):
        return list(atom.args)
    least = _least(atom)
    return [size(least)] if least else []


def _upper_bounds(atom: Size) -> list[Size]:
    if isinstance(atom, Symbol):
        return [] if atom.upper is None else [atom.upper]
    if isinstance(atom, FloorDiv):
        return [atom.args[0]] if all(is_nonnegative(part) for part in atom.args) else []
    return list(atom.args) if isinstance(atom, Min) else []


@functools.lru_cache(maxsize=1 << 16)
def _least(value: Size) -> int | None:
    """A constant lower bound, from those of the symbols alone."""
    if value.is_Integer:
        return int(value)
    if isinstance(value, Symbol):
        return value.lower
    parts = [_least(part) for part in value.args]
    known = [part for part in parts if part is not None]
    if isinstance(value, Max):
        return max(known, default=None)
    if len(known) < len(parts):
        return None
    if value.is_Add:
        return sum(known)
    if isinstance(value, Min):
        return min(known)
    if isinstance(value, FloorDiv) and value.args[1].is_Integer and known[1] > 0:
        return known[0] // known[1]
    if min(known) < 0:
        return None
    if value.is_Mul:
        return math.prod(known)
    return known[0] ** known[1] if value.is_Pow else 0


@functools.lru_cache(maxsize=1 << 16)
def magnitude(value: Size) -> int:
    """A bound on `abs(value)`. Below `INT64_LIMIT`, computing it in int64 does not wrap."""
    return sum(map(_term_magnitude, sympy.Add.make_args(value)))


def _term_magnitude(term: Size) -> int:
    coefficient, rest = term.as_coeff_Mul()
    bound, powers = abs(int(coefficient)), []
    for atom, power in rest.as_powers_dict().items() if rest != 1 else ():
        if _counts_elements(atom):
            powers.append(int(power))
        else:
            bound *= _atom_magnitude(atom) ** int(power)
    if powers and max(powers) <= 2 <= sum(powers):
        return bound * _LARGEST_PRODUCT
    return bound * _LARGEST_SIZE ** sum(powers)


def _counts_elements(atom: Size) -> bool:
    if isinstance(atom, Symbol):
        return atom.magnitude is None
    is_ordinary = _atom_magnitude(atom) <= _LARGEST_PRODUCT << 10
    return is_ordinary and any(symbol.magnitude is None for symbol in atom.free_symbols)


def _atom_magnitude(atom: Size) -> int:
    if isinstance(atom, Symbol):
        return _LARGEST_SIZE if atom.magnitude is None else atom.magnitude
    if isinstance(atom, FloorDiv):
        dividend, divisor = atom.args
        is_constant = divisor.is_Integer and divisor != 0 and magnitude(dividend) <= INT64_LIMIT
        return -(-magnitude(dividend) // abs(int(divisor))) if is_constant else magnitude(dividend)
    if isinstance(atom, Min) and _plainly_nonnegative(atom):
        return min(map(magnitude, atom.args))
    least = _least(atom)
    if isinstance(atom, Max) and least is not None:  # max(min(n, size), 0) is as small as the size
        highs = [
            min(map(magnitude, _upper_bounds(x))) if isinstance(x, Min) else magnitude(x) for x in atom.args
        ]
        return max(abs(least), *highs)
    return max(map(magnitude, atom.args))


def fold(
    value: Size, leaf: Callable[[Size], Any], operations: Mapping[str, Callable[[Any, Any], Any]]
) -> Any:
    """Computes `value` in another domain, given its `add`, `mul`, `floor_div`, `minimum` and `maximum`."""
    if value.is_Integer or isinstance(value, Symbol):
        return leaf(value)
    parts = [value.base] * int(value.exp) if value.is_Pow else value.args
    names = {sympy.Add: "add", FloorDiv: "floor_div", Min: "minimum", Max: "maximum"}
    operation = operations[names.get(value.func, "mul")]
    return functools.reduce(operation, (fold(part, leaf, operations) for part in parts))


_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "floor_div": lambda a, b: a // b if b else 0,
    "minimum": min,
    "maximum": max,
}


def evaluate(value: Size, symbols: Mapping[Symbol, int]) -> int:
    return fold(value, lambda leaf: int(leaf) if leaf.is_Integer else symbols[leaf], _ON_INTEGERS)


def estimate(value: Size, unknown: int = 256) -> int:
    """A guess for heuristics, never for results."""
    return fold(value, lambda leaf: int(leaf) if leaf.is_Integer else unknown, _ON_INTEGERS)


def to_text(
    value: Size,
    symbol: Callable[[Symbol], str] = lambda symbol: symbol.name,
    functions: tuple[str, str, str] = ("floor_div", "min", "max"),
) -> str:
    """`value` in the syntax that C++ and Python share, given what the three functions are called."""

    def text(part: Size) -> str:
        if part.is_Integer:
            return str(part)
        if isinstance(part, Symbol):
            return symbol(part)
        if part.is_Add:
            terms = sorted((term.is_Integer, text(term).startswith("-"), text(term)) for term in part.args)
            return " + ".join(term for *_, term in terms).replace("+ -", "- ")
        if part.is_Pow:
            return " * ".join([text(part.base)] * int(part.exp))
        if part.is_Mul:
            coefficient, factors = part.as_coeff_mul()
            prefix = {1: "", -1: "-"}.get(coefficient, f"{coefficient} * ")
            return prefix + " * ".join(sorted(map(text, factors)))
        function = functions[(FloorDiv, Min, Max).index(part.func)]
        return f"{function}({', '.join(map(text, part.args))})"

    return text(value)

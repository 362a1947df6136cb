"""Arithmetic on positions: affine sums, division by sizes, and proven ranges.

Reshapes turn into divisions, and strides turn these back into sums. The rules here undo the one
with the other, so that most loads end up affine in their loop variables.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from latebind.lowering import dtypes, sizes
from latebind.lowering.expr import ORIGIN, Affine, Apply, Const, Convert, Division, Expr, Index, Load, Var
from latebind.lowering.sizes import Size, SizeLike

Terms = dict[Expr, Size]
Bounds = tuple[Size | None, Size | None]


def from_size(size: SizeLike) -> Expr:
    return affine([], size)


def as_size(expr: Expr) -> Size | None:
    """The size that `expr` is, if it reads no tensor and no loop variable."""
    if expr.dtype != torch.int64:
        return None
    terms, constant = split(expr)
    return None if terms else constant


def split(expr: Expr) -> tuple[Terms, Size]:
    if isinstance(expr, Affine):
        return dict(expr.terms), expr.constant
    if isinstance(expr, Const):
        return {}, sizes.size(int(expr.value))
    return {expr: sizes.ONE}, sizes.ZERO


def affine(parts: Iterable[tuple[Expr, SizeLike]], constant: SizeLike = 0) -> Expr:
    terms: Terms = {}
    for part, scale in parts:
        inner, offset = split(part)
        if not inner and _product_may_wrap(offset, scale):  # As a size, it would be taken for exact.
            inner, offset, scale = (
                {Apply("mul", (part, from_size(scale)), torch.int64): sizes.ONE},
                sizes.ZERO,
                1,
            )
        constant = constant + offset * scale
        for atom, coefficient in inner.items():
            terms[atom] = terms.get(atom, sizes.ZERO) + sizes.size(coefficient * scale)
    terms = {atom: _wrapped(coefficient) for atom, coefficient in terms.items() if coefficient != 0}
    total = _wrapped(sizes.size(constant))
    if (rejoined := _rejoin(terms)) is not None:
        return affine(rejoined, total)
    if not terms and total.is_Integer:
        return Const(int(total), torch.int64)
    if total == 0 and list(terms.values()) == [1]:
        return next(iter(terms))
    ordered = sorted(
        terms.items(), key=lambda term: (0, term[0].level) if isinstance(term[0], Var) else (1, 0)
    )
    return Affine(tuple(ordered), total)


def _product_may_wrap(first: Size, second: SizeLike) -> bool:
    if first in (-1, 0, 1) or second in (-1, 0, 1):
        return False
    product = sizes.size(first * second)
    return not product.is_Integer and sizes.magnitude(product) >= sizes.INT64_LIMIT


def _wrapped(size: Size) -> Size:
    return sizes.size(dtypes.wrap_integer(int(size), torch.int64)) if size.is_Integer else size


def _rejoin(terms: Terms) -> list[tuple[Expr, Size]] | None:
    """Rewrites `d * (x // d) + x % d` as `x`, and `d * (x // d % e) + x % d` as `x % (d * e)`."""
    for low, scale in terms.items():
        if not (isinstance(low, Division) and low.remainder):
            continue
        above, step = quotient(low.position, low.divisor), sizes.size(scale * low.divisor)
        for high in terms:
            if terms[high] != step or high is low:
                continue
            if high is above:
                whole = low.position
            elif isinstance(high, Division) and high.remainder and high.position is above:
                whole = remainder(low.position, low.divisor * high.divisor)
            else:
                continue
            return [(whole, scale), *(term for term in terms.items() if term[0] not in (low, high))]
    return None


def quotient(position: Expr, divisor: SizeLike) -> Expr:
    return _divide(position, sizes.size(divisor))[0]


def remainder(position: Expr, divisor: SizeLike) -> Expr:
    return _divide(position, sizes.size(divisor))[1]


def _divide(position: Expr, divisor: Size) -> tuple[Expr, Expr]:
    if divisor in (0, 1):  # Nothing is ever read from a dimension of size 0.
        return position, ORIGIN
    if (known := as_size(position)) is not None:
        return from_size(sizes.floor_div(known, divisor)), from_size(sizes.mod(known, divisor))
    if within(position, divisor):
        return ORIGIN, position
    whole, rest = _separate(position, divisor)
    if rest is not position and is_nonnegative(rest):
        high, low = _divide(rest, divisor)
        return affine([(whole, 1), (high, 1)]), low
    for step in split(position)[0].values():
        # (step * x + r) / (step * d) is x / d when r < step.
        if step != 1 and (inner := sizes.exact_quotient(divisor, step)) not in (None, 1):
            whole, rest = _separate(position, step)
            if within(rest, step) and sizes.is_nonnegative(inner):
                high, low = _divide(whole, inner)
                return high, affine([(low, step), (rest, 1)])
    high, low = Division(position, divisor, False), Division(position, divisor, True)
    if isinstance(position, Division) and not position.remainder:
        high = Division(position.position, sizes.size(position.divisor * divisor), False)
    return high, low


def _separate(position: Expr, divisor: Size) -> tuple[Expr, Expr]:
    """`whole` and `rest` such that `position == whole * divisor + rest`."""
    terms, constant = split(position)
    ratios = {atom: sizes.exact_quotient(coefficient, divisor) for atom, coefficient in terms.items()}
    shift = sizes.exact_quotient(constant, divisor)
    if shift is None:
        shift = (
            sizes.floor_div(constant, divisor) if constant.is_Integer and divisor.is_Integer else sizes.ZERO
        )
    whole = affine([(atom, ratio) for atom, ratio in ratios.items() if ratio is not None], shift)
    rest = affine([(atom, terms[atom]) for atom in terms if ratios[atom] is None], constant - shift * divisor)
    return whole, rest


def ravel(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """The row-major position of an element."""
    return affine((index, sizes.product(shape[dim + 1 :])) for dim, index in enumerate(indices))


def unravel(position: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major position."""
    indices: list[Expr] = []
    for dim in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:dim]):
            return (*[ORIGIN] * dim, ORIGIN if shape[dim] == 1 else position, *indices)
        position, index = _divide(position, shape[dim])
        indices.insert(0, index)
    return ()


def is_nonnegative(position: Expr) -> bool:
    low = bounds(position)[0]
    return low is not None and sizes.is_nonnegative(low)


def within(position: Expr, size: Size) -> bool:
    """Whether `0 <= position < size` is proven."""
    high = bounds(position)[1]
    return high is not None and is_nonnegative(position) and sizes.at_most(high + 1, size)


def magnitude(expr: Expr) -> int:
    """A bound on the absolute value of an int64 expression."""
    low, high = bounds(expr)
    if low is not None and high is not None:
        return min(max(sizes.magnitude(low), sizes.magnitude(high)), sizes.INT64_LIMIT)
    match expr:
        case Convert(operand) if operand.dtype in (torch.bool, torch.int32):
            return 1 if operand.dtype == torch.bool else 1 << 31
        case Apply("where", (_, first, second)):
            return max(magnitude(first), magnitude(second))
        case Apply("remainder", (_, divisor)):
            return magnitude(divisor)
        case Load(value) if value.largest is not None:
            return sizes.magnitude(value.largest)
    return sizes.INT64_LIMIT


def bounds(expr: Expr) -> Bounds:
    """The least and greatest value of an integer expression, where they are known."""
    if "bounds" not in expr.__dict__:  # Nodes are immutable, so the answer can stay with the node.
        expr.__dict__["bounds"] = _bounds(expr)
    return expr.__dict__["bounds"]


def _bounds(expr: Expr) -> Bounds:
    match expr:
        case Const(value):
            return sizes.size(int(value)), sizes.size(int(value))
        case Var(_, size) | Index(_, size) | Division(_, size, True):
            return sizes.ZERO, size - 1
        case Division(position, divisor):
            high = bounds(position)[1]
            return sizes.ZERO, None if high is None else sizes.floor_div(high, divisor)
        case Load(value) if value.limit is not None:
            return sizes.ZERO, value.limit - 1
        case Apply("minimum" | "maximum" as function, (first, second)):
            choose = getattr(sizes, function)

            def combine(a: Size | None, b: Size | None, either_suffices: bool) -> Size | None:
                if a is None or b is None:
                    return (b if a is None else a) if either_suffices else None
                return choose(a, b)

            lows, highs = zip(bounds(first), bounds(second), strict=True)
            return combine(*lows, function == "maximum"), combine(*highs, function == "minimum")
        case Affine(terms, constant):
            return _affine_bounds(terms, constant)
    return None, None


def _affine_bounds(terms: Sequence[tuple[Expr, Size]], constant: Size) -> Bounds:
    low, high = constant, constant
    for atom, scale in terms:
        ends = bounds(atom)
        if not sizes.is_nonnegative(scale):
            ends = (ends[1], ends[0]) if sizes.is_nonnegative(-scale) else (None, None)
        # An atom that is unbounded on either side may make the sum wrap around.
        if ends[0] is None or ends[1] is None:
            return None, None
        low, high = low + ends[0] * scale, high + ends[1] * scale
    ends = sizes.size(low), sizes.size(high)
    # Python's arithmetic on sizes is checked where it is done. That on elements wraps.
    may_wrap = bool(terms) and max(map(sizes.magnitude, ends)) >= sizes.INT64_LIMIT
    return (None, None) if may_wrap else ends


def stride_along(position: Expr, var: Var) -> Size | None:
    """How far `position` moves for one step of `var`, if that is the same for every step."""
    terms, _ = split(position)
    if any(var in atom.free for atom in terms if atom is not var):
        return None
    return terms.get(var, sizes.ZERO)

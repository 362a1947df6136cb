"""Arithmetic on positions: affine sums, and division by sizes.

Reshapes turn into divisions, and strides turn these back into sums. The rules here undo the one
with the other, so that most loads end up affine in their loop variables.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from latebind.lowering.tensor_ir import dtypes, sizes
from latebind.lowering.tensor_ir.bounds import is_nonnegative, within
from latebind.lowering.tensor_ir.expr import ORIGIN, Affine, Apply, Const, Division, Expr, Var
from latebind.lowering.tensor_ir.sizes import Size, SizeLike

Terms = dict[Expr, Size]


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
    """A sum of int64 products, which may wrap around."""
    return _exact_sum((_as_wrapping(part, scale) for part, scale in parts), constant)


def address(indices: Sequence[Expr], strides: Sequence[SizeLike]) -> Expr:
    """Where an element lies in memory. Since it does lie there, nothing wraps around."""
    return _exact_sum(zip(indices, strides, strict=True), 0)


def _as_wrapping(part: Expr, scale: SizeLike) -> tuple[Expr, SizeLike]:
    terms, offset = split(part)
    if not terms and _product_may_wrap(offset, scale):  # As a size, it would be taken for exact.
        return Apply("mul", (part, from_size(scale)), torch.int64), 1
    return part, scale


def _exact_sum(parts: Iterable[tuple[Expr, SizeLike]], constant: SizeLike) -> Expr:
    terms: Terms = {}
    for part, scale in parts:
        inner, offset = split(part)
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
    return Affine(tuple(sorted(terms.items(), key=_variables_first)), total)


def _variables_first(term: tuple[Expr, Size]) -> tuple[int, int]:
    atom, _ = term
    return (0, atom.level) if isinstance(atom, Var) else (1, 0)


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
        are_numbers = constant.is_Integer and divisor.is_Integer
        shift = sizes.floor_div(constant, divisor) if are_numbers else sizes.ZERO
    whole = affine([(atom, ratio) for atom, ratio in ratios.items() if ratio is not None], shift)
    rest = affine([(atom, terms[atom]) for atom in terms if ratios[atom] is None], constant - shift * divisor)
    return whole, rest


def ravel(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """The row-major position of an element."""
    return address(indices, [sizes.product(shape[dim + 1 :]) for dim in range(len(indices))])


def unravel(position: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major position."""
    indices: list[Expr] = []
    for dim in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:dim]):
            return (*[ORIGIN] * dim, ORIGIN if shape[dim] == 1 else position, *indices)
        position, index = _divide(position, shape[dim])
        indices.insert(0, index)
    return ()


def stride_along(position: Expr, var: Var) -> Size | None:
    """How far `position` moves for one step of `var`, if that is the same for every step."""
    terms, _ = split(position)
    if any(var in atom.free for atom in terms if atom is not var):
        return None
    return terms.get(var, sizes.ZERO)

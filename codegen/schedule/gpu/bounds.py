"""What the host can know of a size whose symbols are on the device."""

from __future__ import annotations

from collections.abc import Collection

import sympy

from latebind.lowering import ir, sizes
from latebind.lowering.sizes import FloorDiv, Max, Min, Size, Symbol


def upper_bound(size: Size, unknown: Collection[Symbol]) -> Size | None:
    """A bound in which none of the `unknown` symbols occurs, if one is proven."""
    return _bound(size, unknown, True)


def bypass_removed_sizes(program: ir.Program) -> None:
    """Restates the bounds that name a size which is no longer computed, such as a fused filter's count."""
    definitions = [*(r for op in ir.all_ops(program.body) for r in op.results), *ir.input_symbols(program)]
    definitions += (param for block in ir.all_blocks(program.body) for param in block.params)
    defined = {each for each in definitions if isinstance(each, Symbol)}
    for symbol in defined:
        while symbol.upper is not None and (removed := symbol.upper.free_symbols - defined):
            symbol.upper = upper_bound(symbol.upper, removed)


def is_worth_bounding(size: Size, unknown: Collection[Symbol]) -> bool:
    """Whether its bound exists and grows no faster than one unknown size: a product could be vast."""
    for term in sympy.Add.make_args(size):
        factors = [f for f in sympy.Mul.make_args(term) if not f.free_symbols.isdisjoint(unknown)]
        if len(factors) > 1 or any(factor.is_Pow for factor in factors):
            return False
    return upper_bound(size, unknown) is not None


def _bound(size: Size, unknown: Collection[Symbol], above: bool) -> Size | None:
    if size.free_symbols.isdisjoint(unknown):
        return size
    if isinstance(size, Symbol):
        given = size.upper if above else size.lower
        return None if given is None else _bound(sizes.size(given), unknown, above)
    if isinstance(size, FloorDiv):
        dividend, divisor = size.args
        if not sizes.is_nonnegative(divisor):
            return None
        if divisor.free_symbols.isdisjoint(unknown):
            end = _bound(dividend, unknown, above)
            return None if end is None else sizes.floor_div(end, divisor)
        if not sizes.is_nonnegative(dividend):
            return None
        return _bound(dividend, unknown, True) if above else sizes.ZERO
    if size.is_Mul and size.args[0].is_Integer and size.args[0] < 0:
        end = _bound(-size, unknown, not above)
        return None if end is None else sizes.size(-end)
    parts = [size.base] * int(size.exp) if size.is_Pow else size.args
    ends = [_bound(part, unknown, above) for part in parts]
    known = [end for end in ends if end is not None]
    if isinstance(size, Min | Max) and len(known) == 1 and isinstance(size, Min) == above:
        return known[0]
    if len(known) < len(ends):
        return None
    if isinstance(size, Min | Max):
        return (sizes.minimum if isinstance(size, Min) else sizes.maximum)(*known)
    if size.is_Add:
        return sizes.size(sympy.Add(*known))
    if all(map(sizes.is_nonnegative, parts)):
        return sizes.product(known) if above else sizes.ZERO
    return None

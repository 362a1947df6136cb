"""Interval arithmetic whose ends are sizes. `bounds` applies it to sizes and to expressions."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.sizes import ZERO, Size, SizeLike


class Interval(NamedTuple):
    """Both ends are included. An end that is not known is None."""

    low: Size | None
    high: Size | None

    @property
    def is_point(self) -> bool:
        return self.low is not None and self.low == self.high

    @property
    def is_nonnegative(self) -> bool:
        return self.low is not None and sizes.is_nonnegative(self.low)


UNKNOWN = Interval(None, None)
_Combine = Callable[[Size, Size], Size]


def point(value: SizeLike) -> Interval:
    return Interval(sizes.size(value), sizes.size(value))


def _of_both(combine: _Combine, a: Size | None, b: Size | None) -> Size | None:
    return None if a is None or b is None else sizes.size(combine(a, b))


def _of_either(combine: _Combine, a: Size | None, b: Size | None) -> Size | None:
    if a is None or b is None:
        return b if a is None else a
    return combine(a, b)


def _sum(a: Size | None, b: Size | None) -> Size | None:
    return _of_both(lambda x, y: x + y, a, b)


def _product(a: Size | None, b: Size | None) -> Size | None:
    return ZERO if ZERO in (a, b) else _of_both(lambda x, y: x * y, a, b)


def add(a: Interval, b: Interval) -> Interval:
    return Interval(_sum(a.low, b.low), _sum(a.high, b.high))


def negate(a: Interval) -> Interval:
    return Interval(_product(a.high, sizes.size(-1)), _product(a.low, sizes.size(-1)))


def multiply(a: Interval, b: Interval) -> Interval:
    if a.is_point and b.is_point:
        product = _product(a.low, b.low)
        return Interval(product, product)
    if a.is_point or (not b.is_point and a.is_nonnegative):
        a, b = b, a  # The better known one scales the other.
    for other, scale in ((a, b), (b, a)):
        if scale.is_nonnegative:
            return _scaled(other, scale)
        if negate(scale).is_nonnegative:
            return negate(_scaled(other, negate(scale)))
    corners = [_product(x, y) for x in a for y in b]
    numbers = [corner for corner in corners if corner is not None and corner.is_Integer]
    return Interval(min(numbers), max(numbers)) if len(numbers) == len(corners) else UNKNOWN


def _scaled(a: Interval, scale: Interval) -> Interval:
    """The product with a scale that is not negative."""
    if scale.is_point:
        return Interval(_product(a.low, scale.low), _product(a.high, scale.low))

    def end(value: Size | None, if_positive: Size | None, if_negative: Size | None) -> Size | None:
        if value is None:
            return None
        if sizes.is_nonnegative(value):
            return _product(value, if_positive)
        return _product(value, if_negative) if sizes.at_most(value, 0) else None

    return Interval(end(a.low, scale.low, scale.high), end(a.high, scale.high, scale.low))


def floor_div(a: Interval, b: Interval) -> Interval:
    """A zero divisor gives 0."""
    if b.is_point and (a.is_point or b.is_nonnegative):
        return Interval(_of_both(sizes.floor_div, a.low, b.low), _of_both(sizes.floor_div, a.high, b.low))
    if not b.is_nonnegative:
        return UNKNOWN
    largest = _of_both(sizes.floor_div, a.high, sizes.maximum(b.low, 1))
    return union(Interval(a.low, largest), point(0))


def minimum(a: Interval, b: Interval) -> Interval:
    return Interval(_of_both(sizes.minimum, a.low, b.low), _of_either(sizes.minimum, a.high, b.high))


def maximum(a: Interval, b: Interval) -> Interval:
    return Interval(_of_either(sizes.maximum, a.low, b.low), _of_both(sizes.maximum, a.high, b.high))


def union(a: Interval, b: Interval) -> Interval:
    return Interval(_of_both(sizes.minimum, a.low, b.low), _of_both(sizes.maximum, a.high, b.high))


def intersection(a: Interval, b: Interval) -> Interval:
    return Interval(_of_either(sizes.maximum, a.low, b.low), _of_either(sizes.minimum, a.high, b.high))


# By the names that `sizes.fold` and the IR's functions share.
OPERATIONS: dict[str, Callable[[Interval, Interval], Interval]] = {
    "add": add,
    "mul": multiply,
    "floor_div": floor_div,
    "minimum": minimum,
    "maximum": maximum,
}

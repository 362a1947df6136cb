"""Distances between every pair of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import broadcast_shape, broadcast_to
from latebind.lowering.rules.pointwise import power, sign
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.scalar import apply, cast, eq, where
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

Difference = Callable[[Indices, Expr], Expr]


def _differences(b: Builder, left: Value, right: Value) -> tuple[list[Any], Difference]:
    """The shape of the pairs, and the difference of a pair in one column."""
    b.check_equal(left.shape[-1], right.shape[-1], "cannot compare rows of {} and {} columns")
    batch = broadcast_shape(b, left.shape[:-2], right.shape[:-2])
    first, second = (broadcast_to(b, x, [*batch, *x.shape[-2:]]) for x in (left, right))
    shape = [*batch, left.shape[-2], right.shape[-2]]
    return shape, lambda i, k: first[(*i[:-1], k)] - second[(*i[:-2], i[-1], k)]


def _raised(x: Expr, exponent: float) -> Expr:
    return cast(power(x, cast(exponent, x.dtype)), x.dtype)


@lowers("_cdist_forward")
def cdist(b: Builder, left: Value, right: Value, order: float, _mode: Any) -> Value:
    (shape, difference), columns = _differences(b, left, right), left.shape[-1]

    def element(i: Indices) -> Expr:
        def gap(k: Expr) -> Expr:
            return apply("abs", difference(i, k))

        if order == math.inf:
            return scalar.maximum(scalar.reduce("maximum", columns, gap), 0)
        if order == 0:
            return scalar.reduce("add", columns, lambda k: scalar.minimum(apply("ceil", gap(k)), 1))
        return _raised(scalar.reduce("add", columns, lambda k: _raised(gap(k), order)), 1 / order)

    return b.map(shape, b.dtype, element)


@lowers("_cdist_backward")
def cdist_backward(
    b: Builder, grad: Value, left: Value, right: Value, order: float, distances: Value
) -> Value:
    shape, difference = _differences(b, left, right)
    if 0 in shape:  # ATen then leaves the batch of `left` as it is.
        return b.full(left.shape, b.dtype, 0)

    def slope(gap: Expr, distance: Expr) -> Expr:
        if order in (0, 1, math.inf):
            return where(eq(apply("abs", gap), distance), sign(gap), 0) if order > 1 else sign(gap) * order
        return where(eq(gap, 0), 0, sign(gap) * _raised(apply("abs", gap) / distance, order - 1))

    def element(i: Indices) -> Expr:
        def term(other: Expr) -> Expr:
            pair = (*i[:-1], other)
            return grad[pair] * slope(difference(pair, i[-1]), distances[pair])

        return scalar.reduce("add", shape[-1], term)

    return b.map([*shape[:-1], left.shape[-1]], b.dtype, element)


def _pair_number(b: Builder, first: Expr, second: Expr, rows: Size, pairs: Size) -> Expr:
    """The place of a pair, `first < second`, when the pairs are listed row by row."""
    return b.index(apply("shift_right", first * (2 * rows - 3 - first), 1) + second - 1, pairs, False)


@lowers("_pdist_forward")
def pdist(b: Builder, x: Value, order: float) -> Value:
    rows, square = x.shape[0], cdist(b, x, x, order, None)
    pairs = b.extent(sizes.floor_div(rows * (rows - 1), 2))
    return b.scatter(
        b.empty([pairs], x.dtype),
        square.shape,
        lambda i: ([_pair_number(b, i[0], i[1], rows, pairs)], square[i]),
        unique=True,
        only=lambda i: i[0] < i[1],
    )


@lowers("_pdist_backward")
def pdist_backward(b: Builder, grad: Value, x: Value, order: float, distances: Value) -> Value:
    rows = x.shape[0]

    def as_square(listed: Value) -> Value:
        def element(i: Indices) -> Expr:
            place = _pair_number(b, scalar.minimum(*i), scalar.maximum(*i), rows, listed.numel)
            return scalar.guard(scalar.ne(*i), listed[place], 0)

        return b.map([rows, rows], listed.dtype, element)

    return cdist_backward(b, as_square(grad), x, x, order, as_square(distances))

"""Order statistics, membership and histograms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    at_least_1d,
    axis,
    converted,
    flatten,
    inserted,
    replaced,
    reshape,
)
from latebind.lowering.rules.pointwise import promoted_dtype
from latebind.lowering.rules.reductions import Axes
from latebind.lowering.rules.sorting import insertion_points, sorted_along
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, cast, eq, ne, where
from latebind.lowering.tensor_ir.sizes import SizeLike
from latebind.lowering.tensor_ir.values import Value

# Up to this many candidates are each compared with, which fuses; more are sorted and searched.
_MOST_COMPARED = 32

# From the values sorted along a dimension, to the rank to pick at each of the other indices.
Ranker = Callable[[Builder, Value, int], Callable[[Indices], ExprLike]]


def _ranked(b: Builder, x: Value, dim: int, keepdim: bool, ranker: Ranker) -> list[Value]:
    """The element of some rank along `dim`, and where it was."""
    rows, along = at_least_1d(b, x), axis(dim, x.rank)
    b.check(scalar.lift(rows.shape[along]) > 0, "cannot rank no elements", error=IndexError)
    parts = sorted_along(b, rows, along, False)
    ranks = b.map(replaced(rows.shape, along), torch.int64, ranker(b, parts[0], along))

    def picked(part: Value) -> Value:
        return b.map(ranks.shape, part.dtype, lambda i: part[inserted(i, along, ranks[i])])

    return [Axes.of(x, dim).restore(b, picked(part), keepdim) for part in parts]


@lowers("kthvalue")
def kthvalue(b: Builder, x: Value, k: SizeLike, dim: int, keepdim: bool) -> list[Value]:
    def ranker(b: Builder, values: Value, dim: int) -> Callable[[Indices], ExprLike]:
        fits = (scalar.lift(k) >= 1) & (scalar.lift(k) <= values.shape[dim])
        b.check(fits, "there is no element number {} among {}", k, values.shape[dim])
        return lambda _: k - 1

    return _ranked(b, x, dim, keepdim, ranker)


def _register_median(name: str, skips_nan: bool) -> None:
    def ranker(b: Builder, values: Value, dim: int) -> Callable[[Indices], ExprLike]:
        length = values.shape[dim]
        middle = sizes.floor_div(length - 1, 2)
        if not values.dtype.is_floating_point:
            return lambda _: middle
        # NaN sorts last, so this count is also the rank of the first one.
        numbers = Axes.of(values, dim).reduce(
            b, "add", torch.int64, lambda i: cast(eq(values[i], values[i]), torch.int64)
        )
        if skips_nan:
            return lambda i: where(numbers[i] > 0, apply("floor_div", numbers[i] - 1, 2), middle)
        return lambda i: where(numbers[i] < length, numbers[i], middle)

    lowers(f"{name}.dim")(lambda b, x, dim, keepdim: _ranked(b, x, dim, keepdim, ranker))

    @lowers(name)
    def overall(b: Builder, x: Value) -> Value:
        values = sorted_along(b, flatten(b, x), 0, False)[0]
        rank = b.map((), torch.int64, ranker(b, values, 0))
        return b.map(
            (),
            x.dtype,
            lambda _: scalar.guard(scalar.lift(x.numel) > 0, values[rank[()]], cast(math.nan, x.dtype)),
        )


_register_median("median", False)
_register_median("nanmedian", True)


@lowers("mode")
def mode(b: Builder, x: Value, dim: int, keepdim: bool) -> list[Value]:
    def end_of_first_longest_run(b: Builder, values: Value, dim: int) -> Callable[[Indices], ExprLike]:
        def own_place_if_first(i: Indices) -> Expr:
            return where(ne(values[i], values[replaced(i, dim, scalar.maximum(i[dim] - 1, 0))]), i[dim], 0)

        axes, starts = (
            Axes.of(values, dim),
            b.scan("maximum", values.shape, torch.int64, dim, own_place_if_first),
        )
        longest = axes.reduce(b, "maximum", torch.int64, lambda i: i[dim] - starts[i])

        def own_place_if_longest(i: Indices) -> Expr:
            return where(eq(i[dim] - starts[i], longest[axes.outer(i)]), i[dim], axes.count)

        return axes.reduce(b, "minimum", torch.int64, own_place_if_longest).__getitem__

    return _ranked(b, x, dim, keepdim, end_of_first_longest_run)


@lowers("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def isin(b: Builder, x: Any, candidates: Any, _unique: bool, invert: bool) -> Value:
    dtype = promoted_dtype(x, candidates)
    x, candidates = (
        converted(b, v, dtype) if isinstance(v, Value) else b.full((), dtype, v) for v in (x, candidates)
    )
    candidates, count = flatten(b, candidates), candidates.numel
    if sizes.at_most(count, _MOST_COMPARED):

        def found(i: Indices) -> Expr:
            return scalar.reduce("maximum", count, lambda k: eq(x[i], candidates[k]))

    else:
        # A NaN among the candidates would mislead the search, and equals nothing.
        ordered = sorted_along(b, candidates, 0, False)[0]
        top = dtypes.highest(dtype)
        edges = b.map(
            [1, count], dtype, lambda i: where(eq(ordered[i[1]], ordered[i[1]]), ordered[i[1]], top)
        )
        places = reshape(b, insertion_points(b, edges, reshape(b, x, [1, x.numel]), False), x.shape)

        def found(i: Indices) -> Expr:
            return scalar.guard(places[i] < count, eq(ordered[places[i]], x[i]), False)

    return b.map(x.shape, torch.bool, lambda i: ~found(i) if invert else found(i))


@lowers("histc")
def histc(b: Builder, x: Value, bins: int, low: Any, high: Any) -> Value:
    flat, wide = flatten(b, x), dtypes.computed(x.dtype)
    from_data = eq(cast(low, torch.float64), cast(high, torch.float64)) & (scalar.lift(x.numel) > 0)

    def limit(given: Any, combine: str) -> Expr:
        found = scalar.guard(from_data, scalar.reduce(combine, x.numel, lambda k: flat[k]), cast(given, wide))
        return b.full((), wide, found)[()]

    left, right = limit(low, "minimum"), limit(high, "maximum")
    left, right = (where(eq(left, right), edge + margin, edge) for edge, margin in ((left, -1), (right, 1)))
    b.check(
        (left > -math.inf) & (left < right) & (right < math.inf), "the range of a histogram must be finite"
    )

    def write(i: Indices) -> tuple[list[Expr], int]:
        place = cast((flat[i] - left) * bins / (right - left), torch.int64)
        return [scalar.maximum(scalar.minimum(place, bins - 1), 0)], 1

    counts = b.scatter(
        b.full([bins], torch.int64, 0),
        flat.shape,
        write,
        "add",
        only=lambda i: (flat[i] >= left) & (flat[i] <= right),
    )
    return converted(b, counts, x.dtype)

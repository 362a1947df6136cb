"""Sorting, and what is built on it: top-k, the `unique` family, searching and suppression."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    axis,
    converted,
    flatten,
    inserted,
    is_traced_empty,
    permute,
    replaced,
    reshape,
)
from latebind.lowering.rules.control import counted_loop
from latebind.lowering.rules.pointwise import promoted_dtype
from latebind.lowering.rules.selection import true_positions
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


def sorted_along(b: Builder, x: Value, dim: int, descending: bool, keep: Size | None = None) -> list[Value]:
    """The first `keep` values in stable order along `dim`, and where they were."""
    if x.rank == 0:
        return [x, b.full((), torch.int64, 0)]
    dim = axis(dim, x.rank)
    length, others = x.shape[dim], replaced(x.shape, dim)
    keep = length if keep is None else keep
    rows = reshape(b, permute(b, x, [*replaced(range(x.rank), dim), dim]), [sizes.product(others), length])
    results = [b.value([rows.shape[0], keep], dtype) for dtype in (x.dtype, torch.int64)]
    results[1].limit = length
    results = b.call("sort", results, rows=rows, descending=descending)
    order = inserted(range(x.rank - 1), dim, x.rank - 1)
    return [permute(b, reshape(b, result, [*others, keep]), order) for result in results]


lowers("sort")(sorted_along)
lowers("sort.stable")(lambda b, x, _stable, dim, descending: sorted_along(b, x, dim, descending))


@lowers("topk")
def topk(b: Builder, x: Value, k: SizeLike, dim: int, largest: bool, _sorted: bool) -> list[Value]:
    length = x.shape[axis(dim, x.rank)] if x.rank else sizes.ONE
    b.check(scalar.lift(k) <= length, "cannot take the top {} of {} elements", k, length)
    return sorted_along(b, x, dim, largest, b.extent(k))


def _runs(b: Builder, length: Size, differs: Callable[[Expr, Expr], Expr]) -> tuple[Value, Value, Value]:
    """For runs of equal neighbours: where each starts, the run of each element, and each one's length."""

    def starts_run(k: Expr) -> Expr:
        return scalar.guard(k > 0, differs(k, k - 1), True)

    starts = b.filter(length, starts_run)
    count = starts.numel
    run_of = b.scan(
        "add", [length], torch.int64, 0, lambda i: scalar.cast(starts_run(i[0]) & (i[0] > 0), torch.int64)
    )
    lengths = b.map(
        [count], torch.int64, lambda i: scalar.guard(i[0] + 1 < count, starts[i[0] + 1], length) - starts[i]
    )
    return starts, run_of, lengths


def _unique_results(b: Builder, parts: list[Value], wanted: tuple[bool, bool]) -> list[Value]:
    """ATen gives an empty tensor for a result that is not asked for."""
    nothing = b.full([0], torch.int64, 0)
    return [parts[0], *(part if asked else nothing for part, asked in zip(parts[1:], wanted, strict=True))]


def _unsorted(b: Builder, run_of: Value, order: Value) -> Value:
    return b.scatter(
        b.empty(order.shape, torch.int64), order.shape, lambda i: ([order[i]], run_of[i]), unique=True
    )


def _unique_integers(b: Builder, x: Value) -> list[Value]:
    """From each key's rank, which a routine can often find without sorting."""
    keys = b.dense(converted(b, flatten(b, x), torch.int64))
    results = [b.value(keys.shape, torch.int64), b.value((), torch.int64)]
    ranks, total = b.call("dense_ranks", results, keys=keys)
    count = ranks.limit = b.define(total[()], lower=0, upper=x.numel)
    distinct = b.scatter(b.empty([count], x.dtype), keys.shape, lambda i: ([ranks[i]], keys[i]))
    counts = b.scatter(b.full([count], torch.int64, 0), keys.shape, lambda i: ([ranks[i]], 1), "add")
    return [distinct, reshape(b, ranks, x.shape), counts]


@lowers("_unique2")
def unique(b: Builder, x: Value, _sorted: bool, with_inverse: bool, with_counts: bool) -> list[Value]:
    if not x.dtype.is_floating_point and "dense_ranks" not in b.missing_routines:
        return _unique_results(b, _unique_integers(b, x), (with_inverse, with_counts))
    values, order = sorted_along(b, flatten(b, x), 0, False)
    starts, run_of, lengths = _runs(b, x.numel, lambda j, k: scalar.ne(values[j], values[k]))
    distinct, inverse = b.map(starts.shape, x.dtype, lambda i: values[starts[i]]), _unsorted(b, run_of, order)
    inverse.limit = starts.numel
    return _unique_results(b, [distinct, reshape(b, inverse, x.shape), lengths], (with_inverse, with_counts))


lowers("_unique")(lambda b, x, in_order, with_inverse: unique(b, x, in_order, with_inverse, False)[:2])


def _unique_slices(
    b: Builder, x: Value, dim: int, consecutive: bool, wanted: tuple[bool, bool]
) -> list[Value]:
    dim = axis(dim, x.rank)
    length, width = x.shape[dim], sizes.product(replaced(x.shape, dim))
    rows = reshape(b, permute(b, x, [dim, *replaced(range(x.rank), dim)]), [length, width])
    b.check(scalar.lift(width) > 0, "unique along a dimension needs the other dimensions not to be empty")
    order = b.map([length], torch.int64, lambda i: i[0])
    if not consecutive:  # Stable sorts, from the last key to the first.
        (order,) = counted_loop(
            b, width, [order], lambda n, last: [_refined(b, rows, width - 1 - n, last[0])]
        )

    def differs(j: Expr, k: Expr) -> Expr:
        return scalar.reduce("maximum", width, lambda c: scalar.ne(rows[order[j], c], rows[order[k], c]))

    first = b.map([length], torch.bool, lambda i: differs(i[0], scalar.maximum(i[0] - 1, 0)))
    starts, run_of, lengths = _runs(b, length, lambda j, _: first[j])
    shape = replaced(x.shape, dim, starts.numel)
    distinct = b.map(shape, x.dtype, lambda i: x[replaced(i, dim, order[starts[i[dim]]])])
    return _unique_results(b, [distinct, _unsorted(b, run_of, order), lengths], wanted)


def _refined(b: Builder, rows: Value, column: Size, order: Value) -> Value:
    step = sorted_along(b, b.map(order.shape, rows.dtype, lambda i: rows[order[i], column]), 0, False)[1]
    return b.map(order.shape, torch.int64, lambda i: order[step[i]])


def _traced_parts(b: Builder) -> tuple[bool, bool]:
    """Whether tracing made the inverse and the counts. Along a dimension, it may do so unasked."""
    inverse, counts = (not is_traced_empty(part) for part in b.traced[1:])
    return inverse, counts


lowers("unique_dim")(lambda b, x, dim, *_: _unique_slices(b, x, dim, False, _traced_parts(b)))


@lowers("unique_consecutive")
def unique_consecutive(
    b: Builder, x: Value, with_inverse: bool, with_counts: bool, dim: int | None
) -> list[Value]:
    if dim is not None and x.rank > 1:
        return _unique_slices(b, x, dim, True, _traced_parts(b))
    flat = flatten(b, x)
    starts, run_of, lengths = _runs(b, x.numel, lambda j, k: scalar.ne(flat[j], flat[k]))
    distinct = b.map(starts.shape, x.dtype, lambda i: flat[starts[i]])
    wanted = (with_inverse, with_counts) if dim is None else _traced_parts(b)
    return _unique_results(b, [distinct, reshape(b, run_of, x.shape), lengths], wanted)


def insertion_points(b: Builder, edges: Value, needles: Value, right: bool) -> Value:
    """Where each of [rows, needles] belongs in its row of sorted edges."""
    results = [b.value(needles.shape, torch.int64)]
    return b.call("search", results, edges=b.dense(edges), needles=needles, right=right)[0]


@lowers("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    b: Builder, edges: Value, x: Any, _int32: bool, right: bool, side: Any, sorter: Any
) -> Value:
    dtype, length = promoted_dtype(edges, x), edges.shape[-1]
    needles = converted(b, x, dtype) if isinstance(x, Value) else b.full((), dtype, x)
    for own, extent in zip(edges.shape[:-1], needles.shape, strict=False):
        b.check_equal(own, extent, "searchsorted got leading sizes {} and {}")

    def in_order(i: Indices) -> Expr:
        return (
            edges[i] if sorter is None else edges[(*i[:-1], b.index(sorter[i], length, False, RuntimeError))]
        )

    rows = sizes.product(edges.shape[:-1])
    width = needles.numel if edges.rank == 1 else needles.shape[-1]
    ordered = reshape(b, b.map(edges.shape, dtype, in_order), [rows, length])
    found = insertion_points(b, ordered, reshape(b, needles, [rows, width]), right or side == "right")
    return converted(b, reshape(b, found, needles.shape), b.dtype)


@lowers("bucketize.Tensor bucketize.Scalar")
def bucketize(b: Builder, x: Any, edges: Value, as_int32: bool, right: bool) -> Value:
    return searchsorted(b, edges, x, as_int32, right, None, None)


@lowers("torchvision::nms")
def nms(b: Builder, boxes: Value, scores: Value, threshold: Any) -> Value:
    if boxes.dtype not in (torch.float32, torch.float64):
        raise Unsupported("its boxes are not float32 or float64")
    b.check_equal(boxes.shape[0], scores.shape[0], "nms got {} boxes and {} scores")
    b.check_equal(boxes.shape[1], 4, "a box has {} coordinates, not {}")
    order = sorted_along(b, scores, 0, True)[1]
    ranked = b.map([order.numel, 4], boxes.dtype, lambda i: boxes[order[i[0]], i[1]])
    limit = scalar.cast(threshold, torch.float64)
    (keep,) = b.call("suppress", [b.value(order.shape, torch.bool)], boxes=ranked, threshold=limit)
    rows = true_positions(b, keep)
    return b.map(rows.shape, torch.int64, lambda i: order[rows[i]])

"""ATen's own reductions over runs of rows: `embedding_bag` and `segment_reduce`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, is_traced_empty
from latebind.lowering.rules.segments import checked_offsets, segment_ids
from latebind.lowering.rules.selection import exclusive_sums
from latebind.lowering.tensor_ir import dtypes, scalar
from latebind.lowering.tensor_ir.expr import TRUE, Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import cast, guard, maximum, where
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

_SUM, _MEAN, _MAX = range(3)


@dataclass(frozen=True)
class _Bags:
    ids: Value
    bounds: Value
    padding: int

    @staticmethod
    def of(b: Builder, ids: Value, offsets: Value, count: Size, padding: int) -> _Bags:
        """`offsets` may leave out the end of the last bag."""
        ends = b.map(
            [count + 1],
            torch.int64,
            lambda i: guard(i[0] < offsets.numel, cast(offsets[i], torch.int64), ids.numel),
        )
        b.check(scalar.eq(ends[0], 0) | scalar.eq(count, 0), "the first bag must start at offset 0")
        return _Bags(converted(b, ids, torch.int64), checked_offsets(b, ends, ids.numel), padding)

    def counts(self, entry: Expr) -> Expr:
        return TRUE if self.padding < 0 else scalar.ne(self.ids[entry], self.padding)

    def reduce(self, combine: str, bag: Expr, term: Callable[[Expr], ExprLike]) -> Expr:
        return scalar.reduce(
            combine, self.ids.numel, term, (self.bounds[bag], self.bounds[bag + 1]), self.counts
        )

    def length(self, bag: Expr) -> Expr:
        return (
            self.bounds[bag + 1] - self.bounds[bag]
            if self.padding < 0
            else self.reduce("add", bag, lambda _: 1)
        )


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(b: Builder, table: Value, ids: Value, offsets: Value, *settings: Any) -> list[Value]:
    _by_frequency, mode, _sparse, weights, includes_end, padding = settings
    if ids.rank != 1:
        raise Unsupported("its indices are not a vector")
    if weights is not None:
        b.check_equal(weights.numel, ids.numel, "embedding_bag got {} weights for {} indices")
    count = b.extent(offsets.numel - int(includes_end))
    bags, shape = _Bags.of(b, ids, offsets, count, padding), [count, table.shape[1]]
    lengths = b.map([count], torch.int64, lambda i: bags.length(i[0]))

    def entry(k: Expr, column: Expr) -> Expr:
        value = table[b.index(bags.ids[k], table.shape[0], False, RuntimeError), column]
        return value if weights is None else value * weights[k]

    def pooled(i: Indices) -> Expr:
        total = bags.reduce("maximum" if mode == _MAX else "add", i[0], lambda k: entry(k, i[1]))
        if mode == _MEAN:
            return total / cast(maximum(lengths[i[0]], 1), total.dtype)
        return total if mode == _SUM else where(lengths[i[0]] > 0, total, 0)

    result = b.map(shape, table.dtype, pooled)

    def best_row(i: Indices) -> Expr:
        first = bags.reduce("minimum", i[0], lambda k: where(entry(k, i[1]) < result[i], ids.numel, k))
        return guard(first < ids.numel, bags.ids[first], 0)

    # The other results serve the backward pass. Their lengths vary with the mode and the overload.
    kind = b.traced[1].dtype
    owners = b.full([0], kind, 0) if is_traced_empty(b.traced[1]) else segment_ids(b, bags.bounds, ids.numel)

    def sized_as(traced: torch.Tensor) -> Value:
        length = count if str(traced.shape[0]) == str(b.traced[0].shape[0]) else offsets.numel
        return b.map([length], traced.dtype, lambda i: guard(i[0] < count, lengths[i], 0))

    rows = b.map(shape, b.traced[3].dtype, best_row) if mode == _MAX else sized_as(b.traced[3])
    return [result, converted(b, owners, kind), sized_as(b.traced[2]), rows]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    b: Builder,
    grad: Value,
    ids: Value,
    offsets: Value,
    _owners: Value,
    lengths: Value,
    best: Value,
    *rest: Any,
) -> Value:
    rows, by_frequency, mode, sparse, weights, padding = rest
    if sparse or by_frequency:
        raise Unsupported("its gradient is sparse, or scaled by frequency")
    wide, rows = dtypes.computed(grad.dtype), b.extent(rows)
    zeros, bags = b.full([rows, grad.shape[1]], wide, 0), _Bags.of(b, ids, offsets, grad.shape[0], padding)
    if mode == _MAX:
        summed = b.scatter(
            zeros,
            grad.shape,
            lambda i: ((b.index(best[i], rows, False), i[1]), grad[i]),
            "add",
            only=lambda i: lengths[i[0]] > 0,
        )
        return converted(b, summed, grad.dtype)
    owners = segment_ids(b, bags.bounds, ids.numel)

    def write(i: Indices) -> tuple[Indices, Expr]:
        share = grad[owners[i[0]], i[1]] * (1 if weights is None else weights[i[0]])
        share = share / cast(lengths[owners[i[0]]], wide) if mode == _MEAN else share
        return (b.index(bags.ids[i[0]], rows, False), i[1]), share

    domain = [ids.numel, grad.shape[1]]
    summed = b.scatter(zeros, domain, write, "add", only=lambda i: bags.counts(i[0]) & (owners[i[0]] >= 0))
    return converted(b, summed, grad.dtype)


@lowers("_embedding_bag_per_sample_weights_backward")
def embedding_bag_weights_backward(
    b: Builder,
    grad: Value,
    table: Value,
    ids: Value,
    offsets: Value,
    _owners: Value,
    _mode: int,
    padding: int,
) -> Value:
    bags = _Bags.of(b, ids, offsets, grad.shape[0], padding)
    owners = segment_ids(b, bags.bounds, ids.numel)

    def element(i: Indices) -> Expr:
        row = b.index(bags.ids[i], table.shape[0], False)
        dot = scalar.reduce("add", table.shape[1], lambda k: grad[owners[i], k] * table[row, k])
        return guard(bags.counts(i[0]) & (owners[i] >= 0), dot, 0)

    return b.map(ids.shape, grad.dtype, element)


def _segment_bounds(
    b: Builder, rows: SizeLike, lengths: Value | None, offsets: Value | None, dim: int
) -> Value:
    given = offsets or lengths
    if given is None or given.rank != 1 or dim != 0:
        raise Unsupported("its segments are not along the first dimension")
    return checked_offsets(b, given if offsets else exclusive_sums(b, given), b.extent(rows))


@lowers("segment_reduce")
def segment_reduce(
    b: Builder, x: Value, op: str, lengths: Value | None, _ids: Any, offsets: Value | None, *rest: Any
) -> Value:
    dim, unchecked, initial = rest
    rows, bounds = x.shape[0], _segment_bounds(b, x.shape[0], lengths, offsets, dim)
    count = b.extent(bounds.numel - 1)
    if offsets is None and not unchecked:
        b.check(scalar.eq(bounds[count], rows), "the lengths add up to {}, not to {}", bounds[count], rows)
    combines = {"max": "maximum", "amax": "maximum", "min": "minimum", "amin": "minimum", "prod": "mul"}
    combine = combines.get(op, "add")

    def element(i: Indices) -> Expr:
        span = bounds[i[0]], bounds[i[0] + 1]
        total = scalar.reduce(combine, rows, lambda row: x[(row, *i[1:])], span)
        length = cast(span[1] - span[0], total.dtype)
        if initial is not None:
            total, length = scalar.apply(combine, total, cast(initial, x.dtype)), maximum(length, 1)
        return total / length if op == "mean" else total

    return b.map([count, *x.shape[1:]], x.dtype, element)


@lowers("_segment_reduce_backward")
def segment_reduce_backward(b: Builder, grad: Value, result: Value, x: Value, op: str, *rest: Any) -> Value:
    if op == "prod":
        raise Unsupported("it is the gradient of a product")
    rows, bounds = x.shape[0], _segment_bounds(b, x.shape[0], *rest[:3])
    owners, wide = segment_ids(b, bounds, rows), dtypes.computed(x.dtype)

    def contributes(row: Expr, at: Indices) -> Expr:
        value = x[(row, *at[1:])]
        return TRUE if op in ("sum", "mean") else scalar.eq(value, result[at]) | scalar.ne(value, value)

    def share(at: Indices) -> Expr:
        span = bounds[at[0]], bounds[at[0] + 1]
        sharers = cast(
            scalar.reduce("add", rows, lambda row: cast(contributes(row, at), torch.int64), span), wide
        )
        # Of the gradients of tied extremes, eager divides only the positive ones.
        return (
            grad[at] if op == "sum" else where((grad[at] > 0) | (op == "mean"), grad[at] / sharers, grad[at])
        )

    shares = b.map(grad.shape, wide, share)

    def element(i: Indices) -> Expr:
        at = (owners[i[0]], *i[1:])
        return guard(at[0] >= 0, where(contributes(i[0], at), shares[at], 0), 0)

    return b.map(x.shape, x.dtype, element)

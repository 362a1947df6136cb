"""Operators whose result's size depends on data. Each is a composition around a filter or a scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    broadcast_shape,
    broadcast_to,
    check_all,
    check_allocatable,
    flatten,
    reshape,
)
from latebind.lowering.rules.segments import segment_ids
from latebind.lowering.tensor_ir import positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Var, indices_of
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


def true_positions(b: Builder, mask: Value) -> Value:
    """The row-major positions of the elements that are not zero."""
    return b.filter(mask.numel, lambda k: scalar.cast(mask[positions.unravel(k, mask.shape)], torch.bool))


def _coordinate(position: Expr, shape: Sequence[Size], dim: Expr) -> Expr:
    *choices, chosen = positions.unravel(position, shape) or [scalar.lift(0)]
    for number, choice in reversed(list(enumerate(choices))):
        chosen = scalar.where(scalar.eq(dim, number), choice, chosen)
    return chosen


@lowers("nonzero")
def nonzero(b: Builder, x: Value) -> Value:
    rows = true_positions(b, x)
    return b.map([rows.numel, x.rank], torch.int64, lambda i: _coordinate(rows[i[0]], x.shape, i[1]))


@lowers("nonzero_static")
def nonzero_static(b: Builder, x: Value, length: SizeLike, fill: int) -> Value:
    rows = true_positions(b, x)

    def element(i: Indices) -> Expr:
        return scalar.guard(i[0] < rows.numel, _coordinate(rows[i[0]], x.shape, i[1]), fill)

    return b.map([b.extent(length), x.rank], torch.int64, element)


def _masked_runs(b: Builder, mask: Value, shape: Sequence[Size]) -> tuple[Value, Size]:
    """The runs of elements that a broadcast mask selects, and their length.

    A mask that is the same along the last dimensions selects whole rows, so only rows are filtered.
    """
    full = broadcast_to(b, mask, shape)
    indices = indices_of(shape)
    varying = full[indices].free
    rank = max(
        (dim + 1 for dim, index in enumerate(indices) if isinstance(index, Var) and index in varying),
        default=0,
    )
    width = sizes.product(shape[rank:])
    leading = b.map(shape[:rank], mask.dtype, lambda i: full[(*i, *[0] * (len(shape) - rank))])
    return true_positions(b, leading), width


@lowers("masked_select")
def masked_select(b: Builder, x: Value, mask: Value) -> Value:
    shape = broadcast_shape(b, x.shape, mask.shape)
    rows, width = _masked_runs(b, mask, shape)
    flat = flatten(b, broadcast_to(b, x, shape))
    return flatten(b, b.map([rows.numel, width], x.dtype, lambda i: flat[rows[i[0]] * width + i[1]]))


@lowers("masked_scatter")
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shape(b, x.shape, mask.shape)
    rows, width = _masked_runs(b, mask, shape)
    needed, flat = sizes.size(rows.numel * width), flatten(b, source)
    b.check(
        scalar.lift(needed) <= source.numel,
        "the mask selects {} elements, but the source has {}",
        needed,
        source.numel,
    )

    def write(i: Indices) -> tuple[Indices, Expr]:
        return positions.unravel(rows[i[0]] * width + i[1], shape), flat[i[0] * width + i[1]]

    return b.scatter(broadcast_to(b, x, shape), [rows.numel, width], write, unique=True)


@lowers("masked_scatter_backward")
def masked_scatter_backward(b: Builder, grad: Value, mask: Value, source_shape: Sequence[SizeLike]) -> Value:
    picked, shape = masked_select(b, grad, mask), [b.extent(extent) for extent in source_shape]
    flat = b.map(
        [sizes.product(shape)], grad.dtype, lambda i: scalar.guard(i[0] < picked.numel, picked[i], 0)
    )
    return reshape(b, flat, shape)


def exclusive_sums(b: Builder, counts: Value) -> Value:
    """Offsets: 0, and then the running sum of `counts`."""

    def previous(i: Indices) -> Expr:
        return scalar.guard(i[0] > 0, scalar.cast(counts[i[0] - 1], torch.int64), 0)

    return b.scan("add", [counts.numel + 1], torch.int64, 0, previous)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(b: Builder, counts: Value, length: SizeLike | None) -> Value:
    """Each position, as many times as its count. ATen gathers by this."""
    counts = flatten(b, counts)
    check_all(
        b,
        counts,
        lambda n: (n >= 0) & (scalar.cast(n, torch.int64) < 1 << 43),
        "repeats cannot be negative or huge",
    )
    offsets = exclusive_sums(b, counts)
    total = b.define(offsets[counts.numel], lower=0)
    if length is not None:
        b.check_equal(total, length, "the repeats add up to {}, but output_size is {}")
    ids = segment_ids(b, b.dense(offsets), total)
    ids.limit = counts.numel  # Every row lies in a segment.
    return b.map(ids.shape, b.dtype, lambda i: ids[i])


@lowers("bincount")
def bincount(b: Builder, x: Value, weights: Value | None, least: SizeLike) -> Value:
    def extreme(combine: str) -> Value:
        return b.map(
            (),
            torch.int64,
            lambda _: scalar.reduce(combine, x.numel, lambda k: scalar.cast(x[k], torch.int64)),
        )

    top, bottom = extreme("maximum"), extreme("minimum")
    b.check(bottom[()] >= 0, "bincount only supports non-negative integers")
    if weights is not None:
        b.check_equal(weights.numel, x.numel, "bincount got {} weights for {} values")
    length = b.define(scalar.maximum(scalar.minimum(top[()], 1 << 62) + 1, b.extent(least)), lower=0)
    check_allocatable(b, [length], b.dtype)

    def write(i: Indices) -> tuple[list[Expr], Any]:
        return [b.index(x[i], length, False)], 1 if weights is None else weights[i]

    return b.scatter(b.full([length], b.dtype, 0), x.shape, write, "add")

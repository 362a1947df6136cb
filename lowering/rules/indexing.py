"""Gathers and scatters by integer tensors and by masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    COMBINES,
    at_least_1d,
    axis,
    broadcast_element,
    broadcast_shape,
    broadcast_to,
    converted,
    flatten,
    replaced,
    reshape,
)
from latebind.lowering.rules.checked_numbers import check_converts
from latebind.lowering.rules.selection import true_positions
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Selection:
    """What `x[...]` with tensor indices selects."""

    shape: tuple[Size, ...]
    source: Callable[[Indices], list[Expr]]  # from indices of the selection to indices of `x`
    unique: bool


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _select(b: Builder, x: Value, indices: Sequence[Value | None]) -> _Selection:
    # Each index tensor picks for one dimension or, if it is a mask, for as many as it has.
    pickers: list[tuple[Value, range, bool]] = []
    dim = 0
    for index in indices:
        covered = range(dim, dim + (index.rank if index is not None and _is_mask(index) else 1))
        dim = covered.stop
        if index is None:
            continue
        if _is_mask(index):
            if index.rank == 0:
                raise Unsupported("it has a 0-d mask")
            for own, extent in zip(index.shape, x.shape[covered.start :], strict=False):
                b.check_equal(
                    own, extent, "a mask of size {} indexes a dimension of size {}", error=IndexError
                )
        pickers.append((true_positions(b, index) if _is_mask(index) else index, covered, _is_mask(index)))
    picked = [dim for _, covered, _ in pickers for dim in covered]
    others = [dim for dim in range(x.rank) if dim not in picked]
    common = broadcast_shape(b, *(index.shape for index, _, _ in pickers))
    # The picked dimensions stay in place if they are neighbours, and otherwise come first.
    at = picked[0] if picked == list(range(picked[0], picked[-1] + 1)) else 0

    def source(i: Indices) -> list[Expr]:
        by_dim = dict(zip(others, (*i[:at], *i[at + len(common) :]), strict=True))
        for index, covered, from_mask in pickers:
            position = broadcast_element(index, i[at : at + len(common)], common)
            if from_mask:
                by_dim.update(
                    zip(covered, positions.unravel(position, [x.shape[d] for d in covered]), strict=True)
                )
            else:
                by_dim[covered.start] = b.index(position, x.shape[covered.start])
        return [by_dim[dim] for dim in range(x.rank)]

    kept = [x.shape[dim] for dim in others]
    if not sizes.at_most(1, sizes.product(kept)):  # Slices with no elements would check no index.
        for _, covered, from_mask in pickers:
            if not from_mask:
                can_pick = (scalar.lift(x.shape[covered.start]) > 0) | scalar.eq(sizes.product(common), 0)
                b.check(can_pick, "an index is out of bounds for a dimension of size 0", error=IndexError)
    unique = any(from_mask and index.shape == common for index, _, from_mask in pickers)
    return _Selection((*kept[:at], *common, *kept[at:]), source, unique)


@lowers("index.Tensor _unsafe_index.Tensor")
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    selection = _select(b, x, indices)
    return b.map(selection.shape, x.dtype, lambda i: x[selection.source(i)])


@lowers("index_put _unsafe_index_put")
def index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    selection = _select(b, x, indices)
    update = broadcast_to(b, values, selection.shape)
    combine = "add" if accumulate else None
    return b.scatter(
        x, selection.shape, lambda i: (selection.source(i), update[i]), combine, selection.unique
    )


@lowers("index_select")
def index_select(b: Builder, x: Value, dim: int, positions: Value) -> Value:
    rows, flat, dim = at_least_1d(b, x), flatten(b, positions), axis(dim, x.rank)
    shape = replaced(rows.shape, dim, flat.numel)
    error = RuntimeError if dim == 1 else IndexError  # ATen has a kernel of its own for that dimension.
    picked = b.map(
        shape, x.dtype, lambda i: rows[replaced(i, dim, b.index(flat[i[dim]], rows.shape[dim], False, error))]
    )
    return picked if x.rank else reshape(b, picked, ())


@lowers("embedding")
def embedding(b: Builder, table: Value, ids: Value, *_: Any) -> Value:
    shape = (*ids.shape, table.shape[1])
    return b.map(shape, table.dtype, lambda i: table[b.index(ids[i[:-1]], table.shape[0], False), i[-1]])


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Builder, grad: Value, ids: Value, rows: Any, padding: Any, by_frequency: bool
) -> Value:
    flat, rows = flatten(b, ids), b.extent(rows)
    update = reshape(b, grad, [ids.numel, grad.shape[-1]])

    def row(i: Indices) -> Expr:
        return b.index(flat[i[0]], rows, False)

    zeros = b.full([rows, grad.shape[-1]], dtypes.computed(grad.dtype), 0)
    summed = b.scatter(
        zeros,
        update.shape,
        lambda i: ((row(i), i[1]), update[i]),
        "add",
        only=lambda i: scalar.ne(scalar.cast(flat[i[0]], torch.int64), padding),
    )
    if not by_frequency:
        return b.map(summed.shape, grad.dtype, lambda i: summed[i])
    counts = b.scatter(b.full([rows], zeros.dtype, 0), flat.shape, lambda i: ([row(i)], 1), "add")
    return b.map(summed.shape, grad.dtype, lambda i: summed[i] / scalar.maximum(counts[i[0]], 1))


@lowers("take")
def take(b: Builder, x: Value, positions: Value) -> Value:
    flat = flatten(b, x)
    return b.map(positions.shape, x.dtype, lambda i: flat[b.index(positions[i], x.numel)])


@lowers("put")
def put(b: Builder, x: Value, positions: Value, source: Value, accumulate: bool) -> Value:
    b.check_equal(positions.numel, source.numel, "put got {} positions for {} values", error=IndexError)
    at, values = flatten(b, positions), flatten(b, source)
    written = b.scatter(
        flatten(b, x),
        at.shape,
        lambda i: ([b.index(at[i], x.numel)], values[i]),
        "add" if accumulate else None,
    )
    return reshape(b, written, x.shape)


def _check_fits(b: Builder, positions: Value, x: Value, skipped: int | None) -> None:
    nothing = scalar.eq(positions.numel, 0)
    for dim, (own, extent) in enumerate(zip(positions.shape, x.shape, strict=True)):
        if dim != skipped:
            b.check(
                nothing | (scalar.lift(own) <= extent), "an index of size {} exceeds size {}", own, extent
            )


@lowers("gather")
def gather(b: Builder, x: Value, dim: int, positions: Value, *_: Any) -> Value:
    x, at, dim = at_least_1d(b, x), at_least_1d(b, positions), axis(dim, x.rank)
    if at.rank != x.rank:  # allowed only when there are no positions
        return b.full(positions.shape, x.dtype, 0)
    _check_fits(b, at, x, dim)
    picked = b.map(
        at.shape, x.dtype, lambda i: x[replaced(i, dim, b.index(at[i], x.shape[dim], False, RuntimeError))]
    )
    return reshape(b, picked, positions.shape)


def _scatter_along(
    b: Builder,
    x: Value,
    dim: int,
    domain: Sequence[Size],
    position: Callable[[Indices, Size], Expr],
    update: Callable[[Indices], ExprLike],
    reduction: str | None = None,
    include_self: bool = True,
    *,
    rounds_once: bool = False,
) -> Value:
    """Writes `update(i)` at `i`, but for dimension `dim`, where it goes to `position(i, size)`.

    A half-precision sum or product is rounded at each step, unless it `rounds_once`, at its end.
    """
    rows, dim = at_least_1d(b, x), axis(dim, x.rank)

    def into(base: Value, value: Callable[[Indices], ExprLike], combine: str | None) -> Value:
        return b.scatter(
            base, domain, lambda i: (replaced(i, dim, position(i, rows.shape[dim])), value(i)), combine
        )

    combine = COMBINES[reduction] if reduction else None
    if rounds_once and combine in ("add", "mul") and x.dtype.is_floating_point:
        rows = converted(b, rows, dtypes.computed(x.dtype))
    if combine and not include_self:
        rows = into(rows, lambda _: dtypes.identity(combine, x.dtype), None)
    result = converted(b, into(rows, lambda i: scalar.cast(update(i), x.dtype), combine), x.dtype)
    if reduction == "mean":
        summed, counts = result, into(b.full(rows.shape, torch.int64, int(include_self)), lambda _: 1, "add")
        divide = "div" if x.dtype.is_floating_point else "floor_div"
        counted_in = x.dtype if x.dtype.is_floating_point else dtypes.computed(x.dtype)

        def average(i: Indices) -> Expr:
            return scalar.apply(divide, summed[i], scalar.cast(scalar.maximum(counts[i], 1), counted_in))

        result = b.map(rows.shape, x.dtype, average)
    return reshape(b, result, x.shape)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(b: Builder, x: Value, dim: int, positions: Value, source: Any, *how: Any) -> Value:
    at = at_least_1d(b, positions)
    if at.rank != max(x.rank, 1):  # allowed only when there are no positions
        return x
    _check_fits(b, at, at_least_1d(b, x), axis(dim, x.rank))
    if isinstance(source, Value):
        source = at_least_1d(b, source)
        _check_fits(b, at, source, None)
    else:
        check_converts(b, source, x.dtype, unless=scalar.eq(at.numel, 0))

    def update(i: Indices) -> ExprLike:
        return source[i] if isinstance(source, Value) else source

    def position(i: Indices, extent: Size) -> Expr:
        return b.index(at[i], extent, False, RuntimeError)

    return _scatter_along(b, x, dim, at.shape, position, update, *how, rounds_once=True)


lowers("scatter_add")(lambda *args: scatter(*args, "add"))


def _scatter_slices(
    b: Builder,
    x: Value,
    dim: int,
    positions: Value,
    source: Value,
    alpha: Any,
    *how: Any,
    as_scatter: bool = False,
) -> Value:
    flat, source, along = flatten(b, positions), at_least_1d(b, source), axis(dim, x.rank)
    domain = replaced(at_least_1d(b, x).shape, along, flat.numel)
    for own, extent in zip(source.shape, domain, strict=True):
        b.check_equal(own, extent, "the source has size {} where {} is needed")

    def update(i: Indices) -> Expr:
        return source[i] * scalar.cast(alpha, source[i].dtype)

    def position(i: Indices, extent: Size) -> Expr:
        return b.index(flat[i[along]], extent, False, RuntimeError if as_scatter else IndexError)

    return _scatter_along(b, x, dim, domain, position, update, *how, rounds_once=as_scatter)


@lowers("index_add")
def index_add(b: Builder, x: Value, dim: int, positions: Value, source: Value, alpha: Any) -> Value:
    """ATen hands the common case to `scatter_add`, which rounds and raises in its own way."""
    check_converts(b, alpha, x.dtype)
    is_at_an_end = x.rank > 1 and axis(dim, x.rank) in (0, x.rank - 1)
    as_scatter = is_at_an_end and positions.dtype == torch.int64 and alpha == 1
    return _scatter_slices(b, x, dim, positions, source, alpha, "add", as_scatter=as_scatter)


lowers("index_copy")(lambda *args: _scatter_slices(*args, 1))
lowers("index_reduce")(lambda b, x, dim, at, source, *how: _scatter_slices(b, x, dim, at, source, 1, *how))


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(b: Builder, x: Value, dim: int, positions: Value, fill: Any) -> Value:
    flat, along = flatten(b, positions), axis(dim, x.rank)
    domain = replaced(at_least_1d(b, x).shape, along, flat.numel)
    check_converts(b, fill, x.dtype)
    value = fill[()] if isinstance(fill, Value) else fill
    return _scatter_along(b, x, dim, domain, lambda i, n: b.index(flat[i[along]], n), lambda _: value)


@lowers("as_strided_scatter")
def as_strided_scatter(b: Builder, x: Value, source: Value, shape: Any, strides: Any, start: Any) -> Value:
    """How a write through one of several inputs that share memory reaches the others."""
    if x.rank != 1 or b.traced.stride() != (1,) or not isinstance(b.traced.storage_offset(), int):
        raise Unsupported("its tensor is not one flat run of memory")
    origin = sizes.size((start or 0) - b.traced.storage_offset())

    def write(i: Indices) -> tuple[list[Expr], Expr]:
        position = positions.affine(zip(i, strides, strict=True), origin)
        return [b.index(position, x.numel, False, RuntimeError)], source[i]

    return b.scatter(x, [b.extent(extent) for extent in shape], write)

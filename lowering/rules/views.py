"""Operators that only rearrange a tensor's elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    axis,
    broadcast_to,
    flatten,
    inserted,
    permute,
    replaced,
    reshape,
)
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

lowers("clone alias detach lift_fresh lift_fresh_copy alias_copy detach_copy")(lambda b, x, *_: x)
lowers("permute permute_copy")(permute)


@lowers("view view_copy _unsafe_view reshape _reshape_alias")
def view(b: Builder, x: Value, shape: Sequence[SizeLike], *_: Any) -> Value:
    extents = [extent if extent == -1 else b.extent(extent) for extent in shape]
    if -1 in extents:
        others = sizes.product(extent for extent in extents if extent != -1)
        b.check(scalar.ne(others, 0), "cannot infer the size -1 beside a dimension of size 0")
        extents[extents.index(-1)] = b.extent(sizes.floor_div(x.numel, others))
    b.check_equal(sizes.product(extents), x.numel, "a shape of {} elements is invalid for a tensor of {}")
    return reshape(b, x, extents)


@lowers("transpose.int")
def transpose(b: Builder, x: Value, first: int, second: int) -> Value:
    swap = {axis(first, x.rank): axis(second, x.rank), axis(second, x.rank): axis(first, x.rank)}
    return permute(b, x, [swap.get(dim, dim) for dim in range(x.rank)])


lowers("t")(lambda b, x: transpose(b, x, 0, -1))


@lowers("unsqueeze")
def unsqueeze(b: Builder, x: Value, dim: int) -> Value:
    dim = axis(dim, x.rank + 1)
    return b.map(inserted(x.shape, dim, 1), x.dtype, lambda i: x[replaced(i, dim)])


@lowers("squeeze squeeze.dim squeeze.dims")
def squeeze(b: Builder, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    if dims is None:
        dims = range(x.rank)
    listed = [dims] if isinstance(dims, int) else dims
    asked = sorted({axis(dim, x.rank) for dim in listed}) if x.rank else []
    dropped = [dim for dim in asked if x.shape[dim] == 1]
    if x.rank - len(dropped) != b.traced.dim():  # Tracing knew more sizes to be 1.
        dropped = [dim for dim in asked if x.shape[dim] == 1 or not sizes.at_most(2, x.shape[dim])]
    if x.rank - len(dropped) != b.traced.dim():
        raise Unsupported("which dimensions it drops depends on data")
    for dim in asked:
        message = "the rank of this squeeze depends on data, and a size of {} gives another than was compiled"
        b.check(scalar.eq(scalar.eq(x.shape[dim], 1), dim in dropped), message, x.shape[dim])
    kept = [dim for dim in range(x.rank) if dim not in dropped]
    shape = [x.shape[dim] for dim in kept]
    return b.map(shape, x.dtype, lambda i: x[[i[kept.index(d)] if d in kept else 0 for d in range(x.rank)]])


@lowers("expand expand_copy")
def expand(b: Builder, x: Value, shape: Sequence[SizeLike], *_: Any) -> Value:
    own = [*[sizes.ONE] * (len(shape) - x.rank), *x.shape]
    return broadcast_to(
        b, x, [old if new == -1 else b.extent(new) for old, new in zip(own, shape, strict=True)]
    )


def _from_end(b: Builder, position: SizeLike, extent: Size) -> Size:
    """A position that may count from the end, counted from the front."""
    position = sizes.size(position)
    if sizes.is_nonnegative(position) or sizes.at_most(position, -1):
        return position if sizes.is_nonnegative(position) else position + extent
    return b.define(scalar.where(scalar.lift(position) < 0, position + extent, position))


def _slice_range(b: Builder, extent: Size, start: Any, stop: Any, step: SizeLike) -> tuple[Size, Size]:
    """The first position and the length of a slice, whose bounds are clamped as in Python."""
    b.check(scalar.lift(step) > 0, "the step of a slice must be positive", error=ValueError)

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        if isinstance(given, int) and given >= 1 << 62:
            return extent
        return sizes.clamp(_from_end(b, given, extent), 0, extent)

    first, last = bound(start, sizes.ZERO), bound(stop, extent)
    return first, b.extent(sizes.ceil_div(sizes.maximum(last - first, 0), b.extent(step)))


def window(b: Builder, x: Value, dim: int, start: SizeLike, length: SizeLike, step: SizeLike = 1) -> Value:
    """A slice that is known to be in range."""
    return b.map(
        replaced(x.shape, dim, length), x.dtype, lambda i: x[replaced(i, dim, i[dim] * step + start)]
    )


@lowers("slice.Tensor slice_copy.Tensor")
def slice_(b: Builder, x: Value, dim: int, start: Any, stop: Any, step: SizeLike) -> Value:
    dim = axis(dim, x.rank)
    return window(b, x, dim, *_slice_range(b, x.shape[dim], start, stop, step), step)


@lowers("narrow_copy")
def narrow(b: Builder, x: Value, dim: int, start: SizeLike, length: SizeLike) -> Value:
    dim = axis(dim, x.rank)
    first = b.extent(_from_end(b, start, x.shape[dim]))
    b.check(scalar.lift(first + length) <= x.shape[dim], "{} elements from {} on are too many", length, first)
    return window(b, x, dim, first, b.extent(length))


def _selected(b: Builder, position: SizeLike, extent: Size) -> Size:
    at = scalar.lift(position)
    message = "index {} is out of bounds for a dimension of size {}"
    b.check((at >= -extent) & (at < extent), message, at, extent, error=IndexError)
    return _from_end(b, position, extent)


@lowers("select.int select_copy.int")
def select(b: Builder, x: Value, dim: int, position: SizeLike) -> Value:
    dim = axis(dim, x.rank)
    at = _selected(b, position, x.shape[dim])
    return b.map(replaced(x.shape, dim), x.dtype, lambda i: x[inserted(i, dim, at)])


@lowers("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(b: Builder, x: Value, lengths: Sequence[SizeLike], dim: int) -> list[Value]:
    dim, extents = axis(dim, x.rank), [b.extent(length) for length in lengths]
    b.check_equal(sum(extents), x.shape[dim], "the pieces add up to {}, but the dimension has size {}")
    starts = itertools.accumulate(extents, initial=sizes.ZERO)
    return [window(b, x, dim, start, extent) for start, extent in zip(starts, extents, strict=False)]


@lowers("split.Tensor split_copy.Tensor unsafe_split.Tensor")
def split(b: Builder, x: Value, length: SizeLike, dim: int) -> list[Value]:
    whole = len(b.traced) - 1
    rest = x.shape[axis(dim, x.rank)] - whole * length
    fits = (scalar.lift(rest) <= length) & ((scalar.lift(rest) > 0) | (whole == 0) | scalar.eq(length, 0))
    b.check(fits, "this split gives another number of pieces than was compiled")
    return split_with_sizes(b, x, [*[length] * whole, rest], dim)


@lowers("unbind.int unbind_copy.int")
def unbind(b: Builder, x: Value, dim: int) -> list[Value]:
    b.check_equal(x.shape[axis(dim, x.rank)], len(b.traced))
    return [select(b, x, dim, position) for position in range(len(b.traced))]


@lowers("flip")
def flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    flipped = {axis(dim, x.rank) for dim in dims}
    return b.map(
        x.shape, x.dtype, lambda i: x[[n - 1 - i[d] if d in flipped else i[d] for d, n in enumerate(x.shape)]]
    )


@lowers("roll")
def roll(b: Builder, x: Value, shifts: Sequence[SizeLike], dims: Sequence[int]) -> Value:
    if not dims:
        return reshape(b, roll(b, flatten(b, x), shifts, [0]), x.shape)

    def rolled(x: Value, shift: SizeLike, dim: int) -> Value:
        extent = x.shape[dim]
        moved = b.define(scalar.apply("remainder", scalar.lift(shift), extent), lower=0)

        def element(i: Indices) -> Expr:
            wrapped, plain = (x[replaced(i, dim, i[dim] - moved + lap)] for lap in (extent, 0))
            return scalar.guard(i[dim] < moved, wrapped, plain)

        return b.map(x.shape, x.dtype, element)

    for shift, dim in zip(shifts, dims, strict=True):
        x = rolled(x, shift, axis(dim, x.rank)) if x.rank else x
    return x


@lowers("repeat")
def repeat(b: Builder, x: Value, counts: Sequence[SizeLike]) -> Value:
    own = [*[sizes.ONE] * (len(counts) - x.rank), *x.shape]
    pairs = [(b.extent(count), extent) for count, extent in zip(counts, own, strict=True)]
    tiles = b.map([n for pair in pairs for n in pair], x.dtype, lambda i: x[i[1::2][len(own) - x.rank :]])
    return reshape(b, tiles, [count * extent for count, extent in pairs])


@lowers("unfold unfold_copy")
def unfold(b: Builder, x: Value, dim: int, length: SizeLike, step: SizeLike) -> Value:
    if x.rank == 0:
        return b.full([length], x.dtype, x[()])
    dim = axis(dim, x.rank)
    b.check(scalar.lift(length) <= x.shape[dim], "a window of {} exceeds the size {}", length, x.shape[dim])
    count = b.extent(sizes.floor_div(x.shape[dim] - length, step) + 1)
    shape = (*replaced(x.shape, dim, count), b.extent(length))
    return b.map(shape, x.dtype, lambda i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])])


def _diagonal(x: Value, offset: int, first: int, second: int) -> tuple[list[Size], Any]:
    """The shape of a diagonal, and the function from its indices to the tensor's."""
    first, second = axis(first, x.rank), axis(second, x.rank)
    shifts = {first: max(-offset, 0), second: max(offset, 0)}
    others = [dim for dim in range(x.rank) if dim not in shifts]
    length = sizes.maximum(sizes.minimum(*(x.shape[dim] - shift for dim, shift in shifts.items())), 0)

    def source(i: Indices) -> list[Expr]:
        return [i[-1] + shifts[dim] if dim in shifts else i[others.index(dim)] for dim in range(x.rank)]

    return [*(x.shape[dim] for dim in others), length], source


@lowers("diagonal diagonal_copy")
def diagonal(b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    shape, source = _diagonal(x, offset, first, second)
    return b.map(shape, x.dtype, lambda i: x[source(i)])


# Writing through a view. Each is a scatter, which runs in place when the old tensor is dead.


def _write_through(b: Builder, x: Value, update: Value, shape: Sequence[Size], target: Any) -> Value:
    values = broadcast_to(b, update, shape)
    return b.scatter(x, shape, lambda i: (target(i), values[i]), unique=True)


@lowers("slice_scatter")
def slice_scatter(
    b: Builder, x: Value, update: Value, dim: int, start: Any, stop: Any, step: SizeLike
) -> Value:
    dim = axis(dim, x.rank)
    first, length = _slice_range(b, x.shape[dim], start, stop, step)
    shape = replaced(x.shape, dim, length)
    return _write_through(b, x, update, shape, lambda i: replaced(i, dim, i[dim] * step + first))


@lowers("select_scatter")
def select_scatter(b: Builder, x: Value, update: Value, dim: int, position: SizeLike) -> Value:
    dim = axis(dim, x.rank)
    at = _selected(b, position, x.shape[dim])
    return _write_through(b, x, update, replaced(x.shape, dim), lambda i: inserted(i, dim, at))


@lowers("diagonal_scatter")
def diagonal_scatter(b: Builder, x: Value, update: Value, offset: int, first: int, second: int) -> Value:
    return _write_through(b, x, update, *_diagonal(x, offset, first, second))


@lowers("slice_backward")
def slice_backward(b: Builder, grad: Value, shape: Sequence[SizeLike], *where: Any) -> Value:
    return slice_scatter(b, b.full([*map(b.extent, shape)], grad.dtype, 0), grad, *where)


@lowers("select_backward")
def select_backward(b: Builder, grad: Value, shape: Sequence[SizeLike], *where: Any) -> Value:
    return select_scatter(b, b.full([*map(b.extent, shape)], grad.dtype, 0), grad, *where)

"""Reshaping, broadcasting and the other operations on tensors that many rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import ORIGIN, Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

T = TypeVar("T")
# The IR's combination for each name that ATen gives a reduction.
COMBINES = {
    **dict.fromkeys(("add", "sum", "mean"), "add"),
    **dict.fromkeys(("multiply", "prod"), "mul"),
    "amax": "maximum",
    "amin": "minimum",
}


def axis(dim: int, rank: int) -> int:
    """A dimension counted from the front. A 0-d tensor counts as having one."""
    return dim % max(rank, 1)


def replaced(items: Sequence[T], dim: int, *new: Any) -> tuple[T, ...]:
    """`items` with the one at `dim` replaced by any number of others."""
    return (*items[:dim], *new, *items[dim + 1 :])


def inserted(items: Sequence[T], dim: int, *new: Any) -> tuple[T, ...]:
    return (*items[:dim], *new, *items[dim:])


def per_dim(setting: Any, dims: int) -> list[Any]:
    """A setting for each spatial dimension, where one alone stands for all."""
    listed = list(setting) if isinstance(setting, Sequence) else [setting]
    return listed * dims if len(listed) == 1 else listed


def window_count(
    extent: Size, kernel: SizeLike, stride: SizeLike, padding: SizeLike, dilation: SizeLike
) -> Size:
    """How many places a sliding window takes along a padded dimension."""
    return sizes.floor_div(extent + 2 * padding - dilation * (kernel - 1) - 1, stride) + 1


def is_traced_empty(traced: torch.Tensor) -> bool:
    """Whether a result is the empty tensor that ATen gives in place of one that it does not compute."""
    return isinstance(traced.numel(), int) and traced.numel() == 0


def reshape(b: Builder, x: Value, shape: Sequence[SizeLike]) -> Value:
    """`x` in another shape with as many elements, which the caller has made sure of."""
    extents = tuple(map(sizes.size, shape))

    def element(indices: Indices) -> Expr:
        source: list[Expr] = []
        for old, new in _matching_groups(x.shape, extents):
            source += positions.unravel(positions.ravel(indices[new], extents[new]), x.shape[old])
        return x[source]

    return b.map(extents, x.dtype, element)


def _matching_groups(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Cuts two shapes into runs with equal products, so that each run is reshaped alone."""
    if 0 in old or 0 in new:
        return [(slice(0, len(old)), slice(0, len(new)))]
    for i in range(1, len(old)):
        for j in range(1, len(new)):
            if sizes.product(old[:i]) == sizes.product(new[:j]):
                rest = _matching_groups(old[i:], new[j:])
                shifted = [(slice(a.start + i, a.stop + i), slice(c.start + j, c.stop + j)) for a, c in rest]
                return [(slice(0, i), slice(0, j)), *shifted]
    return [(slice(0, len(old)), slice(0, len(new)))]


def flatten(b: Builder, x: Value) -> Value:
    return reshape(b, x, [x.numel])


def at_least_1d(b: Builder, x: Value) -> Value:
    return x if x.rank else reshape(b, x, [1])


def permute(b: Builder, x: Value, order: Sequence[int]) -> Value:
    dims = [axis(dim, x.rank) for dim in order]
    shape = [x.shape[dim] for dim in dims]
    return b.map(shape, x.dtype, lambda i: x[[i[dims.index(dim)] for dim in range(x.rank)]])


def converted(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    return b.map(x.shape, dtype, lambda i: x[i])


def as_traced(b: Builder, results: Sequence[Value]) -> list[Value | None]:
    """The results that were asked for, in their traced dtypes."""
    pairs = zip(results, ir.leaves(b.traced), strict=True)
    return [None if traced is None else converted(b, result, traced.dtype) for result, traced in pairs]


def broadcast_shape(b: Builder, *shapes: Sequence[Size]) -> tuple[Size, ...]:
    """The shape that these broadcast to. Sizes that may differ are compared at run time."""
    rank = max(map(len, shapes), default=0)
    result = [sizes.ONE] * rank
    for shape in shapes:
        for dim, extent in enumerate(shape, rank - len(shape)):
            result[dim] = _broadcast_extent(b, result[dim], extent)
    return tuple(result)


def _broadcast_extent(b: Builder, first: Size, second: Size) -> Size:
    if first in (1, second) or second == 1:
        return second if first == 1 else first
    first_is_one, second_is_one = scalar.eq(first, 1), scalar.eq(second, 1)
    message = "sizes {} and {} do not broadcast: they must be equal, or one of them 1"
    b.check(scalar.eq(first, second) | first_is_one | second_is_one, message, first, second)
    for extent in (first, second):
        if extent == 0 or sizes.at_most(2, extent):
            return extent
    return b.define(scalar.where(first_is_one, second, first), lower=0)


def broadcast_element(x: Any, indices: Indices, shape: Sequence[Size]) -> Expr:
    """The element of a tensor or a number that lands at `indices` when it is broadcast to `shape`."""
    if not isinstance(x, Value):
        return scalar.lift(x)
    skipped = len(shape) - x.rank
    source = []
    for index, own, extent in zip(indices[skipped:], x.shape, shape[skipped:], strict=True):
        # A size that is either the whole extent or 1 steps by 1 or by 0.
        step = sizes.ONE if own == extent else sizes.clamp(own - 1, 0, 1)
        source.append(ORIGIN if extent == 1 else index * step)
    return x[source]


def check_broadcasts_to(b: Builder, x: Value, shape: Sequence[Size]) -> None:
    for own, extent in zip(reversed(x.shape), reversed(shape), strict=False):
        message = "a dimension of size {} cannot be broadcast to size {}"
        b.check(scalar.eq(own, extent) | scalar.eq(own, 1), message, own, extent)


def broadcast_to(b: Builder, x: Value, shape: Sequence[Size], dtype: torch.dtype | None = None) -> Value:
    surplus = max(x.rank - len(shape), 0)  # Assignment allows leading dimensions of 1.
    for extent in x.shape[:surplus]:
        b.check_equal(extent, 1, "a dimension of size {} cannot be broadcast to size {}")
    source = b.map(x.shape[surplus:], x.dtype, lambda i: x[(*[0] * surplus, *i)])
    check_broadcasts_to(b, source, shape)
    return b.map(shape, dtype or x.dtype, lambda i: broadcast_element(source, i, shape))


def check_all(b: Builder, x: Value, test: Any, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raises at run time unless `test(element)` holds for every element of `x`."""
    flat = flatten(b, x)
    holds = b.map((), torch.bool, lambda _: scalar.reduce("minimum", x.numel, lambda k: test(flat[k])))
    b.check(holds[()], message, error=error)


def check_allocatable(b: Builder, shape: Sequence[Size], dtype: torch.dtype) -> None:
    """Refuses a size from data that no machine could hold, even where fusion would never store it."""
    symbols = set().union(*(extent.free_symbols for extent in shape))
    if any(symbol.upper is None and symbol.location is not None for symbol in symbols):
        total = scalar.const(dtype.itemsize, torch.float64)
        for extent in shape:
            total = total * extent
        b.check(total < float(1 << 46), "cannot allocate a tensor this large")

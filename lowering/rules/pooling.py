"""Maximum and average pooling, with sliding or adaptive windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, per_dim, reshape
from latebind.lowering.rules.windows import Window, Windows
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

Divisor = Callable[[Indices], Any]


def _sliding_window(
    b: Builder, extent: Size, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> Window:
    room = extent + 2 * padding - dilation * (kernel - 1) - 1
    results = sizes.floor_div(room, stride) + 1
    if ceil_mode:  # The last window may hang over the end, but must start before the padding there.
        results = sizes.minimum(sizes.ceil_div(room, stride) + 1, sizes.ceil_div(extent + padding, stride))
    b.check(scalar.lift(results) > 0, "a size of {} is too small for this pooling window", extent)

    def position(i: Expr, k: Expr) -> Expr:
        return i * stride + k * dilation - padding

    def exists(i: Expr, k: Expr) -> Expr:
        ends_inside = TRUE if padding == 0 and not ceil_mode else position(i, k) < extent
        return (position(i, k) >= 0) & ends_inside

    return Window(b.extent(results), sizes.size(kernel), position, exists)


def _sliding(
    b: Builder, x: Value, dims: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Windows:
    _check_not_empty(b, x.shape[-dims - 1 :])
    settings = (
        per_dim(setting, dims) for setting in (kernel, stride or kernel, padding, dilation, ceil_mode)
    )
    return Windows([_sliding_window(b, *each) for each in zip(x.shape[-dims:], *settings, strict=True)])


def _adaptive_ends(i: Expr, extent: Size, results: Size) -> tuple[Expr, Expr]:
    return positions.quotient(i * extent, results), positions.quotient(
        (i + 1) * extent + results - 1, results
    )


def _adaptive_window(extent: Size, results: Size) -> Window:
    if (length := sizes.exact_quotient(extent, results)) is not None:
        return Window(results, length, lambda i, k: i * length + k, lambda i, k: TRUE)

    def position(i: Expr, k: Expr) -> Expr:
        return _adaptive_ends(i, extent, results)[0] + k

    longest = sizes.minimum(sizes.floor_div(extent, results) + 2, extent)
    return Window(
        results, longest, position, lambda i, k: position(i, k) < _adaptive_ends(i, extent, results)[1]
    )


def _adaptive(x: Value, results: Sequence[Size]) -> Windows:
    return Windows([_adaptive_window(*pair) for pair in zip(x.shape[-len(results) :], results, strict=True)])


def _check_not_empty(b: Builder, extents: Sequence[Size]) -> None:
    b.check(scalar.lift(sizes.product(extents)) > 0, "pooling needs its images not to be empty")


def _maxima(b: Builder, x: Value, windows: Windows) -> list[Value]:
    """The maxima, and their positions within each image: the first of equals, or the last NaN."""
    dims = len(windows.each)
    lowest = dtypes.lowest(x.dtype)  # Dilation can make a window miss the image altogether.

    def largest(i: Indices) -> Expr:
        top = windows.reduce("maximum", i, lambda at, _: x[at])
        return top if x.dtype.is_floating_point else scalar.maximum(top, lowest)

    best = b.map(windows.shape(x), x.dtype, largest)

    def place(i: Indices) -> Expr:
        def rank(at: Indices, _: Indices) -> Expr:
            position = positions.ravel(at[-dims:], x.shape[-dims:])
            found = scalar.where(scalar.eq(x[at], best[i]), position, dtypes.highest(torch.int64))
            return scalar.where(scalar.ne(x[at], x[at]), -1 - position, found)

        least = windows.reduce("minimum", i, rank)
        return scalar.maximum(least, -1 - least)

    return [best, b.map(best.shape, torch.int64, place)]


def _maxima_backward(b: Builder, grad: Value, x: Value, places: Value, dims: int) -> Value:
    area = sizes.product(x.shape[-dims:])
    summed = b.scatter(
        b.full([*x.shape[:-dims], area], dtypes.computed(x.dtype), 0),
        grad.shape,
        lambda i: ((*i[:-dims], b.index(places[i], area, False, RuntimeError)), grad[i]),
        "add",
    )
    return converted(b, reshape(b, summed, x.shape), x.dtype)


def _divided(total: Expr, divisor: Any) -> Expr:
    divide = "div" if total.dtype.is_floating_point else "trunc_div"
    return scalar.apply(divide, total, scalar.cast(divisor, total.dtype))


def _averages(b: Builder, x: Value, windows: Windows, divisor: Divisor) -> Value:
    return b.map(
        windows.shape(x),
        x.dtype,
        lambda i: _divided(windows.reduce("add", i, lambda at, _: x[at]), divisor(i)),
    )


def _averages_backward(b: Builder, grad: Value, x: Value, windows: Windows, divisor: Divisor) -> Value:
    return windows.spread(b, grad, x.shape, lambda i, _: _divided(grad[i], divisor(i)))


def _sliding_average(b: Builder, x: Value, dims: int, *settings: Any) -> tuple[Windows, Divisor]:
    kernel, stride, padding, ceil_mode, counts_padding, given_divisor = settings
    windows = _sliding(b, x, dims, kernel, stride, padding, 1, ceil_mode)
    if dims == 3:
        for extent, window in zip(x.shape[-dims:], windows.each, strict=True):
            b.check(scalar.lift(extent) >= window.taps, "a size of {} is smaller than the window", extent)

    def length(window: Window, i: Expr, extent: Size, pad: int) -> Any:
        if not ceil_mode and (counts_padding or pad == 0):
            return window.taps
        start, margin = window.position(i, scalar.lift(0)), pad if counts_padding else 0
        return scalar.minimum(start + window.taps, extent + margin) - scalar.maximum(start, -margin)

    def divisor(i: Indices) -> Any:
        return given_divisor or math.prod(
            scalar.lift(length(*each))
            for each in zip(windows.each, i[-dims:], x.shape[-dims:], per_dim(padding, dims), strict=True)
        )

    return windows, divisor


def _adaptive_average(x: Value, results: Sequence[Size]) -> tuple[Windows, Divisor]:
    dims = len(results)

    def divisor(i: Indices) -> Any:
        ends = map(_adaptive_ends, i[-dims:], x.shape[-dims:], results)
        return math.prod(stop - start for start, stop in ends)

    return _adaptive(x, results), divisor


def _register(dims: int) -> None:
    def adaptive_results(b: Builder, x: Value, results: Sequence[SizeLike]) -> list[Size]:
        _check_not_empty(b, x.shape[-dims:])
        return [b.extent(extent) for extent in per_dim(results, dims)]

    @lowers(f"max_pool{dims}d_with_indices")
    def max_pool(b: Builder, x: Value, *settings: Any) -> list[Value]:
        return _maxima(b, x, _sliding(b, x, dims, *settings))

    @lowers(f"adaptive_max_pool{dims}d")
    def adaptive_max_pool(b: Builder, x: Value, results: Sequence[SizeLike]) -> list[Value]:
        return _maxima(b, x, _adaptive(x, adaptive_results(b, x, results)))

    @lowers(f"max_pool{dims}d_with_indices_backward adaptive_max_pool{dims}d_backward")
    def max_pool_backward(b: Builder, grad: Value, x: Value, *rest: Any) -> Value:
        return _maxima_backward(b, grad, x, rest[-1], dims)

    @lowers(f"avg_pool{dims}d")
    def average_pool(b: Builder, x: Value, *settings: Any) -> Value:
        return _averages(b, x, *_sliding_average(b, x, dims, *settings))

    @lowers(f"avg_pool{dims}d_backward")
    def average_pool_backward(b: Builder, grad: Value, x: Value, *settings: Any) -> Value:
        return _averages_backward(b, grad, x, *_sliding_average(b, x, dims, *settings))

    @lowers(f"_adaptive_avg_pool{dims}d")
    def adaptive_average_pool(b: Builder, x: Value, results: Sequence[SizeLike]) -> Value:
        return _averages(b, x, *_adaptive_average(x, adaptive_results(b, x, results)))

    @lowers(f"_adaptive_avg_pool{dims}d_backward")
    def adaptive_average_pool_backward(b: Builder, grad: Value, x: Value) -> Value:
        return _averages_backward(b, grad, x, *_adaptive_average(x, grad.shape[-dims:]))


_register(2)
_register(3)

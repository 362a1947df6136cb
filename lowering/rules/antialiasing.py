"""Resizing with antialiasing, one dimension after the other. Other resizing arrives as gathers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted
from latebind.lowering.rules.windows import Window, Windows
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr
from latebind.lowering.tensor_ir.scalar import apply, cast, maximum, minimum, where
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Filter:
    radius: int
    weight: Callable[[Expr], Expr]  # at a distance


def _cubic(d: Expr) -> Expr:
    return where(d < 1, (1.5 * d - 2.5) * d * d + 1, where(d < 2, (((d - 5) * d + 8) * d - 4) * -0.5, 0))


_FILTERS = {"bilinear": _Filter(1, lambda d: maximum(1 - d, 0)), "bicubic": _Filter(2, _cubic)}


def _step(old: Size, new: Size, aligned: bool, factor: Any, dtype: torch.dtype) -> Expr:
    """The distance between neighbouring results, in pixels of the source."""
    if aligned:
        step = where(scalar.lift(new) > 1, cast(old - 1, dtype) / (new - 1), 0)
    else:
        step = cast(old, dtype) / new if factor is None else cast(1 / scalar.lift(factor), dtype)
    return where(scalar.eq(old, new), 1, step)


def _weighted_window(b: Builder, kind: _Filter, old: Size, new: Size, step: Expr) -> tuple[Window, Value]:
    """The window along one dimension, and its weights as [results, taps]."""
    dtype, stretch = step.dtype, maximum(step, 1)
    reach = stretch * kind.radius
    taps = b.define(minimum(cast(apply("ceil", reach), torch.int64) * 2 + 1, old), lower=0)

    def centre(i: Expr) -> Expr:
        return step * (cast(i, dtype) + 0.5)

    first = b.map([new], torch.int64, lambda i: maximum(cast(centre(i[0]) - reach + 0.5, torch.int64), 0))
    last = b.map([new], torch.int64, lambda i: minimum(cast(centre(i[0]) + reach + 0.5, torch.int64), old))
    window = Window(new, taps, lambda i, k: first[i] + k, lambda i, k: first[i] + k < last[i])

    def raw(i: Expr, k: Expr) -> Expr:
        distance = apply("abs", cast(window.position(i, k), dtype) - centre(i) + 0.5) / stretch
        return where(window.exists(i, k), kind.weight(distance), 0)

    totals = b.map([new], dtype, lambda i: scalar.reduce("add", taps, lambda k: raw(i[0], k)))
    return window, b.copy(
        b.map([new, taps], dtype, lambda i: raw(*i) / where(scalar.eq(totals[i[0]], 0), 1, totals[i[0]]))
    )


@dataclass(frozen=True)
class _Pass:
    """Resizes the dimension `len(windows.each)` from the end."""

    windows: Windows
    weights: Value

    def weight(self, result: Indices, taps: Indices) -> Expr:
        return self.weights[result[-len(taps)], taps[0]]

    def forward(self, b: Builder, x: Value) -> Value:
        def element(i: Indices) -> Expr:
            return self.windows.reduce("add", i, lambda at, taps: x[at] * self.weight(i, taps))

        return b.map(self.windows.shape(x), self.weights.dtype, element)

    def backward(self, b: Builder, grad: Value, shape: Sequence[Size]) -> Value:
        return self.windows.spread(b, grad, shape, lambda i, taps: grad[i] * self.weight(i, taps))


def _passes(
    b: Builder, kind: _Filter, old: Sequence[Size], new: Sequence[Size], aligned: bool, *factors: Any
) -> tuple[_Pass, _Pass]:
    """Along the width, and then along the height."""
    if not b.dtype.is_floating_point:
        raise Unsupported("it resizes integers, in fixed-point arithmetic")
    b.check(scalar.lift(sizes.product([*old, *new])) > 0, "cannot resize from or to an empty image")
    (rows, by_row), (columns, by_column) = (
        _weighted_window(
            b, kind, before, after, _step(before, after, aligned, factor, dtypes.computed(b.dtype))
        )
        for before, after, factor in zip(old, new, factors, strict=True)
    )
    unchanged = Window(new[1], sizes.ONE, lambda i, _: i, lambda *_: TRUE)
    return _Pass(Windows([columns]), by_column), _Pass(Windows([rows, unchanged]), by_row)


def _register(name: str, kind: _Filter) -> None:
    @lowers(f"_upsample_{name}2d_aa")
    def resize(b: Builder, x: Value, size: Sequence[SizeLike], *settings: Any) -> Value:
        across, down = _passes(b, kind, x.shape[2:], [*map(b.extent, size)], *settings)
        return converted(b, down.forward(b, across.forward(b, x)), x.dtype)

    @lowers(f"_upsample_{name}2d_aa_backward")
    def resize_backward(
        b: Builder, grad: Value, _size: Any, given: Sequence[SizeLike], *settings: Any
    ) -> Value:
        shape = [*map(b.extent, given)]
        across, down = _passes(b, kind, shape[2:], grad.shape[2:], *settings)
        halfway = down.backward(b, converted(b, grad, down.weights.dtype), [*shape[:3], grad.shape[3]])
        return converted(b, across.backward(b, halfway, shape), grad.dtype)


for _name, _kind in _FILTERS.items():
    _register(_name, _kind)

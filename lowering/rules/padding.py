"""Padding with a constant, a reflection or the edge. A negative amount crops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted
from latebind.lowering.rules.checked_numbers import check_converts
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


def _amounts(x: Value, padding: Sequence[SizeLike]) -> list[tuple[Size, SizeLike, SizeLike]]:
    """For each dimension: its size, and the padding before and after it."""
    amounts = [*padding, *[0] * (2 * x.rank - len(padding))]
    return list(zip(x.shape, amounts[-2::-2], amounts[::-2], strict=True))


@lowers("constant_pad_nd")
def constant_pad(b: Builder, x: Value, padding: Sequence[SizeLike], fill: Any) -> Value:
    amounts, shape = _amounts(x, padding), []
    only_crops = functools.reduce(operator.and_, (scalar.lift(amount) <= 0 for amount in padding), TRUE)
    check_converts(b, fill, x.dtype, unless=only_crops)
    for extent, left, right in amounts:
        kept = extent + sizes.minimum(left, 0) + sizes.minimum(right, 0)
        b.check(scalar.lift(kept) >= 0, "negative padding removes more than the size {}", extent)
        shape.append(b.extent(extent + left + right))

    def element(i: Indices) -> Expr:
        source = [index - left for index, (_, left, _) in zip(i, amounts, strict=True)]
        inside: Expr = TRUE
        for position, (extent, left, right) in zip(source, amounts, strict=True):
            inside &= (TRUE if left == 0 else position >= 0) & (TRUE if right == 0 else position < extent)
        return scalar.guard(inside, x[source], scalar.cast(fill, x.dtype))

    return b.map(shape, x.dtype, element)


def _reflected(position: Expr, extent: Size) -> Expr:
    mirrored = scalar.maximum(position, -position)
    return scalar.minimum(mirrored, 2 * (extent - 1) - mirrored)


def _clamped(position: Expr, extent: Size) -> Expr:
    return scalar.minimum(scalar.maximum(position, 0), extent - 1)


def _register(mode: str, fold_back: Callable[[Expr, Size], Expr]) -> None:
    def source(x: Value, padding: Sequence[SizeLike], i: Indices) -> list[Expr]:
        return [
            index if left == right == 0 else fold_back(index - left, extent)
            for index, (extent, left, right) in zip(i, _amounts(x, padding), strict=True)
        ]

    @lowers(f"{mode}_pad1d {mode}_pad2d {mode}_pad3d")
    def pad(b: Builder, x: Value, padding: Sequence[SizeLike]) -> Value:
        amounts, dims = _amounts(x, padding), len(padding) // 2
        nonempty = scalar.lift(sizes.product(x.shape[-dims - 1 :])) > 0
        b.check(nonempty, f"{mode} padding needs every dimension but the batch not to be empty")
        some_left: Expr = ~TRUE
        for extent, left, right in amounts[-dims:]:
            some_left |= scalar.lift(extent + left + right) > 0
            if mode == "reflection":
                widest = sizes.maximum(left, right)
                b.check(scalar.lift(widest) < extent, "cannot reflect {} of {} elements", widest, extent)
        b.check(some_left, "negative padding removes every element")
        shape = [b.extent(sum(parts)) for parts in amounts]
        return b.map(shape, x.dtype, lambda i: x[source(x, padding, i)])

    @lowers(f"{mode}_pad1d_backward {mode}_pad2d_backward {mode}_pad3d_backward")
    def pad_backward(b: Builder, grad: Value, x: Value, padding: Sequence[SizeLike]) -> Value:
        zeros = b.full(x.shape, dtypes.computed(x.dtype), 0)
        summed = b.scatter(zeros, grad.shape, lambda i: (source(x, padding, i), grad[i]), "add")
        return converted(b, summed, x.dtype)


_register("reflection", _reflected)
_register("replication", _clamped)

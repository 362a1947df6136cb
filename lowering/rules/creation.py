"""Tensors made from sizes and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import check_allocatable
from latebind.lowering.rules.checked_numbers import check_converts
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import SizeLike
from latebind.lowering.tensor_ir.values import Value


@lowers("full")
def full(b: Builder, shape: Sequence[SizeLike], fill: Any, *_: Any) -> Value:
    extents = [b.extent(extent) for extent in shape]
    check_allocatable(b, extents, b.dtype)
    if isinstance(fill, Value):
        return b.full(extents, b.dtype, fill[()])
    # ATen lets a single half-precision element overflow to infinity.
    is_half = b.dtype in (torch.float16, torch.bfloat16)
    check_converts(b, fill, b.dtype, unless=scalar.eq(sizes.product(extents), 1) & is_half)
    return b.full(extents, b.dtype, fill)


lowers("zeros _efficientzerotensor empty.memory_format empty_strided empty_permuted")(
    lambda b, shape, *_: full(b, shape, 0)
)
lowers("ones")(lambda b, shape, *_: full(b, shape, 1))
lowers("new_zeros new_empty new_empty_strided")(lambda b, _x, shape, *_: full(b, shape, 0))
lowers("new_ones")(lambda b, _x, shape, *_: full(b, shape, 1))
lowers("new_full")(lambda b, _x, shape, fill, *_: full(b, shape, fill))
lowers("zeros_like empty_like zero")(lambda b, x, *_: b.full(x.shape, b.dtype, 0))
lowers("ones_like")(lambda b, x, *_: b.full(x.shape, b.dtype, 1))
lowers("full_like fill.Scalar fill.Tensor")(lambda b, x, fill, *_: full(b, x.shape, fill))


@lowers("scalar_tensor")
def scalar_tensor(b: Builder, fill: Any, *_: Any) -> Value:
    if (
        isinstance(fill, Expr) and b.dtype.is_floating_point
    ):  # `torch.tensor(v)` is traced so, and never raises.
        return b.full((), b.dtype, fill)
    return full(b, (), fill)


@lowers("arange.start_step")
def arange(b: Builder, start: Any, stop: Any, step: Any, *_: Any) -> Value:
    exact = all(scalar.lift(number).dtype == torch.int64 for number in (start, stop, step))
    first, last, stride = (
        scalar.cast(n, torch.int64 if exact else torch.float64) for n in (start, stop, step)
    )
    ordered = ((stride > 0) & (first <= last)) | ((stride < 0) & (first >= last))
    b.check(ordered, "arange needs a step that is not zero and leads from its start to its end")
    if exact and sizes.at_most(1, step):
        length = sizes.ceil_div(stop - start, step)
    elif exact:
        length = b.define(-scalar.apply("floor_div", first - last, stride))
    else:
        length = b.define(scalar.apply("ceil", (last - first) / stride))
    shape = [b.extent(length)]
    check_allocatable(b, shape, b.dtype)
    if not exact and dtypes.is_integer(b.dtype):
        first, stride = scalar.cast(first, torch.int64), scalar.cast(stride, torch.int64)
    return b.map(shape, b.dtype, lambda i: first + scalar.cast(i[0], first.dtype) * stride)


lowers("arange")(lambda b, stop, *_: arange(b, 0, stop, 1))
lowers("arange.start")(lambda b, start, stop, *_: arange(b, start, stop, 1))
lowers("prims::iota")(lambda b, length, start, step, *_: arange(b, start, start + length * step, step))


@lowers("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(b: Builder, start: Any, end: Any, steps: SizeLike, *_: Any) -> Value:
    """ATen rounds the ends to the result's dtype, and counts from the nearer one, so both are exact."""
    wide = torch.float64 if dtypes.is_integer(b.dtype) else dtypes.computed(b.dtype)
    count = b.extent(steps)
    check_allocatable(b, [count], b.dtype)
    first, last = (
        scalar.cast(scalar.cast(x[()] if isinstance(x, Value) else x, b.dtype), wide) for x in (start, end)
    )
    step = (last - first) / scalar.cast(sizes.maximum(count - 1, 1), wide)

    def element(i: Indices) -> Expr:
        early, late = (
            first + step * scalar.cast(i[0], wide),
            last - step * scalar.cast(count - 1 - i[0], wide),
        )
        return scalar.where(i[0] < sizes.maximum(sizes.floor_div(count, 2), 1), early, late)

    return b.map([count], b.dtype, element)


@lowers("eye.m")
def eye(b: Builder, rows: SizeLike, columns: SizeLike, *_: Any) -> Value:
    return b.map([b.extent(rows), b.extent(columns)], b.dtype, lambda i: scalar.eq(*i))


lowers("eye")(lambda b, rows, *_: eye(b, rows, rows))

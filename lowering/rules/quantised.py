"""PT2E's quantise and dequantise operators, as maps that round where eager rounds.

`passes/quantised.py` finds the matrix products and convolutions between them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    axis,
    broadcast_element,
    broadcast_shape,
    converted,
    flatten,
)
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, cast, maximum, minimum, where
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

f32, f64 = torch.float32, torch.float64


def _decomposed(names: str) -> Callable[[Any], Any]:
    return lowers(" ".join(f"quantized_decomposed::{name}" for name in names.split()))


@dataclass(frozen=True)
class _Element:
    """An element with its tensor's dtype, so that arithmetic promotes and rounds as on tensors."""

    value: Expr
    dtype: torch.dtype

    def combine(self, function: str, other: _Element) -> _Element:
        dtype = torch.promote_types(self.dtype, other.dtype)
        return _Element(
            cast(apply(function, cast(self.value, dtype), cast(other.value, dtype)), dtype), dtype
        )

    def reciprocal(self) -> _Element:
        dtype = self.dtype if self.dtype.is_floating_point else f32
        return _Element(cast(1 / cast(self.value, dtype), dtype), dtype)

    def rounded(self) -> _Element:
        return _Element(apply("round", self.value), self.dtype)


# A scale or a zero point, for the element at these indices.
_Parameter = Callable[[Indices], _Element]


def _clamp(x: Expr, low: ExprLike, high: ExprLike) -> Expr:
    return minimum(maximum(x, cast(low, x.dtype)), cast(high, x.dtype))


def _check_range(low: Any, high: Any, dtype: torch.dtype) -> None:
    if not dtypes.is_integer(dtype):
        raise Unsupported(f"it quantises to {dtypes.name(dtype)}")
    if isinstance(low, int) and (low < dtypes.lowest(dtype) or high > dtypes.highest(dtype)):
        raise Unsupported(f"its range does not fit {dtypes.name(dtype)}")


def _number(b: Builder, given: Any) -> Expr:
    if not isinstance(given, Value):
        return scalar.lift(given)
    b.check_equal(given.numel, 1, "a quantisation parameter has {} elements, but must have {}")
    return given[[0] * given.rank]


def _listed(b: Builder, values: Value, count: Size, position: Callable[[Indices], Expr]) -> _Parameter:
    """One of `count` parameters, or a single one for all."""
    flat = flatten(b, values)
    if flat.shape[0] == 1:
        return lambda _: _Element(flat[0], flat.dtype)
    b.check_equal(flat.shape[0], count, "there are {} scales or zero points, but the tensor needs {}")
    return lambda i: _Element(flat[position(i)], flat.dtype)


def _per_channel(b: Builder, values: Value, x: Value, dim: int) -> _Parameter:
    dim = axis(dim, x.rank)
    return _listed(b, values, x.shape[dim], lambda i: i[dim])


def _per_group(b: Builder, values: Value, x: Value, scales: Value, group: int) -> _Parameter:
    if x.rank != 2 or not x.shape[1].is_Integer or group <= 1:
        raise Unsupported("its groups do not divide the rows of a matrix of known width")
    width = int(x.shape[1])
    group = width if group > width and scales.shape[-1] == 1 else group
    if group == 0 or width % group:
        raise Unsupported("its groups do not divide the rows of a matrix of known width")
    groups = width // group
    count = sizes.size(x.shape[0] * groups)
    return _listed(b, values, count, lambda i: i[0] * groups + positions.quotient(i[1], group))


def _broadcast(values: Value, shape: tuple[Size, ...]) -> _Parameter:
    return lambda i: _Element(broadcast_element(values, i, shape), values.dtype)


def _restored(x: _Element, scale: _Element, zero: _Element | None) -> Expr:
    return (x if zero is None else x.combine("sub", zero)).combine("mul", scale).value


def _dequantised(b: Builder, x: Value, scale: _Parameter, zero: _Parameter | None) -> Value:
    def element(i: Indices) -> Expr:
        return _restored(_Element(x[i], x.dtype), scale(i), None if zero is None else zero(i))

    return b.map(x.shape, b.dtype, element)


def _shifted_then_rounded(x: _Element, scale: _Element, zero: _Element) -> Expr:
    return x.combine("mul", scale.reciprocal()).combine("add", zero).rounded().value


# Quantising


@_decomposed("quantize_per_tensor quantize_per_tensor.tensor quantize_per_tensor.tensor2")
def quantise(b: Builder, x: Value, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Value:
    _check_range(low, high, dtype)
    step = cast(_number(b, scale), f64)
    inverse, shift = cast(1 / step, f32), cast(_number(b, zero), f32)
    if isinstance(scale, Value):
        inverse = b.full((), f32, inverse)[()]
    else:
        b.check(scalar.ne(step, 0.0), "cannot quantise with a scale of 0", error=ZeroDivisionError)
    bounds = _number(b, low), _number(b, high)
    return b.map(x.shape, dtype, lambda i: _clamp(apply("round", cast(x[i], f32) * inverse) + shift, *bounds))


@_decomposed("quantize_per_channel")
def quantise_channels(
    b: Builder, x: Value, scales: Value, zeros: Value, dim: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    _check_range(low, high, dtype)
    scale, zero = (_per_channel(b, each, x, dim) for each in (scales, zeros))

    def element(i: Indices) -> Expr:
        steps = _Element(x[i], f32).combine("mul", scale(i).reciprocal()).rounded()
        return _clamp(steps.combine("add", zero(i)).value, low, high)

    return b.map(x.shape, dtype, element)


@_decomposed("quantize_per_token")
def quantise_tokens(
    b: Builder, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: torch.dtype
) -> Value:
    _check_range(low, high, dtype)
    shape = broadcast_shape(b, x.shape, scales.shape, zeros.shape)
    parts = [_broadcast(each, shape) for each in (x, scales, zeros)]
    return b.map(shape, dtype, lambda i: _clamp(_shifted_then_rounded(*(p(i) for p in parts)), low, high))


@_decomposed("quantize_per_channel_group")
def quantise_groups(
    b: Builder, x: Value, scales: Value, zeros: Value, low: int, high: int, dtype: torch.dtype, group: int
) -> Value:
    parts = [_broadcast(x, x.shape), *(_per_group(b, each, x, scales, group) for each in (scales, zeros))]

    def element(i: Indices) -> Expr:
        quantised = _clamp(_shifted_then_rounded(*(p(i) for p in parts)), low, high)
        return scalar.require(~apply("isnan", x[i]), quantised, b.failure("cannot quantise NaN"))

    return b.map(x.shape, dtype, element)


# Dequantising


@_decomposed("dequantize_per_tensor dequantize_per_tensor.tensor dequantize_per_tensor.tensor2")
def dequantise(b: Builder, x: Value, scale: Any, zero: Any, *_: Any) -> Value:
    dtype = b.dtype
    step, shift = (cast(_number(b, each), dtypes.computed(dtype)) for each in (scale, zero))
    return b.map(x.shape, dtype, lambda i: cast(cast(x[i], dtype) - shift, dtype) * step)


@_decomposed("dequantize_per_channel")
def dequantise_channels(b: Builder, x: Value, scales: Value, zeros: Value | None, dim: int, *_: Any) -> Value:
    scale = _per_channel(b, scales, x, dim)
    zero = None if zeros is None else _per_channel(b, zeros, x, dim)
    return _dequantised(b, x, scale, zero)


@_decomposed("dequantize_per_token")
def dequantise_tokens(b: Builder, x: Value, scales: Value, zeros: Value, *_: Any) -> Value:
    shape = broadcast_shape(b, x.shape, scales.shape, zeros.shape)
    parts = [_broadcast(each, shape) for each in (x, scales, zeros)]
    return b.map(shape, b.dtype, lambda i: _restored(*(part(i) for part in parts)))


@_decomposed("dequantize_per_channel_group")
def dequantise_groups(b: Builder, x: Value, scales: Value, zeros: Value | None, *settings: Any) -> Value:
    *_, group, _ = settings
    scale = _per_group(b, scales, x, scales, group)
    zero = None if zeros is None else _per_group(b, zeros, x, scales, group)
    return _dequantised(b, x, scale, zero)


@_decomposed("convert_element_type.no_fuse")
def convert(b: Builder, x: Value, dtype: torch.dtype) -> Value:
    return converted(b, x, dtype)


# Choosing parameters from the data


def _range_with_zero(count: Size, element: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
    """Of no elements it is [0, 0], so that a filter may keep no rows. Eager raises there."""
    return (
        minimum(scalar.reduce("minimum", count, element), 0),
        maximum(scalar.reduce("maximum", count, element), 0),
    )


def _whole_range(b: Builder, x: Value) -> tuple[Expr, Expr]:
    flat = flatten(b, x)
    least, greatest = (b.full((), x.dtype, end) for end in _range_with_zero(x.numel, lambda k: flat[k]))
    return least[()], greatest[()]


@_decomposed("choose_qparams.tensor")
def choose(b: Builder, x: Value, low: int, high: int, eps: float, _: torch.dtype) -> list[Value]:
    least, greatest = _whole_range(b, x)
    scale = maximum(cast(cast(greatest - least, x.dtype) / float(high - low), x.dtype), eps)
    zero = _clamp(low - cast(apply("round", least / scale), torch.int32), low, high)
    return [b.full([1], f64, scale), b.full([1], torch.int64, zero)]


@_decomposed("choose_qparams_symmetric.tensor")
def choose_symmetric(
    b: Builder, x: Value, low: int, high: int, eps: float, dtype: torch.dtype
) -> list[Value]:
    least, greatest = _whole_range(b, x)
    scale = maximum(cast(maximum(-least, greatest) / ((high - low) / 2), x.dtype), eps)
    return [b.full([1], f64, scale), b.full([1], torch.int64, 128 if dtype == torch.uint8 else 0)]


def _token_ranges(b: Builder, x: Value) -> list[Value]:
    b.check(scalar.lift(x.shape[-1]) > 0, "cannot choose a scale for tokens of no elements", error=IndexError)

    def ends(i: Indices) -> tuple[Expr, Expr]:
        return _range_with_zero(x.shape[-1], lambda k: x[(*i[:-1], k)])

    shape = (*x.shape[:-1], 1)
    return [b.map(shape, x.dtype, lambda i: ends(i)[0]), b.map(shape, x.dtype, lambda i: ends(i)[1])]


@_decomposed("choose_qparams_per_token")
def choose_for_tokens(b: Builder, x: Value, dtype: torch.dtype) -> list[Value]:
    if dtype != torch.int8:
        raise Unsupported("it chooses scales for another dtype than int8")
    least, greatest = _token_ranges(b, x)
    wide = f32 if x.dtype == torch.float16 else x.dtype
    floor = cast(1e-5, wide)
    scales = b.map(least.shape, wide, lambda i: maximum(maximum(-least[i], greatest[i]), floor) / 127)
    # Tracing gives these other dtypes than eager does.
    return [converted(b, scales, b.traced[0].dtype), b.full(least.shape, b.traced[1].dtype, 0)]


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_for_tokens_asymmetric(b: Builder, x: Value, _: torch.dtype) -> list[Value]:
    least, greatest = _token_ranges(b, x)

    def own(value: ExprLike) -> Expr:
        return cast(value, x.dtype)

    def scale(i: Indices) -> Expr:
        return maximum(own(own(greatest[i] - least[i]) / 255), own(torch.finfo(f32).eps))

    def zero(i: Indices) -> Expr:
        below, above = own(least[i] / scale(i)), own(greatest[i] / scale(i))
        chosen = where(own(below - 128) + own(above + 127) > 0, own(-128 - below), own(127 - above))
        return apply("round", _clamp(chosen, -128, 127))

    return [b.map(least.shape, f64, scale), b.map(least.shape, torch.int64, zero)]

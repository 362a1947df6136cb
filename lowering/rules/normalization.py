"""Layer, group and batch normalisation, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import as_traced, reshape
from latebind.lowering.rules.reductions import Axes, moments
from latebind.lowering.tensor_ir import dtypes, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.scalar import apply, cast
from latebind.lowering.tensor_ir.sizes import SizeLike
from latebind.lowering.tensor_ir.values import Value

Element = Callable[[Indices], Expr]


def _standardise(b: Builder, x: Value, axes: Axes, eps: Any) -> tuple[Value, Value]:
    """The mean, and the reciprocal of the standard deviation."""
    centre, variance = moments(b, x, axes)
    wide = variance.dtype
    return centre, b.map(variance.shape, wide, lambda i: apply("rsqrt", variance[i] + cast(eps, wide)))


def _standardised(x: Value, axes: Axes, centre: Value, scale: Value) -> Element:
    wide = dtypes.computed(x.dtype)
    return lambda i: (x[i] - cast(centre[axes.outer(i)], wide)) * cast(scale[axes.outer(i)], wide)


def _affine(y: Expr, weight: Value | None, bias: Value | None, at: Any) -> Expr:
    y = y if weight is None else y * cast(weight[at], y.dtype)
    return y if bias is None else y + cast(bias[at], y.dtype)


def _input_gradient(b: Builder, x: Value, axes: Axes, grad: Element, unit: Element, scale: Value) -> Value:
    """Of `x`, given that of `unit`, which is `x` standardised over `axes`."""
    wide = dtypes.computed(x.dtype)
    shift = axes.average(b, wide, grad)
    stretch = axes.average(b, wide, lambda i: grad(i) * unit(i))

    def element(i: Indices) -> Expr:
        outer = axes.outer(i)
        return (grad(i) - shift[outer] - unit(i) * stretch[outer]) * cast(scale[outer], wide)

    return b.map(x.shape, x.dtype, element)


def _parameter_gradients(b: Builder, grad: Value, shared: Axes, unit: Element) -> list[Value]:
    wide = dtypes.computed(grad.dtype)
    return [shared.reduce(b, "add", wide, term) for term in (lambda i: grad[i] * unit(i), lambda i: grad[i])]


@lowers("native_layer_norm")
def layer_norm(
    b: Builder, x: Value, trailing: Sequence[SizeLike], weight: Value | None, bias: Value | None, eps: Any
) -> list[Value | None]:
    dims = len(trailing)
    for shape in (x.shape[-dims:], *(part.shape for part in (weight, bias) if part is not None)):
        for own, expected in zip(shape, trailing, strict=True):
            b.check_equal(own, expected, "layer norm got a dimension of size {}, but normalises {}")
    axes = Axes.of(x, range(-dims, 0))
    centre, scale = _standardise(b, x, axes, eps)
    unit = _standardised(x, axes, centre, scale)
    y = b.map(x.shape, x.dtype, lambda i: _affine(unit(i), weight, bias, i[-dims:]))
    return as_traced(b, [y, axes.restore(b, centre), axes.restore(b, scale)])


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder, grad: Value, x: Value, trailing: Sequence[SizeLike], *rest: Any
) -> list[Value | None]:
    dims, weight = len(trailing), rest[2]
    axes = Axes.of(x, range(-dims, 0))
    centre, scale = (reshape(b, statistic, x.shape[:-dims]) for statistic in rest[:2])
    unit = _standardised(x, axes, centre, scale)
    by_input = _input_gradient(b, x, axes, lambda i: _affine(grad[i], weight, None, i[-dims:]), unit, scale)
    return as_traced(b, [by_input, *_parameter_gradients(b, grad, Axes(x.shape, tuple(axes.kept)), unit)])


def _grouped(b: Builder, x: Value, groups: int) -> Value:
    """[N, C, ...] as [N, groups, C / groups, ...]."""
    width = b.extent(sizes.floor_div(x.shape[1], groups))
    b.check_equal(width * groups, x.shape[1], "groups of {} channels in all cannot hold {}")
    return reshape(b, x, [x.shape[0], groups, width, *x.shape[2:]])


def _check_channels(b: Builder, x: Value, *parameters: Value | None) -> None:
    for parameter in filter(None, parameters):
        b.check_equal(parameter.numel, x.shape[1], "a normalisation has {} parameters for {} channels")


@lowers("native_group_norm")
def group_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, *rest: Any
) -> list[Value | None]:
    *_, groups, eps = rest
    _check_channels(b, x, weight, bias)
    split = _grouped(b, x, groups)
    axes = Axes.of(split, range(2, split.rank))
    centre, scale = _standardise(b, split, axes, eps)
    unit = _standardised(split, axes, centre, scale)
    y = b.map(split.shape, x.dtype, lambda i: _affine(unit(i), weight, bias, i[1] * split.shape[2] + i[2]))
    return as_traced(b, [reshape(b, y, x.shape), centre, scale])


@lowers("native_group_norm_backward")
def group_norm_backward(
    b: Builder, grad: Value, x: Value, centre: Value, scale: Value, weight: Value | None, *rest: Any
) -> list[Value | None]:
    grad, split = (_grouped(b, part, rest[-2]) for part in (grad, x))
    axes = Axes.of(split, range(2, split.rank))
    unit = _standardised(split, axes, centre, scale)

    def weighted(i: Indices) -> Expr:
        return _affine(grad[i], weight, None, i[1] * split.shape[2] + i[2])

    by_input = reshape(b, _input_gradient(b, split, axes, weighted, unit, scale), x.shape)
    by_parameters = _parameter_gradients(b, grad, Axes.of(split, [0, *range(3, split.rank)]), unit)
    return as_traced(b, [by_input, *(reshape(b, part, x.shape[1:2]) for part in by_parameters)])


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_with_statistics(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, *rest: Any
) -> list[Value | None]:
    """One multiplication and one addition for each element; the rest is done once for each channel."""
    _check_channels(b, x, weight, bias, mean, variance)
    wide, channels = dtypes.computed(x.dtype), x.shape[1:2]
    eps = cast(rest[-1], wide)
    spread = b.map(channels, wide, lambda c: apply("rsqrt", cast(variance[c], wide) + eps))
    scale = b.map(channels, wide, lambda c: _affine(spread[c], weight, None, c))
    shift = b.map(channels, wide, lambda c: _affine(-cast(mean[c], wide), scale, bias, c))
    y = b.map(x.shape, x.dtype, lambda i: _affine(x[i], scale, shift, i[1]))
    # The CPU's kernel saves nothing for the backward pass.
    saved = [b.full([0], wide, 0)] * 2 if x.device.type == "cpu" else [mean, spread]
    return as_traced(b, [y, *saved])

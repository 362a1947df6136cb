"""Reductions, scans and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import axis, converted, replaced
from latebind.lowering.rules.control import counted_loop
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, cast
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

Dims = int | Sequence[int] | None


@dataclass(frozen=True)
class Axes:
    """A shape whose dimensions are split into those reduced and those kept."""

    shape: tuple[Size, ...]
    reduced: tuple[int, ...]

    @staticmethod
    def of(x: Value, dims: Dims) -> Axes:
        """None and an empty list both mean every dimension."""
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
        return Axes(x.shape, tuple(sorted({axis(dim, x.rank) for dim in listed})) if x.rank else ())

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in self.reduced]

    @property
    def count(self) -> Size:
        return sizes.product(self.shape[dim] for dim in self.reduced)

    def outer(self, indices: Sequence[Any]) -> list[Any]:
        return [indices[dim] for dim in self.kept]

    def indices(self, outer: Sequence[Expr], position: Expr) -> Indices:
        """The indices of the element at `position` among those that reduce to `outer`."""
        inner = positions.unravel(position, [self.shape[dim] for dim in self.reduced])
        by_dim = dict(zip((*self.kept, *self.reduced), (*outer, *inner), strict=True))
        return tuple(by_dim[dim] for dim in range(len(self.shape)))

    def reduce(
        self,
        b: Builder,
        combine: str,
        dtype: torch.dtype,
        element: Callable[[Indices], ExprLike],
        finish: Callable[[Expr], ExprLike] = lambda total: total,
    ) -> Value:
        """Combines `element(indices)` over the reduced dimensions, which the result leaves out."""

        def body(outer: Indices) -> ExprLike:
            return finish(scalar.reduce(combine, self.count, lambda k: element(self.indices(outer, k))))

        return b.map(self.outer(self.shape), dtype, body)

    def average(self, b: Builder, dtype: torch.dtype, element: Callable[[Indices], Expr]) -> Value:
        return self.reduce(b, "add", dtype, element, lambda summed: summed / self.count)

    def restore(self, b: Builder, result: Value, keepdim: bool = True) -> Value:
        """`result` with the reduced dimensions back as 1, if `keepdim`."""
        shape = [1 if dim in self.reduced else extent for dim, extent in enumerate(self.shape)]
        return b.map(shape, result.dtype, lambda i: result[self.outer(i)]) if keepdim else result


def _plain(combine: str) -> Callable[..., Value]:
    def rule(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, *_: Any) -> Value:
        axes = Axes.of(x, dims)
        result = axes.reduce(b, combine, b.dtype, lambda i: cast(x[i], b.dtype))
        if x.dtype == torch.bool and combine == "add":
            result.largest = axes.count
        return axes.restore(b, result, keepdim)

    return rule


total = lowers("sum.dim_IntList")(_plain("add"))
lowers("sum")(lambda b, x, _dtype: total(b, x))
product = lowers("prod.dim_int")(_plain("mul"))
lowers("prod")(lambda b, x, _dtype: product(b, x))


def _logical(combine: str) -> Callable[..., Value]:
    def rule(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        axes = Axes(x.shape, ()) if dims == [] else Axes.of(x, dims)
        return axes.restore(b, axes.reduce(b, combine, b.dtype, lambda i: cast(x[i], torch.bool)), keepdim)

    return rule


lowers("any any.dim any.dims _is_any_true")(_logical("maximum"))
lowers("all all.dim all.dims _is_all_true")(_logical("minimum"))


@lowers("count_nonzero count_nonzero.dim_IntList")
def count_nonzero(b: Builder, x: Value, dims: Dims) -> Value:
    return Axes.of(x, dims).reduce(b, "add", b.dtype, lambda i: cast(cast(x[i], torch.bool), torch.int64))


@lowers("mean.dim")
def mean(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False, *_: Any) -> Value:
    axes = Axes.of(x, dims)
    return axes.restore(b, axes.average(b, b.dtype, lambda i: cast(x[i], b.dtype)), keepdim)


lowers("mean")(lambda b, x, _dtype: mean(b, x))


def _extreme(b: Builder, x: Value, axes: Axes, combine: str, error: type[Exception]) -> Value:
    b.check(scalar.lift(axes.count) > 0, f"cannot take the {combine} of no elements", error=error)
    return axes.reduce(b, combine, x.dtype, lambda i: x[i])


def _position_of(b: Builder, x: Value, axes: Axes, best: Value) -> Value:
    """Where `best` first occurs. If it is NaN, that is the first NaN."""

    def body(outer: Indices) -> Expr:
        def position(k: Expr) -> Expr:
            element = x[axes.indices(outer, k)]
            found = scalar.eq(element, best[outer])
            if x.dtype.is_floating_point:
                found |= apply("isnan", element)
            return scalar.where(found, k, axes.count - 1)

        return scalar.reduce("minimum", axes.count, position)

    return b.map(best.shape, torch.int64, body)


def _register_extremes(name: str, combine: str) -> Callable[..., Value]:
    @lowers(f"{name} a{name}")
    def value(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        axes = Axes.of(x, dims)
        error = RuntimeError if dims is None or dims == [] else IndexError
        return axes.restore(b, _extreme(b, x, axes, combine, error), keepdim)

    @lowers(f"{name}.dim")
    def value_and_position(b: Builder, x: Value, dim: int | None, keepdim: bool) -> list[Value]:
        axes = Axes.of(x, dim)
        best = _extreme(b, x, axes, combine, IndexError)
        return [axes.restore(b, part, keepdim) for part in (best, _position_of(b, x, axes, best))]

    lowers(f"arg{name}")(lambda *args: value_and_position(*args)[1])
    return value


_largest, _smallest = _register_extremes("max", "maximum"), _register_extremes("min", "minimum")
lowers("aminmax")(lambda *args: [_smallest(*args), _largest(*args)])


def moments(b: Builder, x: Value, axes: Axes, correction: ExprLike = 0) -> tuple[Value, Value]:
    """The mean and the variance, in the dtype that `x` computes in."""
    wide = dtypes.computed(x.dtype)
    centre = axes.average(b, wide, lambda i: x[i])

    def squared_distance(i: Indices) -> Expr:
        distance = x[i] - centre[axes.outer(i)]
        return distance * distance

    freedom = scalar.maximum(cast(axes.count, wide) - cast(correction, wide), 0)
    return centre, axes.reduce(b, "add", wide, squared_distance, lambda summed: summed / freedom)


def _register_spread(name: str, finish: Callable[[Expr], Expr]) -> None:
    @lowers(f"{name}_mean.correction")
    def spread_and_mean(b: Builder, x: Value, dims: Dims, correction: Any, keepdim: bool) -> list[Value]:
        axes = Axes.of(x, dims)
        centre, variance = moments(b, x, axes, 1 if correction is None else correction)
        spread = b.map(variance.shape, x.dtype, lambda i: finish(variance[i]))
        return [axes.restore(b, part, keepdim) for part in (spread, converted(b, centre, x.dtype))]

    lowers(f"{name}.correction")(lambda *args: spread_and_mean(*args)[0])


_register_spread("var", lambda variance: variance)
_register_spread("std", lambda variance: apply("sqrt", variance))


@lowers("linalg_vector_norm")
def vector_norm(b: Builder, x: Value, order: float, dims: Dims, keepdim: bool, *_: Any) -> Value:
    axes = Axes.of(x, dims)
    if order < 0 or order == math.inf:
        b.check(scalar.lift(axes.count) > 0, "this norm is not defined for no elements")

    def power(base: Expr, exponent: float) -> Expr:
        simple = {0: cast(scalar.ne(base, 0), base.dtype), 1: base, 2: base * base, 0.5: apply("sqrt", base)}
        return simple[exponent] if exponent in simple else apply("pow", base, exponent)

    def magnitude(i: Indices) -> Expr:
        return apply("abs", cast(x[i], b.dtype))

    if math.isinf(order):
        norm = axes.reduce(b, "maximum" if order > 0 else "minimum", b.dtype, magnitude)
    else:
        root = 1 / order if order else 1
        norm = axes.reduce(b, "add", b.dtype, lambda i: power(magnitude(i), order), lambda s: power(s, root))
    return axes.restore(b, norm, keepdim)


def _shifted_exponentials(b: Builder, x: Value, axes: Axes, finite: bool = False) -> tuple[Value, Value]:
    """The largest element, and the sum of `exp` of each element less that one."""

    def settled(top: Expr) -> Expr:
        return scalar.where(scalar.eq(apply("abs", top), math.inf), 0, top) if finite else top

    wide = dtypes.computed(x.dtype)
    top = axes.reduce(b, "maximum", wide, lambda i: x[i], settled)
    return top, axes.reduce(b, "add", wide, lambda i: apply("exp", x[i] - top[axes.outer(i)]))


@lowers("_softmax")
def softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    axes = Axes.of(x, dim)
    top, summed = _shifted_exponentials(b, x, axes)
    return b.map(
        x.shape, b.dtype, lambda i: apply("exp", x[i] - top[axes.outer(i)]) * (1 / summed[axes.outer(i)])
    )


@lowers("_safe_softmax")
def safe_softmax(b: Builder, x: Value, dim: int, _dtype: Any) -> Value:
    """Softmax in which a row that is all -inf gives zeros."""
    x, axes = converted(b, x, b.dtype), Axes.of(x, dim)
    top, weights = _shifted_exponentials(b, x, axes)[0], softmax(b, x, dim)
    return b.map(
        x.shape, b.dtype, lambda i: scalar.where(scalar.eq(top[axes.outer(i)], -math.inf), 0, weights[i])
    )


@lowers("_log_softmax")
def log_softmax(b: Builder, x: Value, dim: int, *_: Any) -> Value:
    axes = Axes.of(x, dim)
    top, summed = _shifted_exponentials(b, x, axes)
    return b.map(x.shape, b.dtype, lambda i: x[i] - top[axes.outer(i)] - apply("log", summed[axes.outer(i)]))


@lowers("logsumexp")
def logsumexp(b: Builder, x: Value, dims: Dims, keepdim: bool) -> Value:
    axes = Axes.of(x, dims)
    top, summed = _shifted_exponentials(b, converted(b, x, b.dtype), axes, finite=True)
    return axes.restore(b, b.map(top.shape, b.dtype, lambda i: apply("log", summed[i]) + top[i]), keepdim)


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    axes = Axes.of(y, dim)
    dot = axes.reduce(b, "add", dtypes.computed(y.dtype), lambda i: grad[i] * y[i])
    return b.map(y.shape, b.dtype, lambda i: y[i] * (grad[i] - dot[axes.outer(i)]))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, grad: Value, y: Value, dim: int, *_: Any) -> Value:
    axes = Axes.of(y, dim)
    summed = axes.reduce(b, "add", dtypes.computed(y.dtype), lambda i: grad[i])
    return b.map(y.shape, b.dtype, lambda i: grad[i] - apply("exp", y[i]) * summed[axes.outer(i)])


def _cumulative(combine: str) -> Callable[..., Value]:
    def rule(b: Builder, x: Value, dim: int, *_: Any) -> Value:
        if x.rank == 0:
            return converted(b, x, b.dtype)
        wide = torch.float64 if b.dtype == torch.float32 else dtypes.computed(b.dtype)  # as eager accumulates
        return b.scan(combine, x.shape, b.dtype, axis(dim, x.rank), lambda i: cast(cast(x[i], b.dtype), wide))

    return rule


lowers("cumsum")(_cumulative("add"))
lowers("cumprod")(_cumulative("mul"))


@lowers("logcumsumexp")
def logcumsumexp(b: Builder, x: Value, dim: int) -> Value:
    """Scans have no such combination, so each round doubles the span that an element has summed."""
    if x.rank == 0:
        return x
    dim, wide = axis(dim, x.rank), dtypes.computed(x.dtype)
    rounds = apply("ceil", apply("log2", cast(sizes.maximum(x.shape[dim], 1), torch.float64)))

    def doubled(number: Size, carried: Sequence[Value]) -> list[Value]:
        (sums,), span = carried, b.define(apply("shift_left", 1, number), lower=0)

        def element(i: Indices) -> Expr:
            own, earlier = (
                sums[i],
                scalar.guard(i[dim] >= span, sums[replaced(i, dim, i[dim] - span)], -math.inf),
            )
            gap = scalar.where(scalar.eq(own, earlier), 0, apply("abs", own - earlier))
            return scalar.maximum(own, earlier) + apply("log1p", apply("exp", -gap))

        return [b.map(x.shape, wide, element)]

    return converted(
        b, counted_loop(b, b.define(rounds, lower=0), [converted(b, x, wide)], doubled)[0], x.dtype
    )


def _running_extreme(combine: str) -> Callable[..., list[Value]]:
    def rule(b: Builder, x: Value, dim: int) -> list[Value]:
        if x.rank == 0:
            return [x, b.full((), torch.int64, 0)]
        dim = axis(dim, x.rank)
        best = b.scan(combine, x.shape, x.dtype, dim, lambda i: x[i])

        def position_if_best(i: Indices) -> Expr:
            return scalar.where(scalar.eq(x[i], best[i]) | scalar.ne(x[i], x[i]), i[dim], 0)

        return [best, b.scan("maximum", x.shape, torch.int64, dim, position_if_best)]

    return rule


lowers("cummax")(_running_extreme("maximum"))
lowers("cummin")(_running_extreme("minimum"))

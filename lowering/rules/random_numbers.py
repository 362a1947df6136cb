"""Random numbers: a draw that takes from the generator what eager would, and a map that shapes it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from latebind.lowering.errors import Unsupported
from latebind.lowering.frontend import traced_sizes
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import (
    broadcast_element,
    broadcast_shape,
    broadcast_to,
    check_all,
    check_allocatable,
    converted,
    permute,
    reshape,
)
from latebind.lowering.rules.sorting import insertion_points, sorted_along
from latebind.lowering.tensor_ir import dtypes, ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, ExprLike
from latebind.lowering.tensor_ir.sizes import SizeLike
from latebind.lowering.tensor_ir.values import Value

Shape = Sequence[SizeLike]


def memory_order(traced: torch.Tensor) -> Sequence[int]:
    """Eager draws in this order."""
    return traced_sizes.traced_order(traced) or range(traced.dim())


def draw(b: Builder, routine: str, shape: Shape, order: Sequence[int], of: torch.dtype, **how: Any) -> Value:
    """A tensor of the routine's numbers, which follow each other with its dimensions in `order`."""
    if routine in b.missing_routines:
        raise Unsupported("it is random")
    extents = [b.extent(shape[dim]) for dim in order]
    check_allocatable(b, extents, of)
    drawn = b.add(ir.Call([b.value([sizes.product(extents)], of)], routine, how)).result
    return permute(b, reshape(b, drawn, extents), [order.index(dim) for dim in range(len(order))])


def _require_default(generator: Any) -> None:
    if generator is not None:
        raise Unsupported("it draws from a generator of its own")


def _float_dtype(b: Builder) -> torch.dtype:
    if not b.dtype.is_floating_point:
        raise Unsupported("its result is not of a floating-point dtype")
    return dtypes.computed(b.dtype)


def _real(number: Any) -> Expr:
    return scalar.cast(number, torch.float64)


def _unit(b: Builder, shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> Value:
    return draw(b, "draw_uniform", shape, order or memory_order(b.traced), dtype, dtype=dtype)


def _transformed(b: Builder, x: Value, generator: Any, transform: Callable[[Expr], ExprLike]) -> Value:
    _require_default(generator)
    unit = _unit(b, x.shape, torch.float64)
    return b.map(unit.shape, b.dtype, lambda i: transform(unit[i]))


# Uniform and normal


def _uniform(b: Builder, shape: Shape, low: Any = 0.0, high: Any = 1.0, generator: Any = None) -> Value:
    _require_default(generator)
    dtype, largest = _float_dtype(b), torch.finfo(b.dtype).max
    b.check(_real(low) <= _real(high), "uniform_ expects to return a [from, to) range, but found from > to")
    fits = (_real(low) >= -largest) & (_real(high) <= largest) & (_real(high) - _real(low) <= largest)
    b.check(fits, f"uniform_ expects its range to fit in {b.dtype}")
    unit, start, stop = _unit(b, shape, dtype), scalar.cast(low, dtype), scalar.cast(high, dtype)
    if (low, high, dtype) == (0, 1, b.dtype):
        return unit

    def element(i: Indices) -> Expr:
        rounded = scalar.cast(unit[i] * (stop - start) + start, b.dtype)
        return scalar.where(scalar.eq(rounded, scalar.cast(stop, b.dtype)), start, rounded)

    return b.map(unit.shape, b.dtype, element)


lowers("rand")(lambda b, shape, *_: _uniform(b, shape))
lowers("rand_like")(lambda b, x, *_: _uniform(b, x.shape))
lowers("uniform")(lambda b, x, *how: _uniform(b, x.shape, *how))


def _normal(b: Builder, shape: Shape, order: Sequence[int], mean: Any, std: Any, generator: Any) -> Value:
    _require_default(generator)
    dtype = _float_dtype(b)
    if isinstance(std, Value):
        check_all(b, std, lambda each: each >= 0, "normal expects all elements of std >= 0.0")
    else:
        b.check(_real(std) >= 0, "normal expects std >= 0.0")
    is_contiguous = scalar.lift(True)
    for outer, inner in itertools.combinations(order, 2):
        if outer > inner:
            is_contiguous &= scalar.eq(shape[outer], 1) | scalar.eq(shape[inner], 1)
    standard = draw(b, "draw_normal", shape, order, dtype, dtype=dtype, is_contiguous=is_contiguous)

    def element(i: Indices) -> Expr:
        shift, scale = (scalar.cast(broadcast_element(x, i, standard.shape), dtype) for x in (mean, std))
        return standard[i] * scale + shift

    return b.map(standard.shape, b.dtype, element)


def _normal_as_traced(b: Builder, shape: Shape, mean: Any = 0, std: Any = 1, generator: Any = None) -> Value:
    return _normal(b, shape, memory_order(b.traced), mean, std, generator)


lowers("randn")(lambda b, shape, *_: _normal_as_traced(b, shape))
lowers("randn_like")(lambda b, x, *_: _normal_as_traced(b, x.shape))
lowers("normal_functional")(lambda b, x, *how: _normal_as_traced(b, x.shape, *how))
lowers("normal.float_float")(
    lambda b, mean, std, shape, generator, *_: _normal_as_traced(b, shape, mean, std, generator)
)


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal(b: Builder, mean: Any, std: Any, generator: Any) -> Value:
    shape = broadcast_shape(b, *(x.shape for x in (mean, std) if isinstance(x, Value)))
    return _normal(b, shape, range(len(shape)), mean, std, generator)


# Other continuous distributions, which eager computes in float64


@lowers("log_normal")
def log_normal(b: Builder, x: Value, mean: Any, std: Any, generator: Any) -> Value:
    _require_default(generator)
    b.check(_real(std) > 0, "log_normal_ expects std > 0.0")
    order, dtype = memory_order(b.traced), torch.float64
    standard = draw(b, "draw_normal", x.shape, order, dtype, dtype=dtype, is_contiguous=False)
    return b.map(x.shape, b.dtype, lambda i: scalar.apply("exp", standard[i] * _real(std) + _real(mean)))


def _exponential(unit: Expr, rate: Any) -> Expr:
    return _real(-1) / _real(rate) * scalar.apply("log1p", -unit)


@lowers("exponential")
def exponential(b: Builder, x: Value, rate: Any, generator: Any) -> Value:
    b.check(_real(rate) > 0, "exponential_ expects lambda > 0.0")
    return _transformed(b, x, generator, lambda unit: _exponential(unit, rate))


@lowers("cauchy")
def cauchy(b: Builder, x: Value, median: Any, sigma: Any, generator: Any) -> Value:
    b.check(_real(sigma) > 0, "cauchy_ expects sigma > 0.0")
    return _transformed(
        b,
        x,
        generator,
        lambda unit: _real(median) + _real(sigma) * scalar.apply("tan", (unit - 0.5) * math.pi),
    )


# Discrete distributions


@lowers("geometric")
def geometric(b: Builder, x: Value, chance: Any, generator: Any) -> Value:
    b.check((_real(chance) > 0) & (_real(chance) < 1), "geometric_ expects p to be in (0, 1)")
    miss = scalar.apply("log1p", -_real(chance))
    return _transformed(b, x, generator, lambda unit: scalar.apply("ceil", scalar.apply("log", unit) / miss))


def coin_flips(b: Builder, shape: Shape, order: Sequence[int], chance: Any) -> Value:
    b.check((_real(chance) >= 0) & (_real(chance) <= 1), "bernoulli_ expects p to be in [0, 1]")
    return draw(b, "draw_bernoulli", shape, order, torch.bool, probability=_real(chance))


@lowers("bernoulli.p bernoulli.Tensor")
def bernoulli(b: Builder, x: Value, chance: Any, generator: Any) -> Value:
    _require_default(generator)
    if not isinstance(chance, Value):
        return converted(b, coin_flips(b, x.shape, memory_order(b.traced), chance), b.dtype)
    if not chance.dtype.is_floating_point:
        raise Unsupported("its probabilities are not of a floating-point dtype")
    chances = broadcast_to(b, chance, x.shape)
    check_all(b, chances, lambda each: (each >= 0) & (each <= 1), "bernoulli expects p to be in [0, 1]")
    unit = _unit(b, x.shape, dtypes.computed(chance.dtype))
    return b.map(x.shape, b.dtype, lambda i: unit[i] < chances[i])


lowers("bernoulli")(lambda b, x, generator: bernoulli(b, x, x, generator))


def _exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """The ends of the range in which the dtype holds every integer."""
    if dtype.is_floating_point:
        largest = round(2 / torch.finfo(dtype).eps)
        return -largest, largest
    return int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))


def _integers(b: Builder, shape: Shape, low: SizeLike, high: SizeLike) -> Value:
    least, most = _exact_integers(b.dtype)
    if b.dtype.is_floating_point and any(isinstance(n, int) and abs(n) > most for n in (low, high)):
        raise Unsupported("its dtype cannot hold every integer in its range")
    start, stop = scalar.lift(low), scalar.lift(high)
    b.check(start < stop, "random_ expects 'from' to be less than 'to', but got from={} >= to={}", low, high)
    b.check((start >= least) & (stop - 1 <= most), f"[{{}}, {{}}) is out of bounds for {b.dtype}", low, high)
    drawn = draw(b, "draw_integers", shape, memory_order(b.traced), torch.int64, low=start, high=stop)
    return converted(b, drawn, b.dtype)


lowers("randint")(lambda b, high, shape, *_: _integers(b, shape, 0, high))
lowers("randint.low")(lambda b, low, high, shape, *_: _integers(b, shape, low, high))
lowers("randint_like")(lambda b, x, high, *_: _integers(b, x.shape, 0, high))
lowers("randint_like.low_dtype")(lambda b, x, low, high, *_: _integers(b, x.shape, low, high))


@lowers("randperm")
def randperm(b: Builder, length: SizeLike, *_: Any) -> Value:
    fits = scalar.lift(length) - 1 <= _exact_integers(b.dtype)[1]
    b.check(fits, f"a permutation of {{}} does not fit in {b.dtype}", length)
    return converted(b, draw(b, "draw_permutation", [length], [0], torch.int64), b.dtype)


@lowers("multinomial")
def multinomial(b: Builder, weights: Value, samples: SizeLike, replacement: bool, generator: Any) -> Value:
    _require_default(generator)
    rows = reshape(b, weights, [sizes.product(weights.shape[:-1]), weights.shape[-1]])
    count, classes = rows.shape
    b.check(scalar.lift(samples) > 0, "cannot sample n_sample <= 0 samples")
    b.check(scalar.lift(classes) >= (1 if replacement else samples), "cannot sample from {} classes", classes)
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    check_all(b, rows, lambda each: (each >= 0) & (each < math.inf), message)
    largest = b.map([count], rows.dtype, lambda i: scalar.reduce("maximum", classes, lambda k: rows[i[0], k]))
    check_all(
        b, largest, lambda each: each > 0, "invalid multinomial distribution (sum of probabilities <= 0)"
    )
    pick = _by_running_sum if replacement and samples != 1 else _by_race
    picked = pick(b, rows, b.extent(samples))
    return reshape(b, picked, [*weights.shape[:-1], picked.shape[1]])


def _by_race(b: Builder, rows: Value, samples: sizes.Size) -> Value:
    """Each class waits for a random time that shrinks with its weight, and the first to arrive are taken."""
    unit = _unit(b, rows.shape, torch.float64, (0, 1))
    speeds = b.map(
        rows.shape, rows.dtype, lambda i: rows[i] / scalar.cast(_exponential(unit[i], 1), rows.dtype)
    )
    return sorted_along(b, speeds, 1, True, samples)[1]


def _by_running_sum(b: Builder, rows: Value, samples: sizes.Size) -> Value:
    count, classes = rows.shape
    sums = b.scan("add", rows.shape, dtypes.computed(rows.dtype), 1, lambda i: rows[i])
    edges = b.map(rows.shape, torch.float64, lambda i: sums[i] / sums[i[0], classes - 1])
    needles = b.dense(_unit(b, [count, samples], torch.float64, (0, 1)))
    return insertion_points(b, edges, needles, right=False)

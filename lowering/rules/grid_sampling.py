"""`grid_sample`: reading images at positions that a tensor gives."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, replaced
from latebind.lowering.tensor_ir import dtypes, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr, ExprLike
from latebind.lowering.tensor_ir.scalar import apply, cast, where
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

# ATen's numbers for the interpolation and padding modes.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75


@dataclass(frozen=True)
class _Tap:
    """A pixel along one dimension: its place as a float, its weight, and the weight's derivative."""

    place: Expr
    weight: ExprLike
    slope: ExprLike


def _padded(place: Expr, extent: Size, padding: int, aligned: bool) -> tuple[Expr, Expr]:
    """Where a place outside the image lands, and the derivative of that."""
    last, slope = cast(extent - 1, place.dtype), scalar.const(1, place.dtype)
    if padding == _REFLECTION:
        low, span = (0.0, last) if aligned else (-0.5, last + 1)
        distance = apply("abs", place - low)
        rest, forwards = apply("fmod", distance, span), apply("fmod", distance, 2 * span) < span
        slope = where(scalar.eq(forwards, place >= low), slope, -slope)
        place = where(span > 0, where(forwards, rest, span - rest) + low, 0)
    if padding == _ZEROS:
        return place, slope
    return where(place > 0, scalar.minimum(place, last), 0), where((place > 0) & (place < last), slope, 0)


def _cubic(distance: Expr, near: bool) -> tuple[Expr, Expr]:
    a, d = _SHARPNESS, distance
    if near:
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a


def _taps(coordinate: Expr, extent: Size, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    stretch = cast(extent - 1 if aligned else extent, coordinate.dtype) / 2
    place = (coordinate + 1) * stretch if aligned else (coordinate + 1) * stretch - 0.5
    if mode == _CUBIC:
        below, taps = apply("floor", place), []
        for step in range(-1, 3):
            side = 1 if step < 1 else -1
            weight, slope = _cubic((place - below - step) * side, step in (0, 1))
            taps.append(
                _Tap(_padded(below + step, extent, padding, aligned)[0], weight, slope * side * stretch)
            )
        return taps
    place, slope = _padded(place, extent, padding, aligned)
    if mode == _NEAREST:
        return [_Tap(apply("round", place), 1, 0)]
    below = apply("floor", place)
    return [
        _Tap(below, 1 - (place - below), -stretch * slope),
        _Tap(below + 1, place - below, stretch * slope),
    ]


@dataclass(frozen=True)
class _Sampler:
    x: Value
    grid: Value
    modes: Sequence[Any]

    def corners(self, batch: Expr, point: Indices) -> Iterator[Sequence[_Tap]]:
        """The grid lists its coordinates from the last dimension to the first."""
        space = self.x.shape[2:]
        coordinates = (self.grid[(batch, *point, dim)] for dim in reversed(range(len(space))))
        return itertools.product(
            *(_taps(*pair, *self.modes) for pair in zip(coordinates, space, strict=True))
        )

    def inside(self, corner: Sequence[_Tap]) -> Expr:
        tests = ((tap.place >= 0) & (tap.place < n) for tap, n in zip(corner, self.x.shape[2:], strict=True))
        return functools.reduce(operator.and_, tests, TRUE)

    def pixel(self, batch: Expr, channel: Expr, corner: Sequence[_Tap]) -> Expr:
        return scalar.guard(self.inside(corner), self.x[(batch, channel, *_indices(corner))], 0)


def _indices(corner: Sequence[_Tap]) -> list[Expr]:
    return [cast(tap.place, torch.int64) for tap in corner]


def _weight(corner: Sequence[_Tap]) -> Any:
    return math.prod(tap.weight for tap in corner)


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(b: Builder, x: Value, grid: Value, *modes: Any) -> Value:
    b.check_equal(x.shape[0], grid.shape[0], "grid_sample got {} images and {} grids")
    b.check_equal(grid.shape[-1], x.rank - 2, "a grid has {} coordinates for {} dimensions")
    b.check(scalar.lift(sizes.product(x.shape[2:])) > 0, "grid_sample needs its images not to be empty")
    sampler = _Sampler(x, converted(b, grid, dtypes.computed(x.dtype)), modes)

    def element(i: Indices) -> Expr:
        return _total(
            sampler.pixel(i[0], i[1], corner) * _weight(corner) for corner in sampler.corners(i[0], i[2:])
        )

    return b.map([*x.shape[:2], *grid.shape[1:-1]], x.dtype, element)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(b: Builder, grad: Value, x: Value, grid: Value, *rest: Any) -> list[Value | None]:
    wide, dims = dtypes.computed(x.dtype), x.rank - 2
    sampler = _Sampler(x, converted(b, grid, wide), rest[:3])

    def with_corner(summed: Value, number: int) -> Value:
        def corner(i: Indices) -> Sequence[_Tap]:
            return list(sampler.corners(i[0], i[2:]))[number]

        def write(i: Indices) -> tuple[Indices, Expr]:
            return (*i[:2], *_indices(corner(i))), grad[i] * _weight(corner(i))

        return b.scatter(summed, grad.shape, write, "add", only=lambda i: sampler.inside(corner(i)))

    def by_coordinate(i: Indices) -> Expr:
        batch, point = i[0], i[1:-1]

        def slope(corner: Sequence[_Tap]) -> Expr:
            weights = [tap.weight for tap in corner]
            slopes = [
                cast(math.prod(replaced(weights, dim, tap.slope)), wide) for dim, tap in enumerate(corner)
            ]
            return _total(where(scalar.eq(i[-1], dims - 1 - dim), each, 0) for dim, each in enumerate(slopes))

        def term(channel: Expr) -> Expr:
            pixels = (
                sampler.pixel(batch, channel, corner) * slope(corner)
                for corner in sampler.corners(batch, point)
            )
            return grad[(batch, channel, *point)] * _total(pixels)

        return scalar.reduce("add", x.shape[1], term)

    corners = {_NEAREST: 1, _LINEAR: 2, _CUBIC: 4}[rest[0]] ** dims
    by_image = functools.reduce(with_corner, range(corners), b.full(x.shape, wide, 0))
    return [
        None if b.traced[0] is None else converted(b, by_image, x.dtype),
        b.map(grid.shape, grid.dtype, by_coordinate),
    ]

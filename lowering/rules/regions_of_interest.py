"""torchvision's `roi_pool` and `roi_align`. In the latter channels are innermost, as they share positions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, permute
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.scalar import apply, cast
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class _Taps:
    """Along one dimension: the two pixels of each sample in each bin, as [boxes, bins, taps]."""

    pixels: Value
    weights: Value
    used: Value  # by each box

    @property
    def most(self) -> Size:
        return self.pixels.shape[2]


def _taps(b: Builder, boxes: Value, column: int, bins: Size, extent: Size, *settings: Any) -> _Taps:
    scale, ratio, aligned = settings
    count, wide = boxes.shape[0], dtypes.computed(boxes.dtype)

    def edge(box: Expr, side: int) -> Expr:
        return boxes[box, column + 2 * side] * cast(scale, wide) - (0.5 if aligned else 0.0)

    def bin_length(box: Expr) -> Expr:
        length = edge(box, 1) - edge(box, 0)
        return (length if aligned else scalar.maximum(length, 1)) / bins

    def samples_in_bin(i: Indices) -> Any:
        return ratio if ratio > 0 else scalar.maximum(cast(apply("ceil", bin_length(i[0])), torch.int64), 0)

    samples = b.map([count], torch.int64, samples_in_bin)
    largest = b.map((), torch.int64, lambda _: scalar.reduce("maximum", count, lambda k: samples[k]))
    shape = [count, bins, 2 * (ratio if ratio > 0 else b.define(scalar.maximum(largest[()], 0), lower=0))]

    def sample(i: Indices) -> tuple[Expr, Expr]:
        """Its place, moved into the image, and whether it was near enough to count."""
        length, number = bin_length(i[0]), cast(positions.quotient(i[2], 2), wide)
        place = (
            edge(i[0], 0) + cast(i[1], wide) * length + (number + 0.5) * length / cast(samples[i[0]], wide)
        )
        near = (place >= -1) & (place <= extent)
        return scalar.where(near, scalar.minimum(scalar.maximum(place, 0), extent - 1), 0), near

    def pixel(i: Indices) -> Expr:
        return scalar.minimum(cast(sample(i)[0], torch.int64) + positions.remainder(i[2], 2), extent - 1)

    def weight(i: Indices) -> Expr:
        place, near = sample(i)
        beyond = place - apply("floor", place)
        share = scalar.where(scalar.eq(positions.remainder(i[2], 2), 0), 1 - beyond, beyond)
        return scalar.where(near, share / cast(samples[i[0]], wide), 0)

    used = b.map([count], torch.int64, lambda i: 2 * samples[i])
    return _Taps(b.copy(b.map(shape, torch.int64, pixel)), b.copy(b.map(shape, wide, weight)), used)


def _rows_and_columns(b: Builder, boxes: Value, bins: Any, space: Any, *settings: Any) -> list[_Taps]:
    b.check_equal(boxes.shape[1], 5, "a region has {} numbers, not {}: an image and a box")
    some_pixels = (scalar.lift(sizes.product(space)) > 0) | scalar.eq(boxes.shape[0], 0)
    b.check(some_pixels, "roi_align needs its images not to be empty")
    return [_taps(b, boxes, *each, *settings) for each in zip((2, 1), bins, space, strict=True)]


@lowers("torchvision::roi_align")
def roi_align(
    b: Builder, x: Value, boxes: Value, scale: Any, height: SizeLike, width: SizeLike, *settings: Any
) -> Value:
    bins = b.extent(height), b.extent(width)
    rows, columns = _rows_and_columns(b, boxes, bins, x.shape[2:], scale, *settings)
    images = b.dense(permute(b, x, [0, 2, 3, 1]))

    def element(i: Indices) -> Expr:
        box, row, column, channel = i
        image = b.index(boxes[box, 0], x.shape[0], False)

        def line(j: Expr) -> Expr:
            def term(k: Expr) -> Expr:
                pixel = images[image, rows.pixels[box, row, j], columns.pixels[box, column, k], channel]
                return pixel * columns.weights[box, column, k]

            return (
                scalar.reduce("add", columns.most, term, (0, columns.used[box])) * rows.weights[box, row, j]
            )

        return scalar.reduce("add", rows.most, line, (0, rows.used[box]))

    return permute(b, b.copy(b.map([boxes.shape[0], *bins, x.shape[1]], x.dtype, element)), [0, 3, 1, 2])


@lowers("torchvision::_roi_align_backward")
def roi_align_backward(b: Builder, grad: Value, boxes: Value, scale: Any, *rest: Any) -> Value:
    batch, channels, *space = map(b.extent, rest[2:6])
    rows, columns = _rows_and_columns(b, boxes, grad.shape[2:], space, scale, *rest[6:])

    def write(i: Indices) -> tuple[Indices, Expr]:
        box, row, column, j, k, channel = i
        image = b.index(boxes[box, 0], batch, False)
        share = grad[box, channel, row, column] * rows.weights[box, row, j] * columns.weights[box, column, k]
        return (image, rows.pixels[box, row, j], columns.pixels[box, column, k], channel), share

    summed = b.scatter(
        b.full([batch, *space, channels], dtypes.computed(grad.dtype), 0),
        [boxes.shape[0], *grad.shape[2:], rows.most, columns.most, channels],
        write,
        "add",
        only=lambda i: (i[3] < rows.used[i[0]]) & (i[4] < columns.used[i[0]]),
    )
    return converted(b, permute(b, summed, [0, 3, 1, 2]), grad.dtype)


@lowers("torchvision::roi_pool")
def roi_pool(
    b: Builder, x: Value, boxes: Value, scale: Any, height: SizeLike, width: SizeLike
) -> list[Value]:
    b.check_equal(boxes.shape[1], 5, "a region has {} numbers, not {}: an image and a box")
    bins, space, wide = (b.extent(height), b.extent(width)), x.shape[2:], dtypes.computed(boxes.dtype)

    def span(i: Indices, dim: int) -> tuple[Expr, Expr]:
        """The pixels of a bin. Corners are rounded half away from zero, as C does."""
        corners = (boxes[i[0], 2 - dim + side] * cast(scale, wide) for side in (0, 2))
        start, end = (apply("copysign", _round_up_halves(apply("abs", each)), each) for each in corners)
        length, number = scalar.maximum(end - start + 1, 1) / bins[dim], cast(i[2 + dim], wide)
        low, high = apply("floor", number * length) + start, apply("ceil", (number + 1) * length) + start
        first, last = (
            scalar.minimum(scalar.maximum(cast(at, torch.int64), 0), space[dim]) for at in (low, high)
        )
        return first, scalar.maximum(first, last)

    def over_bin(combine: str, i: Indices, term: Callable[[Expr, Expr], Expr]) -> Expr:
        image = b.index(boxes[i[0], 0], x.shape[0], False)

        def line(row: Expr) -> Expr:
            return scalar.reduce(
                combine, space[1], lambda k: term(x[image, i[1], row, k], row * space[1] + k), span(i, 1)
            )

        return scalar.reduce(combine, space[0], line, span(i, 0))

    shape, nowhere = [boxes.shape[0], x.shape[1], *bins], sizes.product(space)
    lowest = scalar.const(torch.finfo(torch.float32).min, wide)  # torchvision skips what is not above this.

    def greatest(i: Indices) -> Expr:
        found = over_bin("maximum", i, lambda value, _: scalar.where(value > lowest, value, lowest))
        return scalar.where(found < lowest, 0, found)

    pooled = b.map(shape, x.dtype, greatest)

    def place(i: Indices) -> Expr:
        first = over_bin(
            "minimum", i, lambda value, at: scalar.where(scalar.eq(value, pooled[i]), at, nowhere)
        )
        return scalar.where(first < nowhere, first, -1)

    return [pooled, b.map(shape, torch.int32, place)]


def _round_up_halves(size: Expr) -> Expr:
    whole = apply("floor", size)
    return scalar.where(size - whole >= 0.5, whole + 1, whole)

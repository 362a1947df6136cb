"""`fold`, which sums overlapping patches into an image, or frames into a signal."""

from __future__ import annotations

from collections.abc import Sequence

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import converted, per_dim, window_count
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import SizeLike
from latebind.lowering.tensor_ir.values import Value


@lowers("col2im")
def fold(b: Builder, x: Value, size: Sequence[SizeLike], *settings: Sequence[int]) -> Value:
    kernel, dilation, padding, stride = (per_dim(each, 2) for each in settings)
    space = [b.extent(extent) for extent in per_dim(size, 2)]
    by_dim = zip(space, kernel, stride, padding, dilation, strict=True)
    patches = [b.extent(window_count(*geometry)) for geometry in by_dim]
    *batch, rows, count = x.shape
    taps = tuple(map(sizes.size, kernel))
    channels = b.extent(sizes.floor_div(rows, sizes.product(taps)))
    b.check_equal(channels * sizes.product(taps), rows, "fold got patches of {} elements in {} rows")
    b.check_equal(sizes.product(patches), count, "fold needs {} patches, but got {}")
    b.check(scalar.lift(count) > 0, "fold needs at least one patch")

    def pixel(i: Indices) -> list[Expr]:
        return [i[d - 2] * stride[d] - padding[d] + i[d - 4] * dilation[d] for d in range(2)]

    def write(i: Indices) -> tuple[Indices, Expr]:
        row, patch = positions.ravel(i[-5:-2], (channels, *taps)), positions.ravel(i[-2:], patches)
        return (*i[:-4], *pixel(i)), x[(*i[:-5], row, patch)]

    def is_inside(i: Indices) -> Expr:
        down, across = pixel(i)
        return (down >= 0) & (down < space[0]) & (across >= 0) & (across < space[1])

    zeros = b.full([*batch, channels, *space], dtypes.computed(x.dtype), 0)
    summed = b.scatter(zeros, [*batch, channels, *taps, *patches], write, "add", only=is_inside)
    return converted(b, summed, x.dtype)

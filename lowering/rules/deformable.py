"""torchvision's deformable convolution: a bilinear sample for each tap, then a matrix product."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import permute, reshape, window_count
from latebind.lowering.rules.matmul import batched_product
from latebind.lowering.tensor_ir import dtypes, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.values import Value


@lowers("torchvision::deform_conv2d")
def deform_conv2d(
    b: Builder, x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *settings: Any
) -> Value:
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, uses_mask = settings[6:]
    batch, channels, *space = x.shape
    filters, width, *kernel = weight.shape
    by_dim = zip(space, kernel, stride, padding, dilation, strict=True)
    out = [b.extent(window_count(*geometry)) for geometry in by_dim]
    taps, sharing = sizes.product(kernel), b.extent(sizes.floor_div(channels, offset_groups))
    needed = [(channels, width * groups), (channels, sharing * offset_groups), (bias.numel, filters)]
    needed += zip(offset.shape, (batch, offset_groups * taps * 2, *out), strict=True)
    if uses_mask:
        needed += zip(mask.shape, (batch, offset_groups * taps, *out), strict=True)
    for found, wanted in needed:
        b.check_equal(found, wanted, "deform_conv2d got the size {} where it needs {}")
    images, wide = b.dense(permute(b, x, [0, 2, 3, 1])), dtypes.computed(x.dtype)

    def sample(i: Indices) -> Expr:
        n, at, tap, group, channel = i[0], i[1:3], i[3:5], i[5], i[5] * sharing + i[6]
        number = group * taps + positions.ravel(tap, kernel)
        places = [
            scalar.cast(at[d] * stride[d] - padding[d] + tap[d] * dilation[d], wide)
            + offset[(n, 2 * number + d, *at)]
            for d in range(2)
        ]
        total = scalar.const(0, wide)
        for (row, down), (column, across) in itertools.product(*map(_neighbours, places)):
            inside = (row >= 0) & (row < space[0]) & (column >= 0) & (column < space[1])
            pixel = images[n, scalar.cast(row, torch.int64), scalar.cast(column, torch.int64), channel]
            total = total + scalar.guard(inside, pixel * (down * across), 0)
        return total * mask[(n, number, *at)] if uses_mask else total

    samples = b.copy(b.map([batch, *out, *kernel, offset_groups, sharing], wide, sample))
    rows, each = batch * sizes.product(out), b.extent(sizes.floor_div(filters, groups))
    b.check_equal(each * groups, filters, "groups of {} filters in all cannot hold {}")
    left = permute(b, reshape(b, samples, [rows, taps, groups, width]), [2, 0, 1, 3])
    right = permute(b, reshape(b, weight, [groups, each, width, taps]), [0, 3, 2, 1])
    inner = taps * width
    product = batched_product(
        b, reshape(b, left, [groups, rows, inner]), reshape(b, right, [groups, inner, each])
    )
    result = reshape(b, permute(b, product, [1, 0, 2]), [batch, *out, filters])
    return b.map([batch, filters, *out], b.dtype, lambda i: result[(i[0], *i[2:], i[1])] + bias[i[1]])


def _neighbours(place: Expr) -> list[tuple[Expr, Expr]]:
    """The two pixels around a place along one dimension, still as floats, and their weights."""
    low = scalar.apply("floor", place)
    return [(low, 1 - (place - low)), (low + 1, place - low)]

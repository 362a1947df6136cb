"""Fourier transforms, one dimension at a time, as library calls on contiguous rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from latebind.lowering.frontend import complex_values
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.frontend.registry import lowers_complex
from latebind.lowering.frontend.tensor_operations import inserted, permute, replaced, reshape
from latebind.lowering.rules.views import window
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value

_PAIR = (sizes.size(2),)


def _scale(b: Builder, length: Size, normalisation: int) -> Expr:
    """By ATen's numbering: none, by the root of the length, by the length."""
    b.check(scalar.lift(length) > 0, "a Fourier transform needs at least one point")
    points = scalar.cast(length, torch.float64)
    return [scalar.lift(1.0), 1 / scalar.apply("sqrt", points), 1 / points][normalisation]


def _along(b: Builder, routine: str, x: Value, rank: int, dim: int, row: Sequence[Size], **how: Any) -> Value:
    """Turns each run along `dim` into one of shape `row`. A dimension beyond `rank` holds pairs."""
    others = replaced(x.shape[:rank], dim)
    if x.device.type == "cpu" and torch.backends.mkl.is_available():  # Eager's library refuses these.
        b.check(scalar.lift(sizes.product(others)) > 0, "a Fourier transform needs a batch that is not empty")
    moved = permute(b, x, [*replaced(range(rank), dim), dim, *range(rank, x.rank)])
    rows = b.dense(reshape(b, moved, [sizes.product(others), *moved.shape[rank - 1 :]]))
    (result,) = b.call(routine, [b.value([rows.shape[0], *row], x.dtype)], rows=rows, **how)
    result = reshape(b, result, [*others, *row])
    return permute(b, result, [*inserted(range(rank - 1), dim, rank - 1), *range(rank, result.rank)])


def _transform_pairs(
    b: Builder, pairs: Value, dims: Sequence[int], normalisation: int, inverse: bool
) -> Value:
    for dim in dims:
        length = pairs.shape[dim]
        scale = _scale(b, length, normalisation)
        pairs = _along(
            b, "fft_complex", pairs, pairs.rank - 1, dim, (length, *_PAIR), inverse=inverse, scale=scale
        )
    return pairs


def _pairs(b: Builder, z: Value) -> Value:
    return complex_values.interleaved(b, *complex_values.planes(b, z))


def _from_pairs(b: Builder, pairs: Value) -> Value:
    return complex_values.from_planes(b, *complex_values.split_pairs(b, pairs))


@lowers_complex("_fft_c2c")
def complex_to_complex(b: Builder, z: Value, dims: Sequence[int], normalisation: int, forward: bool) -> Value:
    return _from_pairs(b, _transform_pairs(b, _pairs(b, z), dims, normalisation, not forward))


@lowers_complex("_fft_r2c")
def real_to_complex(b: Builder, x: Value, dims: Sequence[int], normalisation: int, one_sided: bool) -> Value:
    if not one_sided:
        pairs = complex_values.interleaved(b, x, b.full(x.shape, x.dtype, 0))
        return _from_pairs(b, _transform_pairs(b, pairs, dims, normalisation, False))
    length = x.shape[dims[-1]]
    row, scale = (sizes.floor_div(length, 2) + 1, *_PAIR), _scale(b, length, normalisation)
    pairs = _along(b, "fft_real_forward", x, x.rank, dims[-1], row, scale=scale)
    return _from_pairs(b, _transform_pairs(b, pairs, dims[:-1], normalisation, False))


@lowers_complex("_fft_c2r")
def complex_to_real(b: Builder, z: Value, dims: Sequence[int], normalisation: int, points: SizeLike) -> Value:
    length, dim = b.extent(points), dims[-1]
    half, scale = sizes.floor_div(length, 2) + 1, _scale(b, length, normalisation)
    b.check(scalar.lift(half) <= z.shape[dim], "{} frequencies cannot give {} points", z.shape[dim], length)
    pairs = _transform_pairs(b, window(b, _pairs(b, z), dim, 0, half), dims[:-1], normalisation, True)
    return _along(b, "fft_real_inverse", pairs, z.rank, dim, [length], scale=scale)

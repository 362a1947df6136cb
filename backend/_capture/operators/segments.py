"""Operators over the segments that `offsets` cuts out of a tensor's first dimension.

Offsets are int64, never decrease and stay within the rows. Rows outside every segment are allowed.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

_SCATTER_REDUCTIONS = ("sum", "prod", "amax", "amin")


def check_offsets(offsets: Tensor, total: int) -> None:
    if offsets.dim() != 1 or offsets.dtype != torch.int64 or len(offsets) == 0:
        raise RuntimeError("offsets must be a non-empty int64 vector")
    if offsets[0] < 0 or offsets[-1] > total or (offsets.diff() < 0).any():
        raise RuntimeError(f"offsets must not decrease and must lie between 0 and {total}")


def _members(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The rows that belong to a segment, and the segment of each."""
    check_offsets(offsets, total)
    rows = torch.arange(int(offsets[0]), int(offsets[-1]), device=offsets.device)
    return rows, torch.repeat_interleave(offsets.diff())


def _identity(op: str, dtype: torch.dtype) -> Number:
    if op not in _SCATTER_REDUCTIONS:
        raise RuntimeError(f"segment_reduce takes one of {_SCATTER_REDUCTIONS}, not {op!r}")
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype == torch.bool:
        return op == "amin"
    if dtype.is_floating_point:
        return math.inf if op == "amin" else -math.inf
    return torch.iinfo(dtype).max if op == "amin" else torch.iinfo(dtype).min


@torch.library.custom_op("latebind::segment_reduce", mutates_args=())
def segment_reduce(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    """One row for each segment. An empty segment gives the identity of `op`."""
    rows, segments = _members(offsets, len(values))
    members = values[rows].to(
        torch.float32 if values.dtype.itemsize == 2 and values.is_floating_point() else values.dtype
    )
    result = members.new_full((len(offsets) - 1, *values.shape[1:]), _identity(op, values.dtype))
    index = segments.view(-1, *[1] * (values.dim() - 1)).expand_as(members)
    return result.scatter_reduce_(0, index, members, op).to(values.dtype)


@torch.library.custom_op("latebind::segment_expand", mutates_args=())
def segment_expand(dense: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Each row of `dense`, repeated over its segment; 0 outside."""
    rows, segments = _members(offsets, total)
    result = dense.new_zeros(total, *dense.shape[1:])
    result[rows] = dense[segments]
    return result


@torch.library.custom_op("latebind::segment_pad", mutates_args=())
def segment_pad(values: Tensor, offsets: Tensor, width: int, fill: Number) -> Tensor:
    """The segments side by side, each filled or cut to `width` rows."""
    rows, segments, places = _places(offsets, len(values), width)
    result = values.new_full((len(offsets) - 1, width, *values.shape[1:]), fill)
    result[segments, places] = values[rows]
    return result


@torch.library.custom_op("latebind::segment_unpad", mutates_args=())
def segment_unpad(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The inverse of `segment_pad`; 0 where `padded` holds no source."""
    rows, segments, places = _places(offsets, total, padded.shape[1])
    result = padded.new_zeros(total, *padded.shape[2:])
    result[rows] = padded[segments, places]
    return result


def _places(offsets: Tensor, total: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, segments = _members(offsets, total)
    places = rows - offsets[segments]
    fits = places < width
    return rows[fits], segments[fits], places[fits]


@segment_reduce.register_fake
def _(values: Tensor, offsets: Tensor, op: str) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, *values.shape[1:])


@segment_expand.register_fake
def _(dense: Tensor, offsets: Tensor, total: int) -> Tensor:
    return dense.new_empty(total, *dense.shape[1:])


@segment_pad.register_fake
def _(values: Tensor, offsets: Tensor, width: int, fill: Number) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, width, *values.shape[1:])


@segment_unpad.register_fake
def _(padded: Tensor, offsets: Tensor, total: int) -> Tensor:
    return padded.new_empty(total, *padded.shape[2:])


def _save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, offsets, ctx.op = inputs
    ctx.total = values.shape[0]
    ctx.save_for_backward(offsets, *(() if ctx.op == "sum" else (values, output)))


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    offsets, *operands = ctx.saved_tensors

    def spread(dense: Tensor) -> Tensor:
        return segment_expand(dense, offsets, ctx.total)

    if ctx.op == "sum":
        return spread(grad), None, None
    values, result = operands
    if ctx.op == "prod":
        # The product of the other members, without dividing by a zero.
        is_zero = values == 0
        factors = values.masked_fill(is_zero, 1)
        other_zeros = spread(segment_reduce(is_zero.long(), offsets, "sum")) - is_zero.long()
        others = spread(grad * segment_reduce(factors, offsets, "prod")) / factors
        return others.masked_fill(other_zeros > 0, 0), None, None
    is_extreme = values == spread(result)
    ties = segment_reduce(is_extreme.to(grad.dtype), offsets, "sum")
    return spread(grad / ties) * is_extreme, None, None


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(inputs[1])


def _expand_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return segment_reduce(grad, ctx.saved_tensors[0], "sum"), None, None


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return segment_unpad(grad, ctx.saved_tensors[0], ctx.shape[0]), None, None, None


def _unpad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return segment_pad(grad, ctx.saved_tensors[0], ctx.shape[1], 0), None, None


segment_reduce.register_autograd(_reduce_backward, setup_context=_save_reduction)
segment_expand.register_autograd(_expand_backward, setup_context=_save_layout)
segment_pad.register_autograd(_pad_backward, setup_context=_save_layout)
segment_unpad.register_autograd(_unpad_backward, setup_context=_save_layout)

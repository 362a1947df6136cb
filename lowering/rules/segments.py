"""Operators on the rows between offsets, which is how jagged tensors arrive. None of them pads."""

from __future__ import annotations

from typing import Any

import torch

from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.registry import lowers
from latebind.lowering.frontend.tensor_operations import COMBINES, as_traced, check_allocatable, converted
from latebind.lowering.tensor_ir import dtypes, scalar
from latebind.lowering.tensor_ir.expr import Expr
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value


def checked_offsets(b: Builder, offsets: Value, total: Size) -> Value:
    """The offsets, known not to decrease nor to leave [0, total]."""
    b.check(scalar.lift(offsets.numel) > 0, "a jagged tensor needs at least one offset")
    result = b.value(offsets.shape, torch.int64)
    result.limit = total + 1
    source = converted(b, offsets, torch.int64)
    return b.call("checked_offsets", [result], offsets=source, total=scalar.lift(total))[0]


def segment_ids(b: Builder, offsets: Value, total: Size) -> Value:
    """The segment of each row under checked offsets, or -1 for a row outside them all."""
    check_allocatable(b, [total], torch.int64)
    ids = b.value([total], torch.int64)
    ids.segments_of = offsets
    return b.call("segment_ids", [ids], offsets=offsets)[0]


def _segment_count(b: Builder, offsets: Value) -> Size:
    return b.extent(offsets.numel - 1)


@lowers("latebind::segment_reduce")
def segment_reduce(b: Builder, values: Value, offsets: Value, op: str) -> Value:
    total, combine = values.shape[0], COMBINES[op]
    bounds = checked_offsets(b, offsets, total)

    def element(i: Indices) -> Expr:
        span = bounds[i[0]], bounds[i[0] + 1]
        result = scalar.reduce(combine, total, lambda row: scalar.cast(values[(row, *i[1:])], b.dtype), span)
        if b.dtype in dtypes.NARROW and op in ("amax", "amin"):  # The wide identity would wrap.
            return scalar.apply(combine, result, dtypes.identity(combine, b.dtype))
        return result

    return b.map([_segment_count(b, offsets), *values.shape[1:]], b.dtype, element)


@lowers("latebind::segment_expand")
def segment_expand(b: Builder, dense: Value, offsets: Value, total: SizeLike) -> Value:
    rows = b.extent(total)
    b.check_equal(dense.shape[0], _segment_count(b, offsets), "got {} rows to spread over {} segments")
    ids = segment_ids(b, checked_offsets(b, offsets, rows), rows)
    shape = [rows, *dense.shape[1:]]
    return b.map(shape, dense.dtype, lambda i: scalar.guard(ids[i[0]] >= 0, dense[(ids[i[0]], *i[1:])], 0))


@lowers("latebind::segment_pad")
def segment_pad(b: Builder, values: Value, offsets: Value, width: SizeLike, fill: Any) -> Value:
    bounds = checked_offsets(b, offsets, values.shape[0])

    def element(i: Indices) -> Expr:
        row = bounds[i[0]] + i[1]
        return scalar.guard(row < bounds[i[0] + 1], values[(row, *i[2:])], scalar.cast(fill, values.dtype))

    shape = [_segment_count(b, offsets), b.extent(width), *values.shape[1:]]
    check_allocatable(b, shape, values.dtype)
    return b.map(shape, values.dtype, element)


@lowers("latebind::segment_unpad")
def segment_unpad(b: Builder, padded: Value, offsets: Value, total: SizeLike) -> Value:
    rows = b.extent(total)
    b.check_equal(padded.shape[0], _segment_count(b, offsets), "got {} padded rows for {} segments")
    bounds = checked_offsets(b, offsets, rows)
    ids = segment_ids(b, bounds, rows)

    def element(i: Indices) -> Expr:
        segment = scalar.maximum(ids[i[0]], 0)
        column = i[0] - bounds[segment]
        return scalar.guard(
            (ids[i[0]] >= 0) & (column < padded.shape[1]), padded[(segment, column, *i[1:])], 0
        )

    return b.map([rows, *padded.shape[2:]], padded.dtype, element)


def _attention_arguments(
    b: Builder, tensors: dict[str, Value], q_offsets: Value, kv_offsets: Value, scale: Any, causal: bool
) -> dict[str, Any]:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    b.check_equal(q_offsets.numel, kv_offsets.numel, "queries have {} offsets and keys {}")
    for first, second in (
        *zip(q.shape[1:], k.shape[1:], strict=True),
        *zip(k.shape[:2], v.shape, strict=False),
    ):
        b.check_equal(first, second, "attention got sizes {} and {}, which must match")
    taken = dict.fromkeys(tensors, b.library_dtype(q.dtype)) | {"logsumexp": dtypes.computed(q.dtype)}
    return {
        **{name: b.dense(converted(b, x, taken[name])) for name, x in tensors.items()},
        "q_offsets": checked_offsets(b, q_offsets, q.shape[0]),
        "kv_offsets": checked_offsets(b, kv_offsets, k.shape[0]),
        "scale": scalar.cast(scale, torch.float64),
        "causal": causal,
    }


@lowers("latebind::segment_attention")
def segment_attention(b: Builder, q: Value, k: Value, v: Value, *rest: Any) -> list[Value | None]:
    taken, wide = b.library_dtype(q.dtype), dtypes.computed(q.dtype)
    results = [b.value([*q.shape[:2], v.shape[2]], taken), b.value(q.shape[:2], wide)]
    arguments = _attention_arguments(b, {"q": q, "k": k, "v": v}, *rest)
    return as_traced(b, b.call("segment_attention", results, **arguments))


@lowers("latebind::segment_attention_backward")
def segment_attention_backward(b: Builder, *args: Any) -> list[Value | None]:
    tensors = dict(zip(("grad", "q", "k", "v", "out", "logsumexp"), args, strict=False))
    results = [b.value(tensors[name].shape, b.library_dtype(tensors["q"].dtype)) for name in "qkv"]
    arguments = _attention_arguments(b, tensors, *args[len(tensors) :])
    return as_traced(b, b.call("segment_attention_backward", results, **arguments))

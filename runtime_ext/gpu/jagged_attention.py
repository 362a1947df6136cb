"""Attention within the segments of contiguous [rows, heads, width] tensors, with no padding.

A block takes one tile of one segment's rows, for one head and one slice of the result's width, and
streams over the other side's rows. The grid follows from the row count, so no length is read.
A kernel is compiled for its widths, or for any width where it is given 0. Products take their operands
as they are stored, and sum in float32 at least.
"""

import functools
from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.functions import device_function, dot, store
from latebind.runtime_ext.gpu.kernel import Kernel
from latebind.runtime_ext.gpu.numbers import to_bits

Widths = tuple[int, int]  # of queries and keys, and of values

_NARROWEST_SLICE = 16


@device_function
def _own_tile(offsets: tl.tensor, segments: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This block's segment and first row. Segment `s` has the blocks from `offsets[s] // BLOCK + s` on."""
    block, low, high = tl.program_id(0), tl.full((), 0, tl.int64), segments.to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        is_before = tl.load(offsets + middle) // BLOCK + middle <= block
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    start = tl.load(offsets + low)
    tile = block - start // BLOCK - low
    return low, tl.where(tile < 0, tl.load(offsets + low + 1), start + tile * BLOCK)


@device_function
def _width(given: tl.tensor, FIXED: tl.constexpr) -> tl.tensor:
    return tl.full((), FIXED, tl.int32) if FIXED else given.to(tl.int32)


@device_function
def _rows(first: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A tile of rows: where this block's head of the first lies, the others from there, and which exist."""
    lanes, heads = tl.arange(0, BLOCK), tl.num_programs(1)
    place = tl.cast(first, tl.int64) * heads + tl.program_id(1)
    return place, lanes * heads, lanes < tl.minimum(stop - first, BLOCK).to(tl.int32)


@device_function
def _slice(
    x: tl.tensor, rows: tl.tensor, width: tl.tensor, first: tl.tensor, SLICE: tl.constexpr
) -> tl.tensor:
    place, steps, exist = rows
    columns = first + tl.arange(0, SLICE)[None, :]
    return x + place * width + (steps[:, None] * width + columns), exist[:, None] & (columns < width)


@device_function
def _load(
    x: tl.tensor, rows: tl.tensor, width: tl.tensor, first: tl.tensor, SLICE: tl.constexpr
) -> tl.tensor:
    pointers, mask = _slice(x, rows, width, first, SLICE)
    return tl.load(pointers, mask, 0.0)


@device_function
def _store(x: tl.tensor, value: tl.tensor, rows: tl.tensor, width: tl.tensor, SLICE: tl.constexpr) -> None:
    pointers, mask = _slice(x, rows, width, tl.program_id(2) * SLICE, SLICE)
    store(pointers, value, mask)


@device_function
def _weighted(total: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    return dot(weights.to(values.dtype), values, total, "tf32x3")


@device_function
def _products(
    total: tl.tensor,
    a: tl.tensor,
    own: tl.tensor,
    b: tl.tensor,
    other: tl.tensor,
    width: tl.tensor,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Adds the inner products of a tile of the rows of `a` with one of `b`."""
    for first in tl.range(0, width, SLICE, num_stages=1):
        right = tl.trans(_load(b, other, width, first, SLICE))
        total = dot(_load(a, own, width, first, SLICE), right, total, "tf32x3")
    return total


@device_function
def _lead(ahead: tl.tensor, causal: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """By how many lanes a visible key may follow its query, if the tile of queries is this far `ahead`."""
    return tl.where(causal != 0, tl.maximum(tl.minimum(ahead, BLOCK), -BLOCK), BLOCK).to(tl.int32)


def _forward(
    board: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    out_logsumexp: tl.tensor,
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    segments: tl.tensor,
    q_width: tl.tensor,
    v_width: tl.tensor,
    scale_bits: tl.tensor,
    causal: tl.tensor,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
) -> None:
    if tl.load(board) != 0:
        return
    segment, first_query = _own_tile(q_offsets, segments, BLOCK)
    q_start, q_stop = tl.load(q_offsets + segment), tl.load(q_offsets + segment + 1)
    k_start, k_stop = tl.load(kv_offsets + segment), tl.load(kv_offsets + segment + 1)
    if (first_query >= q_stop) | (k_start == k_stop):
        return
    wide: tl.constexpr = out_logsumexp.dtype.element_ty
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(wide)
    width, out_width = _width(q_width, Q_WIDTH), _width(v_width, V_WIDTH)
    queries, lanes = _rows(first_query, q_stop, BLOCK), tl.arange(0, BLOCK)
    diagonal = first_query - q_start + k_start
    top, total = tl.full((BLOCK,), float("-inf"), wide), tl.full((BLOCK,), 0, wide)
    result = tl.full((BLOCK, SLICE), 0, wide)
    last_key = tl.where(causal != 0, tl.minimum(k_stop, diagonal + BLOCK), k_stop)
    for first_key in tl.range(k_start, last_key, BLOCK, num_stages=1):
        keys = _rows(first_key, k_stop, BLOCK)
        scores = _products(tl.full((BLOCK, BLOCK), 0, wide), q, queries, k, keys, width, SLICE) * scale
        in_order = lanes[None, :] <= lanes[:, None] + _lead(diagonal - first_key, causal, BLOCK)
        scores = tl.where(keys[2][None, :] & in_order, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0, new_top)
        weights, fading = libdevice.exp(scores - base[:, None]), libdevice.exp(top - base)
        values = _load(v, keys, out_width, tl.program_id(2) * SLICE, SLICE)
        result = _weighted(result * fading[:, None], weights, values)
        top, total = new_top, total * fading + tl.sum(weights, 1)
    _store(out, result / total[:, None], queries, out_width, SLICE)
    is_writer = queries[2] & (tl.program_id(2) == 0)
    tl.store(out_logsumexp + queries[0] + queries[1], top + libdevice.log(total), is_writer)


def _backward(
    board: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    logsumexp: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    result: tl.tensor,
    segments: tl.tensor,
    q_width: tl.tensor,
    v_width: tl.tensor,
    scale_bits: tl.tensor,
    causal: tl.tensor,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    OF: tl.constexpr,
) -> None:
    """The gradient `OF` "q", "k" or "v". A block owns a tile of its rows, so none needs atomics."""
    if tl.load(board) != 0:
        return
    segment, first_own = _own_tile(q_offsets if OF == "q" else kv_offsets, segments, BLOCK)
    q_start, q_stop = tl.load(q_offsets + segment), tl.load(q_offsets + segment + 1)
    k_start, k_stop = tl.load(kv_offsets + segment), tl.load(kv_offsets + segment + 1)
    if first_own >= (q_stop if OF == "q" else k_stop):
        return
    wide: tl.constexpr = logsumexp.dtype.element_ty
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(wide)
    width, out_width = _width(q_width, Q_WIDTH), _width(v_width, V_WIDTH)
    lanes, column = tl.arange(0, BLOCK), tl.program_id(2) * SLICE
    total, zeros = tl.full((BLOCK, SLICE), 0, wide), tl.full((BLOCK, BLOCK), 0, wide)
    start, stop = k_start if OF == "q" else q_start, k_stop if OF == "q" else q_stop
    for first_other in tl.range(start, stop, BLOCK, num_stages=1):
        first_query, first_key = (
            first_own if OF == "q" else first_other,
            first_other if OF == "q" else first_own,
        )
        queries, keys = _rows(first_query, q_stop, BLOCK), _rows(first_key, k_stop, BLOCK)
        lead = _lead(first_query - q_start + k_start - first_key, causal, BLOCK)
        visible = queries[2][:, None] & keys[2][None, :] & (lanes[None, :] <= lanes[:, None] + lead)
        scores = _products(zeros, q, queries, k, keys, width, SLICE) * scale
        normaliser = tl.load(logsumexp + queries[0] + queries[1], queries[2], 0)
        weights = tl.where(visible, libdevice.exp(scores - normaliser[:, None]), 0)
        if OF == "v":
            total = _weighted(total, tl.trans(weights), _load(grad, queries, out_width, column, SLICE))
        else:
            expected = tl.full((BLOCK,), 0, wide)
            for first in tl.range(0, out_width, SLICE, num_stages=1):
                incoming = _load(grad, queries, out_width, first, SLICE).to(wide)
                expected += tl.sum(incoming * _load(result, queries, out_width, first, SLICE).to(wide), 1)
            by_weights = _products(zeros, grad, queries, v, keys, out_width, SLICE)
            by_scores = tl.where(visible, weights * (by_weights - expected[:, None]) * scale, 0)
            if OF == "q":
                total = _weighted(total, by_scores, _load(k, keys, width, column, SLICE))
            else:
                total = _weighted(total, tl.trans(by_scores), _load(q, queries, width, column, SLICE))
    own = _rows(first_own, q_stop if OF == "q" else k_stop, BLOCK)
    _store(out, total, own, out_width if OF == "v" else width, SLICE)


@functools.cache
def attention_kernels(dtype: torch.dtype, widths: Widths, is_backward: bool) -> list[Kernel]:
    """The tiles of wider dtypes are smaller, so that they fit in registers."""
    block, widest = {2: (64, 64), 4: (32, 32), 8: (16, 16)}[dtype.itemsize]
    covering = 1 << (max(*widths, _NARROWEST_SLICE) - 1).bit_length() if all(widths) else widest
    constants = {"SLICE": min(covering, widest), "Q_WIDTH": widths[0], "V_WIDTH": widths[1]}

    def kernel(function: Callable[..., None], tensors: int, **more: str) -> Kernel:
        elements = [*[torch.int64] * 3, torch.promote_types(dtype, torch.float32), *[dtype] * tensors]
        return Kernel(function, elements, block, constants | more)

    return [kernel(_backward, 6, OF=name) for name in "qkv"] if is_backward else [kernel(_forward, 4)]


def _launch(
    call: Call, kernel: Kernel, out: Tensor, tensors: tuple[Tensor, ...], numbers: tuple[int, ...]
) -> None:
    call.queue.run(Tensor.zero_, out)  # Rows outside every segment, and queries with no keys, stay 0.
    (rows, heads, width), segments = out.shape, numbers[0]
    if rows and heads and segments:
        grid = (rows // kernel.block + segments, heads, max(-(-width // kernel.constants["SLICE"]), 1))
        kernel.launch(call, grid, (call.board, *tensors), numbers)


def segment_attention(
    call: Call,
    out: Tensor,
    logsumexp: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    causal: bool,
    widths: Widths,
) -> None:
    call.queue.run(Tensor.zero_, logsumexp)
    numbers = (len(q_offsets) - 1, q.shape[2], v.shape[2], to_bits(scale), int(causal))
    (kernel,) = attention_kernels(q.dtype, widths, is_backward=False)
    _launch(call, kernel, out, (q_offsets, kv_offsets, logsumexp, out, q, k, v), numbers)


def segment_attention_backward(
    call: Call,
    *results: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    causal: bool,
    widths: Widths,
) -> None:
    numbers = (len(q_offsets) - 1, q.shape[2], v.shape[2], to_bits(scale), int(causal))
    for kernel, result in zip(attention_kernels(q.dtype, widths, is_backward=True), results, strict=True):
        _launch(call, kernel, result, (q_offsets, kv_offsets, logsumexp, result, grad, q, k, v, out), numbers)

"""Attention within the segments of contiguous [rows, heads, width] tensors, with no padding.

A block takes one tile of one segment's rows, for one head and one slice of the result's width, and
streams over the other side's rows. The grid follows from the row count, so no length is read.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.functions import device_function
from latebind.runtime_ext.gpu.kernel import Kernel, template
from latebind.runtime_ext.gpu.numbers import to_bits

_BLOCK, _SLICE_WIDTH = 32, 64
_SLICE = tl.constexpr(_SLICE_WIDTH)
_I64 = torch.int64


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
def _places(rows: tl.tensor) -> tl.tensor:
    """Where this block's head lies in a [rows, heads] tensor."""
    return rows * tl.num_programs(1) + tl.program_id(1)


@device_function
def _slice(rows: tl.tensor, stop: tl.tensor, width: tl.tensor, first: tl.tensor) -> tl.tensor:
    """The positions of a slice of these rows, and which of them exist."""
    columns = first + tl.arange(0, _SLICE)[None, :]
    return _places(rows)[:, None] * width + columns, (rows < stop)[:, None] & (columns < width)


@device_function
def _load_slice(
    x: tl.tensor, rows: tl.tensor, stop: tl.tensor, width: tl.tensor, first: tl.tensor
) -> tl.tensor:
    positions, mask = _slice(rows, stop, width, first)
    return tl.load(x + positions, mask, 0)


@device_function
def _store_slice(x: tl.tensor, value: tl.tensor, rows: tl.tensor, stop: tl.tensor, width: tl.tensor) -> None:
    positions, mask = _slice(rows, stop, width, tl.program_id(2) * _SLICE)
    tl.store(x + positions, value, mask)


@device_function
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        result = tl.dot(a, b, input_precision="tf32x3")
    else:
        result = tl.sum(a[:, :, None] * b[None, :, :], 1)
    return result


@device_function
def _products(
    a: tl.tensor,
    queries: tl.tensor,
    q_stop: tl.tensor,
    b: tl.tensor,
    keys: tl.tensor,
    k_stop: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The [queries, keys] inner products of rows of `a` and `b`."""
    total = tl.full((BLOCK, BLOCK), 0, a.dtype.element_ty)
    for first in range(0, width, _SLICE):
        right = tl.trans(_load_slice(b, keys, k_stop, width, first))
        total += _dot(_load_slice(a, queries, q_stop, width, first), right)
    return total


@device_function
def _visible(
    queries: tl.tensor,
    q_stop: tl.tensor,
    keys: tl.tensor,
    k_stop: tl.tensor,
    shift: tl.tensor,
    causal: tl.tensor,
) -> tl.tensor:
    in_order = (causal == 0) | (keys[None, :] <= queries[:, None] + shift)
    return (queries < q_stop)[:, None] & (keys < k_stop)[None, :] & in_order


@template(_I64, _I64, _I64, *[None] * 5, block=_BLOCK)
def forward_kernel(
    board: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    out: tl.tensor,
    out_logsumexp: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    segments: tl.tensor,
    width: tl.tensor,
    v_width: tl.tensor,
    scale_bits: tl.tensor,
    causal: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if tl.load(board) != 0:
        return
    segment, first_query = _own_tile(q_offsets, segments, BLOCK)
    q_start, q_stop = tl.load(q_offsets + segment), tl.load(q_offsets + segment + 1)
    k_start, k_stop = tl.load(kv_offsets + segment), tl.load(kv_offsets + segment + 1)
    if (first_query >= q_stop) | (k_start == k_stop):
        return
    dtype: tl.constexpr = q.dtype.element_ty
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)
    queries, shift = first_query + tl.arange(0, BLOCK), k_start - q_start
    top, total = tl.full((BLOCK,), float("-inf"), dtype), tl.full((BLOCK,), 0, dtype)
    result = tl.full((BLOCK, _SLICE), 0, dtype)
    last_key = tl.where(causal != 0, tl.minimum(k_stop, first_query + shift + BLOCK), k_stop)
    for first_key in range(k_start, last_key, BLOCK):
        keys = first_key + tl.arange(0, BLOCK).to(tl.int64)
        scores = _products(q, queries, q_stop, k, keys, k_stop, width, BLOCK) * scale
        scores = tl.where(_visible(queries, q_stop, keys, k_stop, shift, causal), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0, new_top)
        weights, fading = libdevice.exp(scores - base[:, None]), libdevice.exp(top - base)
        values = _load_slice(v, keys, k_stop, v_width, tl.program_id(2) * _SLICE)
        result = result * fading[:, None] + _dot(weights, values)
        top, total = new_top, total * fading + tl.sum(weights, 1)
    _store_slice(out, result / total[:, None], queries, q_stop, v_width)
    is_writer = (queries < q_stop) & (tl.program_id(2) == 0)
    tl.store(out_logsumexp + _places(queries), top + libdevice.log(total), is_writer)


@template(_I64, _I64, _I64, *[None] * 9, block=_BLOCK)
def backward_kernel(
    board: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    out_q: tl.tensor,
    out_k: tl.tensor,
    out_v: tl.tensor,
    grad: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    result: tl.tensor,
    logsumexp: tl.tensor,
    segments: tl.tensor,
    width: tl.tensor,
    v_width: tl.tensor,
    scale_bits: tl.tensor,
    causal: tl.tensor,
    by_keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A block owns a tile of queries, or of keys if `by_keys`, so no gradient needs atomics."""
    if tl.load(board) != 0:
        return
    if by_keys != 0:
        segment, first_own = _own_tile(kv_offsets, segments, BLOCK)
    else:
        segment, first_own = _own_tile(q_offsets, segments, BLOCK)
    q_start, q_stop = tl.load(q_offsets + segment), tl.load(q_offsets + segment + 1)
    k_start, k_stop = tl.load(kv_offsets + segment), tl.load(kv_offsets + segment + 1)
    if first_own >= tl.where(by_keys != 0, k_stop, q_stop):
        return
    dtype: tl.constexpr = q.dtype.element_ty
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)
    own, column = first_own + tl.arange(0, BLOCK), tl.program_id(2) * _SLICE
    by_scores, by_values = tl.full((BLOCK, _SLICE), 0, dtype), tl.full((BLOCK, _SLICE), 0, dtype)
    start, stop = tl.where(by_keys != 0, q_start, k_start), tl.where(by_keys != 0, q_stop, k_stop)
    for first_other in range(start, stop, BLOCK):
        other = first_other + tl.arange(0, BLOCK).to(tl.int64)
        queries, keys = tl.where(by_keys != 0, other, own), tl.where(by_keys != 0, own, other)
        visible = _visible(queries, q_stop, keys, k_stop, k_start - q_start, causal)
        scores = _products(q, queries, q_stop, k, keys, k_stop, width, BLOCK) * scale
        normaliser = tl.load(logsumexp + _places(queries), queries < q_stop, 0)
        weights = tl.where(visible, libdevice.exp(scores - normaliser[:, None]), 0)
        expected = tl.full((BLOCK,), 0, dtype)
        for first in range(0, v_width, _SLICE):
            incoming = _load_slice(grad, queries, q_stop, v_width, first)
            expected += tl.sum(incoming * _load_slice(result, queries, q_stop, v_width, first), 1)
        grad_weights = _products(grad, queries, q_stop, v, keys, k_stop, v_width, BLOCK)
        grad_scores = tl.where(visible, weights * (grad_weights - expected[:, None]) * scale, 0)
        if by_keys != 0:
            by_scores += _dot(tl.trans(grad_scores), _load_slice(q, queries, q_stop, width, column))
            by_values += _dot(tl.trans(weights), _load_slice(grad, queries, q_stop, v_width, column))
        else:
            by_scores += _dot(grad_scores, _load_slice(k, keys, k_stop, width, column))
    if by_keys != 0:
        _store_slice(out_k, by_scores, own, k_stop, width)
        _store_slice(out_v, by_values, own, k_stop, v_width)
    else:
        _store_slice(out_q, by_scores, own, q_stop, width)


def _launch(
    call: Call, kernel: Kernel, own: Tensor, width: int, tensors: tuple[Tensor, ...], numbers: tuple[int, ...]
) -> None:
    rows, heads, segments = *own.shape[:2], numbers[0]
    if rows and heads and segments:
        grid = (rows // _BLOCK + segments, heads, max(-(-width // _SLICE_WIDTH), 1))
        kernel.launch(call, grid, (call.board, *tensors), numbers)


def segment_attention(
    call: Call,
    *results: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    causal: bool,
) -> None:
    for result in results:  # Rows outside every segment, and queries with no keys, stay 0.
        call.queue.run(Tensor.zero_, result)
    numbers = (len(q_offsets) - 1, q.shape[2], v.shape[2], to_bits(scale), int(causal))
    _launch(call, forward_kernel(q.dtype), q, v.shape[2], (q_offsets, kv_offsets, *results, q, k, v), numbers)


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
) -> None:
    for result in results:
        call.queue.run(Tensor.zero_, result)
    tensors = (q_offsets, kv_offsets, *results, grad, q, k, v, out, logsumexp)
    numbers = (len(q_offsets) - 1, q.shape[2], v.shape[2], to_bits(scale), int(causal))
    _launch(call, backward_kernel(q.dtype), q, q.shape[2], tensors, (*numbers, 0))
    _launch(call, backward_kernel(q.dtype), k, max(q.shape[2], v.shape[2]), tensors, (*numbers, 1))

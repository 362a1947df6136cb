"""Routines on sorted edges and offsets."""

import torch
import triton.language as tl
from torch import Tensor

from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.functions import load, report
from latebind.runtime_ext.gpu.kernel import template


@template(torch.int64, None, None, block=256)
def search_kernel(
    out: tl.tensor,
    edges: tl.tensor,
    needles: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    steps: tl.tensor,
    right: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, active = lanes // width, lanes < total
    needle = load(needles + row * row_stride + lanes % width * stride, active)
    low = tl.full((BLOCK,), 0, tl.int64)
    high = low + length
    for _ in range(steps):
        middle, searching = (low + high) >> 1, active & (low < high)
        edge = load(edges + row * length + middle, searching)
        is_beyond = tl.where(right != 0, edge > needle, edge >= needle)  # As in ATen, false for NaN.
        low, high = tl.where(searching & ~is_beyond, middle + 1, low), tl.where(is_beyond, middle, high)
    tl.store(out + lanes, low, active)


def search(call: Call, out: Tensor, edges: Tensor, needles: Tensor, right: bool) -> None:
    total, length = out.numel(), edges.shape[1]
    numbers = (total, out.shape[1], *needles.stride(), length, length.bit_length(), int(right))
    search_kernel(edges.dtype)(call, total, (out, edges, needles), numbers)


@template(torch.int64, None, block=256)
def segment_ids_kernel(
    out: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    length: tl.tensor,
    steps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    low = tl.full((BLOCK,), 0, tl.int64)
    high = low + length
    for _ in range(steps):
        middle, searching = (low + high) >> 1, low < high
        is_beyond = tl.load(offsets + middle, searching, 0) > rows
        low, high = tl.where(searching & ~is_beyond, middle + 1, low), tl.where(is_beyond, middle, high)
    tl.store(out + rows, tl.where(low < length, low - 1, -1), rows < total)


def segment_ids(call: Call, out: Tensor, offsets: Tensor) -> None:
    total, length = out.numel(), offsets.numel()
    segment_ids_kernel(offsets.dtype)(call, total, (out, offsets), (total, length, length.bit_length()))


@template(torch.int64, torch.int64, None, block=256)
def checked_offsets_kernel(
    board: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    total: tl.tensor,
    stamp: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    active = lanes < length
    offset = tl.load(offsets + lanes * stride, active, 0)
    previous = tl.load(offsets + (lanes - 1) * stride, active & (lanes > 0), 0)
    report(board, stamp.to(tl.int64), active & ((offset < previous) | (offset > total)))
    tl.store(out + lanes, offset, active)


def checked_offsets(call: Call, out: Tensor, offsets: Tensor, total: int, stamp: int) -> None:
    numbers = (offsets.stride(0), len(offsets), total, stamp)
    checked_offsets_kernel(offsets.dtype)(call, len(offsets), (call.board, out, offsets), numbers)

"""A matrix product whose number of rows is on the board, so that the host need not wait for it."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from latebind.runtime_ext.gpu.call import Call
from latebind.runtime_ext.gpu.functions import dot, load, store
from latebind.runtime_ext.gpu.kernel import Kernel

_ROWS, _DEPTH = 64, 32


def _multiply_rows(
    board: tl.tensor,
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    bias: tl.tensor,
    slot: tl.tensor,
    rows_for_each: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    remaining = tl.load(board + slot) * rows_for_each - first
    if (tl.load(board) != 0) | (remaining <= 0):
        return
    rows = tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_row = rows < tl.minimum(remaining, BLOCK).to(tl.int32)
    total = tl.full((BLOCK, COLUMNS), 0, tl.float32)
    for start in range(0, K, DEPTH):
        terms = start + tl.arange(0, DEPTH)
        across, down = terms[None, :], terms[:, None]
        a = tl.load(left + first * K + (rows * K + across), has_row & (across < K), 0.0)
        b = tl.load(right + (down * K_STRIDE + columns * N_STRIDE), (down < K) & (columns < N), 0.0)
        total = dot(a, b, total, PRECISION)
    if HAS_BIAS:
        total += load(bias + columns, columns < N)
    store(out + first * N + (rows * N + columns), total, has_row & (columns < N))


@functools.cache
def kernel_for(
    dtype: torch.dtype, shape: tuple[int, int], strides: tuple[int, int], has_bias: bool, allows_tf32: bool
) -> Kernel:
    """`shape` and `strides` are those of the right operand. The left one and the result are contiguous."""
    constants = {
        "COLUMNS": 64 if dtype == torch.float32 else 128,
        "DEPTH": _DEPTH,
        **dict(zip(("K", "N", "K_STRIDE", "N_STRIDE"), (*shape, *strides), strict=True)),
        "HAS_BIAS": has_bias,
        "PRECISION": "tf32" if allows_tf32 else "tf32x3",
    }
    return Kernel(_multiply_rows, [torch.int64, *[dtype] * 4], _ROWS, constants)


def multiply_rows(
    call: Call, kernel: Kernel, room: int, tensors: tuple[Tensor, ...], slot: int, rows_for_each: int
) -> None:
    """Launches blocks for `room` rows. There are `rows_for_each` times the count in `slot`."""
    if room > 0:
        grid = -(-room // _ROWS), -(-kernel.constants["N"] // kernel.constants["COLUMNS"]), 1
        kernel.launch(call, grid, (call.board, *tensors), (slot, rows_for_each))

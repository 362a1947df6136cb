"""Matrix products with one matrix for each segment of rows, as in a mixture of experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators.segments import check_offsets
from latebind.lowering.library import products as reference


@torch.library.custom_op("latebind::segment_matmul", mutates_args=())
def segment_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """[rows, K] by [segments, K, N]: each row by its segment's matrix; 0 outside."""
    check_offsets(offsets, len(rows))
    return reference.segment_matmul([(len(rows), matrices.shape[2])], rows, matrices, offsets, False)[0]


@torch.library.custom_op("latebind::segment_outer_sum", mutates_args=())
def segment_outer_sum(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """[rows, K] and [rows, N] give [segments, K, N]: the sum of each segment's outer products."""
    check_offsets(offsets, len(left))
    shape = len(offsets) - 1, left.shape[1], right.shape[1]
    return reference.segment_outer_sum([shape], left, right, offsets)[0]


@segment_matmul.register_fake
def _(rows: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@segment_outer_sum.register_fake
def _(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty(offsets.shape[0] - 1, left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, matrices, offsets = ctx.saved_tensors
    return segment_matmul(grad, matrices.mT, offsets), segment_outer_sum(rows, grad, offsets), None


def _outer_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right, offsets = ctx.saved_tensors
    return segment_matmul(right, grad.mT, offsets), segment_matmul(left, grad, offsets), None


segment_matmul.register_autograd(_matmul_backward, setup_context=_save_operands)
segment_outer_sum.register_autograd(_outer_sum_backward, setup_context=_save_operands)

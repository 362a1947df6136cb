"""Matrix products with a jagged operand and a matrix for each row, which PyTorch pads or unbinds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators.segment_products import segment_matmul, segment_outer_sum
from latebind._capture.precision import autocast_operand, widened
from latebind._capture.rows import Rows
from latebind._capture.table import form, jagged
from latebind._torch_private.jagged import Jagged, is_jagged, jagged_values, same_ragged_size


@form(torch.nn.functional.linear, when=jagged)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not is_jagged(input) or Jagged.of(input).ragged_dim == input.dim() - 1:
        return NotImplemented
    return Jagged.of(input).wrap(torch.nn.functional.linear(jagged_values(input), weight, bias))


@form("matmul", "__matmul__", "bmm", when=jagged)
def matmul(input: Tensor, other: Tensor) -> Any:
    rank = input.dim()
    if is_jagged(input) and not is_jagged(other) and other.dim() == 2:
        return linear(input, other.T)
    if rank != other.dim() or rank < 3:
        return NotImplemented
    left, right = autocast_operand(input), autocast_operand(other)
    if left.dtype != right.dtype:
        return NotImplemented
    left_dim, right_dim = (Jagged.of(x).ragged_dim if is_jagged(x) else None for x in (left, right))
    if (left_dim, right_dim) == (rank - 1, rank - 2) and same_ragged_size(left, right):
        return _over_the_ragged_dim(Rows(left), Rows(right))
    if right_dim is None and left_dim != rank - 1:
        return _by_row_matrices(Rows(left), right)
    if left_dim is None and right_dim == rank - 1:
        return _by_row_matrices(Rows(right.transpose(-1, -2)), left.mT).transpose(-1, -2)
    return NotImplemented


def _over_the_ragged_dim(left: Rows, right: Rows) -> Tensor:
    torch._check(left.total == right.total)
    if left.values.dim() == 2:
        return segment_outer_sum(left.values, right.values, left.offsets)
    outer = widened(left.values)[..., :, None] * widened(right.values)[..., None, :]
    return left.reduce(outer, "sum").to(left.values.dtype)


def _by_row_matrices(rows: Rows, matrices: Tensor) -> Tensor:
    torch._check(rows.values.shape[-1] == matrices.shape[-2], lambda: "the inner sizes of a product differ")
    matrices = matrices.expand(rows.offsets.shape[0] - 1, *matrices.shape[1:])
    if rows.values.dim() == 2:
        return rows.wrap(segment_matmul(rows.values, matrices, rows.offsets))
    matrices = widened(matrices)
    if rows.dim < rows.values.dim() - 1:  # the ragged dimension is one of the product's batch dimensions
        torch._check(matrices.shape[rows.dim] == 1, lambda: "a dense size against a ragged one must be 1")
        matrices = matrices.squeeze(rows.dim).unsqueeze(-3)
    products = widened(rows.values)[..., None] * rows.spread(matrices)
    return rows.wrap(products.sum(-2).to(rows.values.dtype))

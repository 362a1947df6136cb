"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latebind.lowering.library.epilogue import finish
from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/products/matmul.h", xnnpack_on=("aarch64",))
def matmul(
    _: Shapes,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    frozen: bool,
    epilogue: dict[str, Any] | None = None,
) -> list[Tensor]:
    """[B, M, K] by [B, K, N], of any strides. If `frozen`, `right` and `bias` may be packed once."""
    return [finish(left @ right if bias is None else left @ right + bias, **epilogue or {})]


@routine("kernels/products/bfloat16_matmul.h", on_gpu=False)
def bfloat16_matmul(
    shapes: Shapes, left: Tensor, right: Tensor, bias: Tensor | None, epilogue: dict[str, Any] | None = None
) -> list[Tensor]:
    """`matmul` of bfloat16 operands. The sums, the bias and the result are float32."""
    return list(matmul(shapes, left.float(), right.float(), bias, False, epilogue))


def _spans(offsets: Tensor) -> Iterator[slice]:
    return map(slice, offsets[:-1].tolist(), offsets[1:].tolist())


@routine("kernels/products/segment_products.h", on_gpu=False)
def segment_matmul(
    shapes: Shapes, rows: Tensor, matrices: Tensor, offsets: Tensor, frozen: bool
) -> list[Tensor]:
    """[R, K] by [S, K, N]: each row by its segment's matrix; 0 outside the checked offsets."""
    result = rows.new_zeros(shapes[0])
    for span, matrix in zip(_spans(offsets), matrices, strict=True):
        result[span] = rows[span] @ matrix
    return [result]


@routine("kernels/products/segment_products.h", on_gpu=False)
def segment_outer_sum(shapes: Shapes, left: Tensor, right: Tensor, offsets: Tensor) -> list[Tensor]:
    """[R, K] and [R, N] give [S, K, N]: the sum of each segment's outer products."""
    products = [left[span].T @ right[span] for span in _spans(offsets)]
    return [torch.stack(products) if products else left.new_empty(shapes[0])]

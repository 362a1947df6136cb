"""Dense attention as one operator, so that its scores need never be stored. It has no gradient."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind.lowering.library import attention as reference


@torch.library.custom_op("latebind::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """Operands are [batch, heads, rows, width], and several heads of `q` may share one of `k` and `v`.

    `bias` broadcasts to the scores. A query that sees no key gives 0.
    """
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    (result,) = reference.attention(
        [], q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, scale, causal
    )
    return result.transpose(1, 2).contiguous()


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])

"""Dense attention."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/attention/attention.h", on_gpu=False)
def attention(
    _: Shapes, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> list[Tensor]:
    """Operands are [batch, rows, heads, width], and `bias` broadcasts to [batch, heads, queries, keys]."""
    k, v = (x.repeat_interleave(q.shape[2] // max(x.shape[2], 1), 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
    return [torch.einsum("bhqk,bkhd->bqhd", weights, v)]

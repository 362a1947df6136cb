"""The offsets of jagged tensors, and attention within their segments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine

_BAD_OFFSETS = "the offsets of a jagged tensor must not decrease, and must lie within its values"


@routine("kernels/segments.h", failure=_BAD_OFFSETS)
def checked_offsets(_: Shapes, offsets: Tensor, total: int) -> list[Tensor]:
    if offsets[0] < 0 or offsets[-1] > total or (offsets[1:] < offsets[:-1]).any():
        raise RuntimeError(_BAD_OFFSETS)
    return [offsets]


@routine("kernels/segments.h")
def segment_ids(shapes: Shapes, offsets: Tensor) -> list[Tensor]:
    """The segment of each row, or -1 for a row outside them all."""
    ids = torch.searchsorted(offsets, torch.arange(shapes[0][0]), right=True) - 1
    return [torch.where(ids < len(offsets) - 1, ids, -1)]


def _attention_weights(
    q: Tensor, k: Tensor, q_offsets: Tensor, kv_offsets: Tensor, scale: float, causal: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each segment with keys: its queries, its keys, and their scores as [heads, queries, keys]."""
    for segment in range(len(q_offsets) - 1):
        queries, keys = (slice(*ends[segment : segment + 2].tolist()) for ends in (q_offsets, kv_offsets))
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * scale
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
        if scores.numel():
            yield queries, keys, scores


@routine("kernels/attention/attention.h", takes_widths=True)
def segment_attention(shapes: Shapes, q: Tensor, k: Tensor, v: Tensor, **how: Any) -> list[Tensor]:
    """Attention within each segment of [rows, heads, width], and each query's log-sum-exp."""
    out, logsumexp = (q.new_zeros(shape) for shape in shapes)
    for queries, keys, scores in _attention_weights(q, k, **how):
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        logsumexp[queries] = scores.logsumexp(-1).T
    return [out, logsumexp]


@routine("kernels/attention/attention_backward.h", takes_widths=True)
def segment_attention_backward(
    shapes: Shapes, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, **how: Any
) -> list[Tensor]:
    grad_q, grad_k, grad_v = (q.new_zeros(shape) for shape in shapes)
    for queries, keys, scores in _attention_weights(q, k, **how):
        weights = (scores - logsumexp[queries].T[..., None]).exp()
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries])
        grad_weights = torch.einsum("qhd,khd->hqk", grad[queries], v[keys])
        grad_scores = weights * (grad_weights - (grad * out)[queries].sum(-1).T[..., None]) * how["scale"]
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries])
    return [grad_q, grad_k, grad_v]

"""Dense attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[2] // max(x.shape[2], 1), 2)


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, _for_each_head(k, q)) * scale + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)


@routine("kernels/attention/attention.h")
def attention(
    _: Shapes, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> list[Tensor]:
    """Operands are [batch, rows, heads, width], and `bias` broadcasts to [batch, heads, queries, keys]."""
    return [torch.einsum("bhqk,bkhd->bqhd", _weights(q, k, bias, scale, causal), _for_each_head(v, q))]


@routine("")
def attention_backward(_: Shapes, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, **how: Any) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`."""
    weights = _weights(q, k, **how)
    by_weights = torch.einsum("bqhd,bkhd->bhqk", grad, _for_each_head(v, q))
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdim=True)) * how["scale"]
    groups = k.shape[2], q.shape[2] // max(k.shape[2], 1)
    shared = (torch.einsum("bhqk,bqhd->bkhd", *pair) for pair in ((by_scores, q), (weights, grad)))
    by_queries = torch.einsum("bhqk,bkhd->bqhd", by_scores, _for_each_head(k, q))
    return [by_queries, *(x.unflatten(2, groups).sum(3) for x in shared)]


@routine("kernels/attention/attention.h", on_gpu=False)
def selected_attention(
    shapes: Shapes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    query_rows: Tensor,
    key_rows: Tensor | None,
    extents: tuple[int, int, int],
    **how: Any,
) -> list[Tensor]:
    """`attention` among some rows of a batch whose `extents` are its size, its queries and its keys.

    `q` and the result are [1, rows, heads, width], and `query_rows` has the place of each row in the batch,
    ascending. With `key_rows` the same holds for `k` and `v`. Without, they have the whole batch.
    """
    batch, queries, keys = extents

    def in_place(rows: Tensor, places: Tensor, length: int) -> Tensor:
        whole = rows.new_zeros(batch * length, *rows.shape[2:]).index_copy(0, places, rows[0])
        return whole.unflatten(0, (batch, length))

    if key_rows is not None:
        k, v = (in_place(each, key_rows, keys) for each in (k, v))
        is_given = in_place(torch.ones(1, len(key_rows), dtype=torch.bool), key_rows, keys)
        bias = torch.where(is_given[:, None, None], q.new_zeros(()) if bias is None else bias, -torch.inf)
    (whole,) = attention(shapes, in_place(q, query_rows, queries), k, v, bias, **how)
    return [whole.flatten(0, 1)[query_rows][None]]

"""Attention within each row of jagged queries, keys and values."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.forms.attention import share_heads
from latebind._capture.operators.segment_attention import segment_attention
from latebind._capture.operators.segments import segment_expand, segment_reduce
from latebind._capture.precision import autocast_operand, widened
from latebind._capture.rows import Rows
from latebind._capture.table import form, jagged
from latebind._torch_private.jagged import Jagged, is_jagged
from latebind._torch_private.symbols import known, read_size, require_all


@form(F.scaled_dot_product_attention, when=jagged)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    operands = (query, key, value)
    is_along_rows = all(
        is_jagged(x) and x.dim() in (3, 4) and Jagged.of(x).ragged_dim == x.dim() - 2 for x in operands
    )
    if attn_mask is not None or not is_along_rows:
        return NotImplemented
    queries, keys, values = map(Rows, operands)
    q, k, v = (autocast_operand(rows.values) for rows in (queries, keys, values))
    if not q.dtype == k.dtype == v.dtype:
        return NotImplemented
    q, k, v = (x[:, None] if x.dim() == 2 else x for x in (q, k, v))
    if enable_gqa:
        k, v = (share_heads(x, q.shape[1], 1) for x in (k, v))
    torch._check(query.shape[0] == key.shape[0], lambda: "queries and keys differ in their batch size")
    torch._check(k.shape[0] == v.shape[0], lambda: "keys and values differ in their lengths")
    if q.shape[1:] != k.shape[1:] or k.shape[1] != v.shape[1]:
        raise RuntimeError("queries, keys and values differ in their number or size of heads")
    if keys.layout.offsets is not values.layout.offsets:
        require_all(keys.offsets == values.offsets, "keys and values differ in their lengths")
    scale = float(int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if dropout_p or not known(v.shape[-1] == q.shape[-1]):
        result = _by_pairs(q, k, v, queries, keys, scale, is_causal, dropout_p)
    else:
        result, _ = segment_attention(q, k, v, queries.offsets, keys.offsets, scale, is_causal)
    return queries.wrap(result[:, 0] if query.dim() == 3 else result)


def _by_pairs(
    q: Tensor, k: Tensor, v: Tensor, queries: Rows, keys: Rows, scale: float, causal: bool, dropout: float
) -> Tensor:
    """Attention with its weights written out, one segment of pairs for each query."""
    seen = queries.spread(keys.offsets[1:] - keys.offsets[:-1])
    if causal:
        seen = seen.minimum(queries.positions() + 1)
    offsets = F.pad(seen.cumsum(0), (1, 0))
    pairs = read_size(offsets[-1])

    def spread(by_query: Tensor) -> Tensor:
        return segment_expand(by_query, offsets, pairs)

    key_rows = torch.arange(pairs, device=q.device) + spread(queries.spread(keys.offsets[:-1]) - offsets[:-1])
    scores = (spread(widened(q)) * widened(k)[key_rows]).sum(-1) * scale
    weights = (scores - spread(segment_reduce(scores.detach(), offsets, "amax"))).exp()
    weights = F.dropout(weights / spread(segment_reduce(weights, offsets, "sum")), dropout)
    return segment_reduce(weights[..., None] * widened(v)[key_rows], offsets, "sum").to(q.dtype)

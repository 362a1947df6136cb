"""Dense attention as two matrix products and a softmax."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.precision import autocast_operand, widened
from latebind._capture.table import dense, form, replaces


@replaces(torch.backends.mha.get_fastpath_enabled)
def _no_fused_layers() -> bool:
    """The fast path of PyTorch's transformer layers is one opaque operator, where we want its parts."""
    return False


def share_heads(x: Tensor, heads: int, dim: int) -> Tensor:
    """Repeat each key or value head for the group of query heads that uses it."""
    if heads % x.shape[dim]:
        raise RuntimeError("the number of heads in key and value must divide the number in query")
    return x.repeat_interleave(heads // x.shape[dim], dim)


@form(F.scaled_dot_product_attention, when=dense)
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
    query, key, value = map(autocast_operand, (query, key, value))
    mask = None if attn_mask is None else autocast_operand(attn_mask)
    dtype = query.dtype
    mask_fits = mask is None or mask.dtype in (torch.bool, torch.float32, dtype)
    if not (
        dtype == key.dtype == value.dtype and mask_fits and min(query.dim(), key.dim(), value.dim()) >= 2
    ):
        return NotImplemented  # PyTorch reports these
    if enable_gqa:
        key, value = (share_heads(x, query.shape[-3], -3) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, mask, is_causal, scale)
        # The safe one gives 0 for a query that sees no key.
        weights = scores.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(scores, -1)
        if dropout_p:
            weights = F.dropout(weights, dropout_p)
        return (weights @ widened(value)).to(dtype)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: Any) -> Tensor:
    scores = widened(query) @ widened(key).mT
    scores = scores / torch.sym_sqrt(query.shape[-1]) if scale is None else scores * scale
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if mask is None:
        return scores
    mask = mask.expand(scores.shape)
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@form(_FLASH, _FLASH.default, _FLASH.__name__, when=dense)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> Any:
    """PyTorch's decomposition returns the weights, where eager returns each query's log of their total."""
    if dropout_p or not (
        query.dim() == key.dim() == value.dim() == 4 and query.dtype == key.dtype == value.dtype
    ):
        return NotImplemented  # PyTorch reports these
    key, value = (share_heads(x, query.shape[1], 1) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        totals = _scores(query, key, attn_mask, is_causal, scale).detach().logsumexp(-1)
        result = attention(query, key, value, attn_mask, 0.0, is_causal, scale)
    return result, totals.masked_fill(totals == -math.inf, 0)

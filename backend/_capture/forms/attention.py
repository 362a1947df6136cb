"""Dense attention: one operator on a GPU and for inference on the CPU, else two products and a softmax."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.operators.attention import attention as fused_attention
from latebind._capture.precision import autocast_operand, widened
from latebind._capture.table import dense, form, replaces
from latebind._torch_private.symbols import is_late, known

# The kernel has a query in each lane of a vector.
_LEAST_FUSED_QUERIES = 4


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
    if not dropout_p and _can_fuse(query, key, value, mask, scale, enable_gqa):
        return _fused(query, key, value, mask, is_causal, scale).to(dtype)
    if dropout_p and query.is_cuda and not is_late(query, key, value):
        return NotImplemented  # Only PyTorch's fused kernel draws the numbers that eager does.
    if enable_gqa:
        key, value = (share_heads(x, query.shape[-3], -3) for x in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, mask, is_causal, scale)
        # The safe one gives 0 for a query that sees no key.
        weights = scores.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(scores, -1)
        if dropout_p:
            weights = F.dropout(weights, dropout_p)
        return (weights @ widened(value)).to(dtype)


def _can_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: Any, shares_heads: bool) -> bool:
    without_gradient = (mask,) if q.is_cuda else (q, k, v, mask)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in without_gradient):
        return False
    if not ((q.is_cpu or q.is_cuda) and q.is_floating_point() and 3 <= q.dim() == k.dim() == v.dim() <= 4):
        return False
    if q.is_cuda and mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return False
    # Batches and heads that might broadcast are left to the matrix products.
    same = [
        *zip(k.shape[:-2], v.shape[:-2], strict=True),
        *zip(q.shape[: -2 - shares_heads], k.shape, strict=False),
    ]
    return (
        all(known(a == b) for a, b in same)
        and (mask is None or mask.dim() <= q.dim())
        and not isinstance(scale, torch.SymInt | torch.SymFloat)
        and not (q.is_cpu and isinstance(q.shape[-2], int) and q.shape[-2] < _LEAST_FUSED_QUERIES)
    )


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    rank = q.dim()
    q, k, v = ((widened(x) if x.is_cpu else x)[(None,) * (4 - rank)] for x in (q, k, v))
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        mask = mask.to(q.dtype)[(None,) * (4 - mask.dim())]
    result = fused_attention(q, k, v, mask, scale, causal)
    return result if rank == 4 else result[0]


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

"""Dense attention as one operator, so that its scores need never be stored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind.lowering.library import attention as reference


def _scale_for(q: Tensor, given: float | None) -> float:
    return max(q.shape[3], 1) ** -0.5 if given is None else given


@torch.library.custom_op("latebind::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """Operands are [batch, heads, rows, width], and several heads of `q` may share one of `k` and `v`.

    `bias` broadcasts to the scores. A query that sees no key gives 0.
    """
    scale = _scale_for(q, scale)
    (result,) = reference.attention(
        [], q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias, scale, causal
    )
    return result.transpose(1, 2).contiguous()


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


@torch.library.custom_op("latebind::attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`bias` gets no gradient."""
    operands = (x.transpose(1, 2) for x in (grad, q, k, v))
    gradients = reference.attention_backward(
        [], *operands, bias=bias, scale=_scale_for(q, scale), causal=causal
    )
    by_q, by_k, by_v = (x.transpose(1, 2).contiguous() for x in gradients)
    return by_q, by_k, by_v


@attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


attention.register_autograd(_backward, setup_context=_save)

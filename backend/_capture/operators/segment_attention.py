"""Attention in which each segment of queries sees its own segment of keys and values.

Operands are [rows, heads, features]. Under `causal`, query i of a segment sees its keys 0 to i. A query
that sees no key, or lies outside every segment, gives 0 and a logsumexp of -inf.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators.segments import check_offsets


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _segment_scores(
    q: Tensor, k: Tensor, q_offsets: Tensor, kv_offsets: Tensor, scale: float, causal: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each segment's query rows, key rows and [heads, queries, keys] scores."""
    check_offsets(q_offsets, len(q))
    check_offsets(kv_offsets, len(k))
    if len(q_offsets) != len(kv_offsets):
        raise RuntimeError("queries and keys must have the same number of segments")
    spans = ([slice(*ends) for ends in itertools.pairwise(o.tolist())] for o in (q_offsets, kv_offsets))
    for queries, keys in zip(*spans, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[queries], k[keys]) * scale
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        yield queries, keys, scores


@torch.library.custom_op("latebind::segment_attention", mutates_args=())
def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the scores' logsumexp as [rows, heads] in at least float32."""
    dtype = q.dtype
    q, k, v = (operand.to(_accumulator(dtype)) for operand in (q, k, v))
    out, logsumexp = q.new_zeros(q.shape), q.new_full(q.shape[:2], -math.inf)
    for queries, keys, scores in _segment_scores(q, k, q_offsets, kv_offsets, scale, causal):
        out[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        logsumexp[queries] = scores.logsumexp(-1).T
    return out.to(dtype), logsumexp


@torch.library.custom_op("latebind::segment_attention_backward", mutates_args=())
def segment_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = q.dtype
    grad, q, k, v, out = (operand.to(_accumulator(dtype)) for operand in (grad, q, k, v, out))
    grad_q, grad_k, grad_v = (operand.new_zeros(operand.shape) for operand in (q, k, v))
    for queries, keys, scores in _segment_scores(q, k, q_offsets, kv_offsets, scale, causal):
        weights = (scores - logsumexp[queries].T[..., None]).exp()
        grad_weights = torch.einsum("qhd,khd->hqk", grad[queries], v[keys])
        expected = (grad[queries] * out[queries]).sum(-1).T[..., None]
        grad_scores = weights * (grad_weights - expected) * scale
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries])
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights, grad[queries])
    return grad_q.to(dtype), grad_k.to(dtype), grad_v.to(dtype)


@segment_attention.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=_accumulator(q.dtype))


@segment_attention_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, q_offsets, kv_offsets, ctx.scale, ctx.causal = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(q, k, v, *output, q_offsets, kv_offsets)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = segment_attention_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.causal)
    return *grads, None, None, None, None


segment_attention.register_autograd(_backward, setup_context=_save)

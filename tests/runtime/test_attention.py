"""Attention within segments against eager's dense attention on each segment."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from runtime.harness import FLOATS, Kernels, assert_near, blank, fenced, view

SOURCE = r"""
#include "latebind/kernels/attention/attention.h"
#include "latebind/kernels/attention/attention_backward.h"
#define IN(T) View<const T, 3>&
#define SEGMENTS const i64 *q_offsets, const i64 *kv_offsets, i64 segments, f64 scale, i64 causal
#define ENTRY(T)                                                                                          \
  extern "C" const char* forward_##T(View<T, 3>& out, View<T, 2>& logsumexp, IN(T) q, IN(T) k, IN(T) v,   \
                                     SEGMENTS) {                                                          \
    RUN(segment_attention(host, out, logsumexp, q, k, v, q_offsets, kv_offsets, segments, scale, causal)); \
  }                                                                                                       \
  extern "C" const char* backward_##T(View<T, 3>& grad_q, View<T, 3>& grad_k, View<T, 3>& grad_v,         \
                                      IN(T) grad_out, IN(T) q, IN(T) k, IN(T) v, IN(T) out,               \
                                      View<const T, 2>& logsumexp, SEGMENTS) {                            \
    RUN(segment_attention_backward(host, grad_q, grad_k, grad_v, grad_out, q, k, v, out, logsumexp,       \
                                   q_offsets, kv_offsets, segments, scale, causal));                      \
  }
"""
# Lengths of queries and of keys, heads, the width of queries and keys, and the width of values.
SHAPES = {
    "none": ([], [], 2, 4, 4),
    "empty": ([0, 3, 0, 1], [0, 0, 2, 1], 2, 1, 1),
    "short": (list(range(40)), list(range(40)), 4, 32, 32),
    "unequal": ([70, 5, 130, 1], [9, 140, 129, 300], 3, 13, 21),
    "one long": ([3, 333, 2], [2, 400, 0], 1, 24, 70),
    "few keys": ([700], [10], 1, 64, 8),
}


@pytest.fixture(scope="module")
def kernels() -> Kernels:
    return Kernels(SOURCE, FLOATS)


def eager(
    inputs: list[torch.Tensor], q_offsets: torch.Tensor, kv_offsets: torch.Tensor, scale: float, causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = (x.transpose(0, 1) for x in inputs)
    out, logsumexp = q.new_zeros(*q.shape[:2], v.shape[2]), q.new_zeros(q.shape[:2])
    bounds = zip(itertools.pairwise(q_offsets.tolist()), itertools.pairwise(kv_offsets.tolist()), strict=True)
    for rows, keys in ((slice(*a), slice(*b)) for a, b in bounds if b[0] < b[1]):
        operands = (q[:, rows], k[:, keys], v[:, keys])
        out[:, rows] = F.scaled_dot_product_attention(*operands, is_causal=causal, scale=scale)
        scores = (q[:, rows] @ k[:, keys].mT * scale).detach()
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1) & causal
        logsumexp[:, rows] = scores.masked_fill(hidden, -torch.inf).logsumexp(-1)
    return out.transpose(0, 1), logsumexp.T


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("margin", [0, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_forward_and_backward(
    kernels: Kernels, dtype: torch.dtype, causal: bool, margin: int, shape: str
) -> None:
    torch.manual_seed(0)
    queries, keys, heads, width, v_width = SHAPES[shape]
    q_offsets, kv_offsets = (torch.tensor([margin, *lengths]).cumsum(0) for lengths in (queries, keys))

    def operand(offsets: torch.Tensor, width: int) -> torch.Tensor:
        rows = int(offsets[-1]) + margin
        x = torch.randn(heads, rows, width, dtype=dtype).transpose(0, 1)
        x[:margin] = x[rows - margin :] = torch.nan
        return fenced(x if margin else x.contiguous())

    inputs = [operand(q_offsets, width), operand(kv_offsets, width), operand(kv_offsets, v_width)]
    grad_out, scale = operand(q_offsets, v_width), width**-0.5
    out, logsumexp = blank(*grad_out.shape, dtype=dtype), blank(*grad_out.shape[:2], dtype=dtype)
    grads = [blank(*x.shape, dtype=dtype) for x in inputs]
    segments = (q_offsets, kv_offsets, len(queries), scale, causal)
    kernels.call("forward", dtype, *map(view, (out, logsumexp, *inputs)), *segments)
    kernels.call("backward", dtype, *map(view, (*grads, grad_out, *inputs, out, logsumexp)), *segments)

    leaves = [x.to(torch.float64, copy=True).requires_grad_() for x in inputs]
    expected_out, expected_logsumexp = eager(leaves, q_offsets, kv_offsets, scale, causal)
    assert_near(out, expected_out.detach())
    assert_near(logsumexp, expected_logsumexp)
    if queries:
        expected_out.backward(grad_out.double())
    for actual, leaf in zip(grads, leaves, strict=True):
        assert_near(actual, torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)


def test_extreme_scores(kernels: Kernels) -> None:
    q, k, v = torch.rand(3, 300, 1, 4) + 0.5
    q[0], q[1], q[2] = torch.nan, -torch.inf, 1e6
    k[:150] *= 1e-3
    offsets, out, logsumexp = torch.tensor([0, 300]), torch.empty(300, 1, 4), torch.empty(300, 1)
    kernels.call("forward", q.dtype, *map(view, (out, logsumexp, q, k, v)), offsets, offsets, 1, 1.0, False)
    assert_near(out, eager([q.double(), k.double(), v.double()], offsets, offsets, 1.0, False)[0])

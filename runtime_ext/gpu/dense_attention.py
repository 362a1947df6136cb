"""Dense attention through PyTorch's fused kernels, which store no scores."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind.runtime_ext.gpu.call import Call


def attention(
    call: Call, out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> None:
    if out.numel() and k.shape[1]:
        call.queue.run(_forward, out, q, k, v, bias, scale, causal)
    else:
        call.queue.run(Tensor.zero_, out)


def attention_backward(
    call: Call,
    *results: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
) -> None:
    if grad.numel() and k.shape[1]:
        call.queue.run(_backward, *results, grad, q, k, v, bias, scale, causal)
    else:
        for result in results:
            call.queue.run(Tensor.zero_, result)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Operands are [batch, rows, heads, width]. Each step spares PyTorch its unfused path."""
    q, k, v = (_with_dense_rows(x.transpose(1, 2)) for x in (q, k, v))
    if k.shape[1] != q.shape[1] and (bias is not None or q.dtype.itemsize > 2):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if bias is not None:
        bias = _with_dense_rows(bias.expand(*bias.shape[:3], k.shape[2]))
        if causal:
            is_later = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
            bias, causal = torch.where(is_later, -math.inf, bias), False
    result = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )
    return result.transpose(1, 2)


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _forward(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, causal: bool
) -> None:
    out.copy_(_attend(q, k, v, bias, scale, causal))


def _backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
) -> None:
    """It runs forward again: what that saves depends on the kernel that PyTorch picks for these sizes."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    with torch.enable_grad():
        gradients = torch.autograd.grad(_attend(q, k, v, bias, scale, causal), (q, k, v), grad)
    for result, gradient in zip((grad_q, grad_k, grad_v), gradients, strict=True):
        result.copy_(gradient)

"""Contractions and distances, whose PyTorch versions choose their method by size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.forms.broadcasting import common_size
from latebind._capture.table import form
from latebind._torch_private.symbols import match_sizes


@form(torch.tensordot)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Any:
    if isinstance(dims, Tensor) or out is not None:
        return NotImplemented
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    a_summed, b_summed = ([dim % x.dim() for dim in dims] for x, dims in zip((a, b), summed, strict=True))
    for i, j in zip(a_summed, b_summed, strict=True):  # A size of 1 broadcasts.
        size = common_size(a.shape[i], b.shape[j])
        a, b = (x.expand([size if dim == n else -1 for dim in range(x.dim())]) for x, n in ((a, i), (b, j)))
    a_kept = [dim for dim in range(a.dim()) if dim not in a_summed]
    b_kept = [dim for dim in range(b.dim()) if dim not in b_summed]
    a_shape, b_shape = [a.shape[dim] for dim in a_kept], [b.shape[dim] for dim in b_kept]
    inner = math.prod(a.shape[dim] for dim in a_summed)
    left = a.permute([*a_kept, *a_summed]).reshape(math.prod(a_shape), inner)
    right = b.permute([*b_summed, *b_kept]).reshape(inner, math.prod(b_shape))
    return (left @ right).reshape([*a_shape, *b_shape])


@form("inner")
def inner(input: Tensor, other: Tensor) -> Any:
    if not (input.dim() and other.dim()):
        return NotImplemented
    torch._check(input.shape[-1] == other.shape[-1], lambda: "inner needs last dimensions of one size")
    return torch.tensordot(input, other, ([-1], [-1]))


@form(torch.bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if input1.dim() == input2.dim():
        match_sizes(input1.shape[:-1], input2.shape[:-1], "bilinear needs inputs of one batch shape")
    return NotImplemented


@form(torch.linalg.multi_dot)
def multi_dot(tensors: Sequence[Tensor]) -> Any:
    """PyTorch chooses an order by the sizes."""
    is_valid = (
        len(tensors) > 1 and all(x.dim() == 2 for x in tensors[1:-1]) and all(x.dim() <= 2 for x in tensors)
    )
    return functools.reduce(torch.matmul, tensors) if is_valid else NotImplemented


@form(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    """The differences are never stored: they fuse into the norm."""
    if min(x1.dim(), x2.dim()) < 2 or not 0 <= p < math.inf:
        return NotImplemented
    torch._check(x1.shape[-1] == x2.shape[-1], lambda: "X1 and X2 must have the same number of columns")
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)

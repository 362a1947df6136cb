"""Grouped matrix products on the CPU. PyTorch can trace them only in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators.segment_products import segment_matmul, segment_outer_sum
from latebind._capture.table import dense, form


@form("_grouped_mm", when=dense)
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Any:
    is_plain = bias is None and input.dtype == mat2.dtype and out_dtype in (None, input.dtype)
    if not (is_plain and input.is_cpu and input.is_floating_point()):
        return NotImplemented
    ranks = input.dim(), mat2.dim()
    if offs is None:
        return torch.bmm(input, mat2) if ranks == (3, 3) else NotImplemented
    if offs.dim() != 1 or offs.is_floating_point():
        return NotImplemented
    offsets = torch.nn.functional.pad(offs.long(), (1, 0))
    match ranks:
        case 2, 3:
            return segment_matmul(input, mat2, offsets)
        case 3, 2:
            return segment_matmul(mat2.T, input.mT, offsets).T.contiguous()
        case 2, 2:
            return segment_outer_sum(input.T, mat2, offsets)
    return NotImplemented


@form("transformers::grouped_mm_fallback", when=dense)
def grouped_mm_of_transformers(_: Any, input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    """Every mixture of experts in transformers calls this operator when it is compiled."""
    return grouped_mm(input, weight, offs)

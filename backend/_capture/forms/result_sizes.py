"""Operators whose shape functions claim what is not true of their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import dense, form, shape_rule
from latebind._torch_private.symbols import new_size


@shape_rule("torchvision::nms", when=dense)
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision promises at least two boxes."""
    torch._check(dets.dim() == 2 and scores.dim() == 1, lambda: "nms takes [N, 4] boxes and [N] scores")
    return dets.new_empty(new_size(), dtype=torch.int64)


@form("unique_consecutive", when=dense)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """PyTorch's shape function gives the wrong rank for a dimension that counts from the end."""
    if dim is None or not -input.dim() <= dim < 0:
        return NotImplemented
    return torch.unique_consecutive(input, return_inverse, return_counts, dim + input.dim())

"""Operators whose shape functions claim what is not true of their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.table import dense, form, late, shape_rule
from latebind._torch_private.patches.shapes.abbreviations import has_abbreviation
from latebind._torch_private.symbols import new_size

aten = torch.ops.aten


@shape_rule("torchvision::nms", when=dense)
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision promises at least two boxes."""
    torch._check(dets.dim() == 2 and scores.dim() == 1, lambda: "nms takes [N, 4] boxes and [N] scores")
    return dets.new_empty(new_size(), dtype=torch.int64)


@shape_rule(
    *(op.default for op in (aten.copy, aten.diagonal_scatter, aten.select_scatter, aten.slice_scatter)),
    when=lambda arguments: late(arguments) or has_abbreviation(arguments),
)
def written_into(target: Tensor, *_: Any, **__: Any) -> Any:
    """PyTorch's asserts that the target has elements, and guards on whether a resized image fills it."""
    if any(isinstance(stride, int) and stride == 0 for stride in target.stride()):
        return NotImplemented
    return torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device=target.device)


@form("unique_consecutive", when=dense)
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """PyTorch's shape function gives the wrong rank for a dimension that counts from the end."""
    if dim is None or not -input.dim() <= dim < 0:
        return NotImplemented
    return torch.unique_consecutive(input, return_inverse, return_counts, dim + input.dim())

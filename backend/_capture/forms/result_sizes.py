"""Operators of other libraries whose shape functions claim more than is true of their results."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind._capture.table import dense, shape_rule
from latebind._torch_private.symbols import new_size


@shape_rule("torchvision::nms", when=dense)
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision promises at least two boxes."""
    torch._check(dets.dim() == 2 and scores.dim() == 1, lambda: "nms takes [N, 4] boxes and [N] scores")
    return dets.new_empty(new_size(), dtype=torch.int64)

"""torchvision's `batched_nms` as one operator. As a function, it branches and loops on the data."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor
from torch.types import Number

from latebind._torch_private.symbols import new_size


@torch.library.custom_op("latebind::batched_nms", mutates_args=())
def batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: Number) -> Tensor:
    return importlib.import_module("torchvision.ops").batched_nms(boxes, scores, groups, threshold)


@batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: Number) -> Tensor:
    return boxes.new_empty(new_size(), dtype=torch.int64)

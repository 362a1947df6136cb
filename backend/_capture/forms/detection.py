"""torchvision's detection operators. They are named by strings, as torchvision may not be installed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from latebind._capture.table import dense, form, replaces


@form(
    *(f"torchvision::{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")), when=dense
)
def pool_regions(op: Any, input: Tensor, rois: Tensor, spatial_scale: Any, *settings: Any) -> Any:
    """The operators need a constant scale. All that they do with it is to multiply the corners."""
    if not isinstance(spatial_scale, torch.SymFloat) or input.is_quantized:
        return NotImplemented
    if torch.is_autocast_enabled(rois.device.type) and rois.dtype != torch.float64:
        rois = rois.float()
    scale = torch.scalar_tensor(spatial_scale, dtype=rois.dtype, device=rois.device)
    return op(input, torch.cat([rois[:, :1], rois[:, 1:] * scale], 1), 1.0, *settings)


@replaces("torchvision.ops.boxes.batched_nms")
def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """torchvision chooses a method by the number of boxes. They round differently, so we choose alike."""

    def all_at_once(boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
        largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
        moved_apart = boxes + (groups.to(boxes) * (largest + 1))[:, None]
        return torch.ops.torchvision.nms(moved_apart, scores, iou_threshold)

    def group_by_group(boxes: Tensor, scores: Tensor, groups: Tensor) -> Tensor:
        names = torch.unique(groups)

        def step(done: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
            members = (groups == names.index_select(0, done[None])).nonzero()[:, 0]
            survivors = torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)
            return done + 1, is_kept.index_fill(0, members[survivors], True)

        start = (torch.zeros((), dtype=torch.int64, device=scores.device), torch.zeros_like(scores).bool())
        _, is_kept = torch.while_loop(lambda done, _: done < names.shape[0], step, start)
        kept = is_kept.nonzero()[:, 0]
        return kept[scores[kept].argsort(descending=True, stable=True)]

    operands = (boxes.detach(), scores.detach(), idxs.detach())
    few = 4000 if boxes.device.type == "cpu" else 100_000
    if statically_known_true(boxes.numel() <= few):
        return all_at_once(*operands)
    if statically_known_true(boxes.numel() > few):
        return group_by_group(*operands)
    return torch.cond(boxes.numel() <= few, all_at_once, group_by_group, operands)

"""torchvision's detection operators. They are named by strings, as torchvision may not be installed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from latebind._capture.operators import suppression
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
    if boxes.dtype not in (torch.float32, torch.float64) or (boxes.dim(), scores.dim(), idxs.dim()) != (
        2,
        1,
        1,
    ):
        import torchvision

        return torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold)
    return suppression.batched_nms(boxes.detach(), scores.detach(), idxs.detach(), iou_threshold)

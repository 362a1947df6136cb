"""Sorting, searching and suppression."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind.lowering.library.registry import Shapes, routine


@routine("kernels/sort.h")
def sort(shapes: Shapes, rows: Tensor, descending: bool) -> list[Tensor]:
    """The start of each row in stable order, and the positions that those elements had."""
    return [part[:, : shapes[0][1]] for part in rows.sort(dim=1, descending=descending, stable=True)]


@routine("kernels/ranks.h", on_gpu=False)
def dense_ranks(_: Shapes, keys: Tensor) -> list[Tensor]:
    """For contiguous int64 keys: how many distinct keys are less than each, and how many there are."""
    distinct, ranks = keys.unique(return_inverse=True)
    return [ranks, torch.tensor(len(distinct))]


@routine("kernels/search.h")
def search(_: Shapes, edges: Tensor, needles: Tensor, right: bool) -> list[Tensor]:
    """Where each needle belongs in its row of sorted, contiguous edges."""
    if edges.dtype == torch.bool:
        edges, needles = edges.int(), needles.int()
    return [torch.searchsorted(edges, needles.contiguous(), right=right)]


@routine("kernels/nms.h")
def suppress(_: Shapes, boxes: Tensor, threshold: float) -> list[Tensor]:
    """Which boxes, taken in order, overlap no earlier survivor by more than `threshold`."""
    keep, areas = torch.ones(len(boxes), dtype=torch.bool), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i, box in enumerate(boxes):
        if keep[i]:
            sides = torch.minimum(box[2:], boxes[:, 2:]) - torch.maximum(box[:2], boxes[:, :2])
            shared = sides.clamp_min(0).prod(1)
            keep[i + 1 :] &= ~((shared / (areas[i] + areas - shared)).double() > threshold)[i + 1 :]
    return [keep]

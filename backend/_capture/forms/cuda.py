"""Calls that PyTorch sends to cuDNN or to a fused kernel on CUDA, written as they are for the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.forms.losses import MEAN, SUM
from latebind._capture.precision import widened
from latebind._capture.table import form, on_cuda

aten = torch.ops.aten


@form(torch.grid_sampler, when=on_cuda)
def grid_sampler(input: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(input.dtype, grid.dtype)
        input, grid = input.to(dtype), grid.to(dtype)
    return (aten.grid_sampler_2d if input.dim() == 4 else aten.grid_sampler_3d)(input, grid, *settings)


@form(torch.ctc_loss, when=on_cuda)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    durations: Any,
    counts: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Any:
    """PyTorch would read the lengths, to see whether cuDNN can take them."""
    if not isinstance(durations, Tensor):
        return NotImplemented
    is_batched = log_probs.dim() == 3
    batch = log_probs if is_batched else log_probs.unsqueeze(1)
    targets, durations, counts = (
        x.to(batch.device) for x in (targets, durations.flatten(), counts.flatten())
    )
    losses = aten._ctc_loss.Tensor(batch, targets, durations, counts, blank, zero_infinity)[0]
    losses = losses.where(losses != torch.inf, 0) if zero_infinity else losses
    if reduction == MEAN:
        return (losses / counts.clamp_min(1)).mean()
    return losses.sum() if reduction == SUM else losses if is_batched else losses[0]


@form(torch.rms_norm, when=on_cuda)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    rank, x = len(normalized_shape), widened(input)
    shapes = [input.shape[-rank:], *([] if weight is None else [weight.shape])]
    if not input.is_floating_point() or any(tuple(each) != tuple(normalized_shape) for each in shapes):
        return NotImplemented  # PyTorch reports these
    mean = x.square().mean([*range(-rank, 0)], keepdim=True)
    result = x * (mean + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(input.dtype)

"""The dtypes in which forms compute, so that they round as the operators they stand for."""

from __future__ import annotations

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """Half-precision operators compute in float32 and round once."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def autocast_operand(x: Tensor) -> Tensor:
    """The tensor as autocast hands it to a matrix product."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x

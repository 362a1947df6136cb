"""The pointwise steps that a matmul or a convolution may end with."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"clamp": torch.clamp, "gelu": F.gelu, "silu": F.silu}


def finish(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    limits: tuple[float, ...] = (),
) -> Tensor:
    """`activation(x * scale + shift + residual, *limits)`. The vectors run along the last dimension."""
    x = x if scale is None else x * scale
    x = x if shift is None else x + shift
    x = x if residual is None else x + residual
    return x if activation is None else _ACTIVATIONS[activation](x, *limits)

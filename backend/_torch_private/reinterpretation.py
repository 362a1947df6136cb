"""Another tensor over a tensor's memory, which autograd does not take for a view of it."""

from __future__ import annotations

from collections.abc import Callable

import torch

# Takes sizes, strides, and how many elements to add to the storage offset.
reinterpret_tensor: Callable[[torch.Tensor, tuple[int, ...], tuple[int, ...], int], torch.Tensor] = (
    torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
)

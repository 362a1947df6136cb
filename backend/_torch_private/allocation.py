"""The cheapest way to allocate a CPU tensor from Python: it skips the dispatcher."""

from __future__ import annotations

from collections.abc import Callable

import torch

# Sizes and strides must be tuples.
empty_strided_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)

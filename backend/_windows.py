"""How a native host returns a view of a tensor."""

from __future__ import annotations

import torch

from latebind._torch_private.allocation import empty_strided_cpu
from latebind._torch_private.reinterpretation import reinterpret_tensor


def window(
    owner: torch.Tensor, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> torch.Tensor:
    """The memory of `owner` from `offset` on, as another tensor."""
    if 0 in sizes:
        offset = 0  # It may point anywhere.
    if dtype == owner.dtype:
        return reinterpret_tensor(owner, sizes, strides, offset)
    start = int(owner.storage_offset()) * owner.element_size() // dtype.itemsize
    return empty_strided_cpu((0,), (1,), dtype).set_(owner.untyped_storage(), start + offset, sizes, strides)

"""Whether real tensors have memory in common."""

from __future__ import annotations

import torch
from torch import Tensor

from latebind._torch_private.storage import has_data


def byte_range(tensor: Tensor) -> range:
    """From its first byte to its last. Empty if it has no memory."""
    if not has_data(tensor) or tensor.numel() == 0:
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def intersect(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Exact, so two columns of one matrix do not."""
    ranges = byte_range(first), byte_range(second)
    if first.device != second.device or not intersect(*ranges):
        return False
    start = min(each.start for each in ranges)
    marks = torch.zeros(max(each.stop for each in ranges) - start, dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        return marks.as_strided([*tensor.shape, width], [*strides, 1], tensor.data_ptr() - start)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())

"""What native code may read and write: tensors that are plain dense memory."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from torch.autograd import forward_ad

from latebind._torch_private import tensor_kinds


def is_plain(value: object, dtype: torch.dtype | None) -> bool:
    """The quick test, for a contiguous CPU tensor. `package_host.cpp` has it too, for any strides."""
    try:
        return (
            type(value) is torch.Tensor
            and value.dtype is dtype
            and value.is_cpu
            and not (value.is_nested or value.is_neg() or value.is_conj())
            and value.is_contiguous()
            and value.data_ptr() > (start := int(value.storage_offset()) * value.itemsize)
            and start + value.nbytes <= value.untyped_storage().nbytes()
        )
    except RuntimeError:  # It has no storage.
        return False


def obstacle(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if `resolved` cannot make it plain dense memory."""
    with tensor_kinds.without_overrides():
        return special_kind(tensor) or missing_memory(tensor)


def has_data(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and all of its elements are in its storage."""
    with tensor_kinds.without_overrides():
        return obstacle(tensor) is None and not tensor_kinds.is_zero_tensor(tensor)


def special_kind(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if only PyTorch's dispatcher knows its values."""
    with tensor_kinds.without_overrides():
        if tensor.is_nested:
            return "a nested tensor"
        if tensor.layout != torch.strided:
            return f"a tensor of layout {str(tensor.layout).removeprefix('torch.')}"
        if tensor_kinds.has_own_operators(tensor):
            return f"a {type(tensor).__name__}, which defines its own operators"
        if tensor_kinds.is_transformed(tensor):
            return "a tensor from inside torch.vmap or another torch.func transform"
        if tensor_kinds.may_have_tangents() and forward_ad.unpack_dual(tensor).tangent is not None:
            return "a dual tensor, whose tangent would be lost"
        if tensor.is_meta:
            return "a meta tensor, which has no data"
        if tensor.is_quantized:
            return "a quantized tensor"
    return None


def missing_memory(tensor: torch.Tensor) -> str | None:
    """What the tensor is, if its elements lie outside its storage."""
    if tensor.numel() and not tensor_kinds.is_zero_tensor(tensor):
        needed = int(tensor.storage_offset()) * tensor.itemsize + _span(tensor)
        if (held := tensor.untyped_storage().nbytes()) < needed:
            return f"a tensor whose storage was freed or shrunk, to {held} of its {needed} bytes"
    return None


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in plain dense memory, which is the tensor's own unless it `is_lazy`."""
    with tensor_kinds.without_overrides():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
        if tensor_kinds.is_zero_tensor(tensor):
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return tensor.resolve_conj().resolve_neg()


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether a flag makes its values differ from its memory."""
    with tensor_kinds.without_overrides():
        return tensor.is_conj() or tensor.is_neg() or tensor_kinds.is_zero_tensor(tensor)


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two of its elements lie at one address, as after `expand` or `unfold`."""
    steps = sorted((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    reach = 0
    for step, size in steps:
        if step <= reach:
            break
        reach += step * (size - 1)
    else:
        return False
    if tensor.nbytes > _span(tensor):
        return True
    offsets = torch.cartesian_prod(*(torch.arange(size, device="cpu") * step for step, size in steps)).sum(1)
    return len(offsets.unique()) < tensor.numel()


def byte_range(tensor: torch.Tensor) -> range:
    """From its first byte to its last. Empty if it has no memory."""
    return range(tensor.data_ptr(), tensor.data_ptr() + _span(tensor)) if has_data(tensor) else range(0)


def intersect(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether any byte belongs to both. Views that only interleave, such as two columns, share none."""
    if first.device != second.device or not intersect(byte_range(first), byte_range(second)):
        return False

    def layout_of(tensor: torch.Tensor) -> np.ndarray:  # Nothing reads it, so it may be on a GPU.
        interface = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(layout_of(first), layout_of(second)))


def _span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize

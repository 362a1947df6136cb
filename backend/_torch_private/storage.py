"""What lies behind a tensor: plain memory, none, or a subclass's own code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """In the middle of a trace, computes with real tensors as they are."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def is_placeholder(tensor: Tensor) -> bool:
    """A meta or fake tensor, which stands for a shape and a dtype."""
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def redefines_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def redefines_functions(tensor: Tensor) -> bool:
    own: Any = type(tensor).__torch_function__
    plain = (torch._C._disabled_torch_function_impl, vars(Tensor)["__torch_function__"].__func__)
    return getattr(own, "__func__", own) not in plain


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd makes these. They are all zeros, and have no memory."""
    return tensor._is_zerotensor()


def has_data(tensor: Tensor) -> bool:
    """Whether it is dense, and all of its elements are in its storage."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or redefines_dispatch(tensor):
        return False
    if is_zero_tensor(tensor) or not torch._C._has_storage(tensor):
        return False
    if torch._is_functional_tensor(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    if tensor.numel() == 0:
        return True
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.storage_offset() + last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def storage_key(tensor: Tensor) -> int:
    """The same for all the tensors of one storage."""
    return tensor.untyped_storage()._cdata

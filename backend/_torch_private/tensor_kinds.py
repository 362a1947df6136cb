"""Tells apart the tensors whose memory does not say all that there is to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import (
    _disable_current_modes,
    is_traceable_wrapper_subclass,
    is_traceable_wrapper_subclass_type,
)

# Inside it, a subclass's own `__torch_function__` is not called.
without_overrides = torch._C.DisableTorchFunction


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """In the middle of a trace, computes with real tensors as they are."""
    with _disable_current_modes(), without_overrides():
        yield


def is_placeholder(tensor: torch.Tensor) -> bool:
    """A meta or fake tensor, which stands for a shape and a dtype."""
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def may_have_tangents() -> bool:
    """Whether a level of forward-mode differentiation is open."""
    return forward_ad._current_level >= 0


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper made by `vmap`, `grad`, `functionalize` or the like."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    return is_wrapped or torch._is_functional_tensor(tensor)


def open_transforms() -> int:
    """How many of torch.func's transforms the current code runs inside."""
    return torch._C._functorch.maybe_current_level() or 0


def is_wrapped_after(tensor: torch.Tensor, transforms: int) -> bool:
    """Whether it is the wrapper of a transform that started inside that many others, or that has ended."""
    level, unwrapped, ended = torch._C._functorch.maybe_get_level(tensor), -1, -2
    return level == ended or level > max(transforms, unwrapped)


def has_own_operators(tensor: torch.Tensor) -> bool:
    """Whether its class defines `__torch_dispatch__`, and so decides what its elements are."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_own_functions(tensor: torch.Tensor) -> bool:
    """Whether its class defines `__torch_function__`."""
    own: Any = type(tensor).__torch_function__
    plain = (torch._C._disabled_torch_function_impl, vars(torch.Tensor)["__torch_function__"].__func__)
    return getattr(own, "__func__", own) not in plain


def storage_key(tensor: torch.Tensor) -> int:
    """The same for all the tensors of one storage."""
    return tensor.untyped_storage()._cdata


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of the tensors of zeros, with no memory, that autograd makes."""
    return tensor._is_zerotensor()


def is_wrapper_class(kind: type) -> bool:
    """Whether it is a subclass, as of a quantised weight, whose operators work on tensors that it holds."""
    return is_traceable_wrapper_subclass_type(kind) and not issubclass(kind, NestedTensor)


def wrapper_like(kind: Any, shape: Iterable[Any], like: torch.Tensor) -> Any:
    """An instance of such a class, with no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(kind, [*shape], dtype=like.dtype, device=like.device)


def wrapper_to_ask(kinds: Iterable[type]) -> Any:
    """The first such class of a call's arguments, unless it has just passed the call on to PyTorch."""
    kind = next(filter(is_wrapper_class, kinds), None)
    return kind if kind and torch._C._is_torch_function_enabled() else None


def wrapped_tensors(value: Any) -> dict[str, torch.Tensor]:
    """Those tensors, by attribute. Empty for any other value."""
    if not is_wrapper_class(type(value)):
        return {}
    with without_overrides():
        return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}


def inner_parts(wrapper: Any) -> list[torch.Tensor]:
    with without_overrides():
        return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def inner_tensors(value: object) -> Iterator[torch.Tensor]:
    """The tensors that hold an argument's memory: itself, or those that a subclass wraps."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from inner_tensors(getattr(value, name))
    elif isinstance(value, torch.Tensor) and torch._C._has_storage(value) and not has_own_operators(value):
        yield value


def was_written(tensor: torch.Tensor) -> bool:
    """Of a traced tensor: whether anything in the graph writes to its memory."""
    return tensor._version > 0

"""Finds the Python function that implements a custom operator."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch._ops import OpOverload

_NATIVE_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hpp|mm):\d+ ::")


def python_kernel(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """None if the kernel for this device is not written in Python."""
    if definition := custom_ops._maybe_get_opdef(op):
        functions = definition._backend_fns
        # Each is wrapped to keep Dynamo out, in a function that holds the original.
        wrapper: Any = functions.get(device, functions.get(None))
        return wrapper and _closed_over(wrapper, "fn")
    registrations = torch._C._dispatch_dump(op.name())
    for key in (device.upper(), "CompositeExplicitAutograd"):
        if found := re.search(rf"^{key}(\[alias\])?: .*", registrations, re.MULTILINE):
            # A C++ kernel has a signature to infer a schema from, unless it uses the stable ABI.
            if "(none)" not in found[0] or _NATIVE_SOURCE.search(found[0]):
                return None
            kernel: Any = torch.library.get_kernel(op, device.upper())
            keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, device.upper()))
            return functools.partial(kernel.call_boxed, keys)
    return None


def _closed_over(wrapper: Any, name: str) -> Callable[..., Any]:
    while hasattr(wrapper, "__wrapped__"):
        wrapper = wrapper.__wrapped__
    return wrapper.__closure__[wrapper.__code__.co_freevars.index(name)].cell_contents


def fake_function(op: OpOverload) -> Callable[..., Any] | None:
    if definition := custom_ops._maybe_get_opdef(op):
        return definition._abstract_fn
    kernel = simple_registry.singleton.find(op.name()).fake_impl.kernel
    return kernel and kernel.func

"""The type of a `cond` result: a size on which the branches differ is a new run-time value."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import Size


def install() -> None:
    # The package exports a function under the module's name.
    intercept(importlib.import_module("torch._higher_order_ops.cond"), "_merge_output", _merge_output)


def _merge_output(original: Hook, first: Any, second: Any, mode: FakeTensorMode) -> Any:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return original(first, second, mode)
    if (first.dtype, first.dim(), first.device) != (second.dtype, second.dim(), second.device):
        return original(first, second, mode)  # which reports the mismatch
    sizes = [_merge_size(a, b, mode) for a, b in zip(first.shape, second.shape, strict=True)]
    with mode:
        return torch.empty(sizes, dtype=first.dtype, device=first.device)


def _merge_size(first: Size, second: Size, mode: FakeTensorMode) -> Size:
    if torch.fx.experimental.symbolic_shapes.statically_known_true(first == second):
        return first
    assert mode.shape_env is not None
    size = mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size

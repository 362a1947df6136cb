"""Autograd's thread-local state."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import torch
from torch._C import DispatchKey

_AUTOGRAD_KEYS = (DispatchKey.AutogradFunctionality, DispatchKey.AutogradOther, DispatchKey.ADInplaceOrView)
without_autocast = torch._C._DisableAutocast
# It makes an `autograd.Function` of each custom operator's formula.
_OPERATOR_FORMULAS = "torch._library.autograd"


def is_inside_function() -> bool:
    """Whether the forward of an `autograd.Function` is running. That switches both modes of autograd off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_operator_formula(kind: type) -> bool:
    return kind.forward.__module__ == _OPERATOR_FORMULAS  # type: ignore[attr-defined]


def is_inside_operator_formula() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    return any(frame.f_globals.get("__name__") == _OPERATOR_FORMULAS for frame in frames)


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Record gradients inside an operator's kernel, where the dispatcher has switched autograd off."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


@contextlib.contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    """Sets the caller's aside. Covering them with others would not do, since torch.func refuses any."""
    autograd, hooks = torch._C._autograd, []
    while (top := autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pack, unpack in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(pack, unpack)

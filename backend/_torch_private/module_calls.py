"""The frames that PyTorch puts between a call and the function that it reaches."""

from __future__ import annotations

import sys
import types

import torch

_WRAPPERS = (torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl, torch.no_grad()(lambda: None))


def only_forwards_result(code: types.CodeType) -> bool:
    return any(code is wrapper.__code__ for wrapper in _WRAPPERS)


def running_module(entry: types.FrameType | None) -> torch.nn.Module | None:
    """The innermost one that has been called below the frame `entry`."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None

"""The frames that PyTorch puts between a call and the function that it reaches."""

from __future__ import annotations

import types

import torch

_WRAPPERS = (torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl, torch.no_grad()(lambda: None))


def only_forwards_result(code: types.CodeType) -> bool:
    return any(code is wrapper.__code__ for wrapper in _WRAPPERS)

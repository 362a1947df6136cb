"""Lets a function return values of different kinds, to a caller that is ready to keep them apart."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from latebind._control_flow.objects.watching import watcher_now
from latebind._control_flow.source.usage import can_convert
from latebind._torch_private.module_calls import only_forwards_result
from latebind._tracer.interruptions import NeedsConversion


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def accepting(function: Any) -> Any:
    """For a call whose result goes to a variable. A built-in might look at what its callback returns."""
    is_python = isinstance(function, types.FunctionType | types.MethodType | torch.nn.Module)
    return functools.partial(_call, function) if is_python else function


def accepts_either(caller: Any) -> bool:
    if not watcher_now().keeps_apart:
        return False
    while only_forwards_result(caller.f_code):
        caller = caller.f_back
    if can_convert(caller):
        raise NeedsConversion(caller)
    return caller.f_code is _call.__code__

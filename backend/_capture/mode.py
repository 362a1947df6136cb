"""Applies the table's call forms to the code that runs inside it."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from latebind._capture.last_resort import call_whole
from latebind._capture.table import Function, forms_of, late
from latebind._torch_private.symbols import tree_leaves
from latebind._torch_private.traced_frames import is_signal

_DISPATCH_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class FormMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._opened: list[Function] = []

    def __torch_function__(
        self, func: Function, kinds: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for form in forms_of(func):
            with self:  # so that a form can rely on the others
                result = form(*args, **kwargs)
            if result is not NotImplemented:
                return result
        try:
            if _is_functional(func) and func not in self._opened:
                return self._open(func, args, kwargs)
            return func(*args, **kwargs)
        except RuntimeError as error:
            if is_signal(error):
                raise
            # The call is sound if it works on concrete sizes: then only its tracing is at fault.
            result = call_whole(func, args, kwargs) if late(tree_leaves((args, kwargs))) else NotImplemented
            if result is NotImplemented:
                raise
            return result

    def _open(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run one of PyTorch's Python functions so that the calls inside it get their forms too."""
        self._opened.append(func)
        try:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        finally:
            self._opened.pop()


def _is_functional(func: Function) -> bool:
    modules = ("torch.functional", "torch.nn.functional", "torch._tensor")
    return isinstance(func, types.FunctionType) and func.__globals__.get("__name__") in modules


@functools.cache
def _without_dispatch(func: Any) -> Function:
    """The function, skipping its opening test that would hand the call straight back to the mode."""
    names = {**func.__globals__, **dict.fromkeys(_DISPATCH_TESTS, lambda *_: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body

"""Sends calls of a Python function to another while a trace runs, by whatever name they reach it."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from latebind._tracer.interface import active

Function = Callable[..., Any]
_running: ContextVar[object] = ContextVar("latebind_redirection", default=None)


def _forwarder(*args: Any, **kwargs: Any) -> Any:
    destination: Any = "destination"
    return destination(*args, **kwargs)


def _forwarding_code(function: types.FunctionType, replacement: Function) -> types.CodeType:
    """Inside the replacement, and on other threads, the function's name still means the original."""
    original = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def destination(*args: Any, **kwargs: Any) -> Any:
        if active.get(None) is None or _running.get() is replacement:
            return original(*args, **kwargs)
        with original_of(replacement):
            return replacement(*args, **kwargs)

    code = _forwarder.__code__
    constants = tuple(destination if constant == "destination" else constant for constant in code.co_consts)
    return code.replace(co_consts=constants, co_freevars=function.__code__.co_freevars)


@contextlib.contextmanager
def original_of(replacement: Function | None) -> Iterator[None]:
    """Inside, the function that this replaces is itself again."""
    token = _running.set(replacement)
    try:
        yield
    finally:
        _running.reset(token)


def reentrant() -> contextlib.AbstractContextManager[None]:
    """For a replacement that calls back into the traced program."""
    return original_of(None)


def _loaded(dotted_name: str) -> Any:
    module, _, name = dotted_name.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


@contextlib.contextmanager
def redirected(replacements: Mapping[Function | str, Function]) -> Iterator[None]:
    replacements = {_loaded(each) if isinstance(each, str) else each: x for each, x in replacements.items()}
    originals = {each: each.__code__ for each in replacements if isinstance(each, types.FunctionType)}
    try:
        for function in originals:
            function.__code__ = _forwarding_code(function, replacements[function])
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code

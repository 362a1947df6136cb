"""The only way in which latebind changes PyTorch. No hook acts unless this thread is tracing for latebind."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Hook = Callable[..., Any]

_tracing: ContextVar[bool] = ContextVar("latebind_tracing", default=False)
# Each function is patched once, so that what it does never depends on the order of installation.
_patched: set[tuple[object, str]] = set()


@contextlib.contextmanager
def hooks_enabled(enabled: bool = True) -> Iterator[None]:
    token = _tracing.set(enabled)
    try:
        yield
    finally:
        _tracing.reset(token)


def intercept(owner: object, name: str, hook: Hook) -> None:
    """While hooks are enabled, sends calls of `owner.name` to `hook(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    def gated(*args: Any, **kwargs: Any) -> Any:
        if _tracing.get():
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    _replace(owner, name, functools.wraps(original)(gated))


def open_at(owner: object, name: str, hook_for: Callable[..., Hook | None]) -> None:
    """Enables the hooks during those calls of `owner.name` for whose arguments `hook_for` gives a hook."""
    original = getattr(owner, name)

    def opening(*args: Any, **kwargs: Any) -> Any:
        if (hook := hook_for(*args, **kwargs)) is None:
            return original(*args, **kwargs)
        with hooks_enabled():
            return hook(functools.partial(original, *args, **kwargs))

    _replace(owner, name, functools.wraps(original)(opening))


def add_handler(owner: type, name: str, handler: Hook) -> None:
    """Adds a static method that PyTorch looks up only for objects of ours, which name it."""
    if hasattr(owner, name):
        raise RuntimeError(f"{owner.__name__} already has {name}")
    setattr(owner, name, staticmethod(handler))


def _replace(owner: object, name: str, function: Hook) -> None:
    if (owner, name) in _patched:
        raise RuntimeError(f"latebind has already patched {name} of {owner}")
    _patched.add((owner, name))
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(function) if is_static else function)

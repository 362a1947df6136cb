"""Hooks that do nothing unless this thread is tracing for latebind."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Hook = Callable[..., Any]

_tracing: ContextVar[bool] = ContextVar("latebind_tracing", default=False)


@contextlib.contextmanager
def hooks_enabled(enabled: bool = True) -> Iterator[None]:
    token = _tracing.set(enabled)
    try:
        yield
    finally:
        _tracing.reset(token)


def intercept(owner: object, name: str, hook: Hook) -> None:
    """While hooks are enabled, send calls of `owner.name` to `hook(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def gated(*args: Any, **kwargs: Any) -> Any:
        if _tracing.get():
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(gated) if is_static else gated)

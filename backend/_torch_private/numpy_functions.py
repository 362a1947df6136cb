"""PyTorch's implementation of NumPy's API, which Dynamo uses too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch._numpy
from torch._numpy import ndarray

__all__ = ["ndarray"]

_SUBMODULES = ("fft", "linalg")


def counterpart(function: Any) -> Callable[..., Any] | None:
    """Of one of NumPy's functions."""
    parts = str(getattr(function, "__module__", "numpy")).split(".")
    if "random" in parts:
        return None
    owner = next((getattr(torch._numpy, name) for name in _SUBMODULES if name in parts), torch._numpy)
    return getattr(owner, function.__name__, None)

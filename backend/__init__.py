"""A torch.compile backend for programs whose tensor sizes depend on data.

`torch.compile(model, backend="latebind")` needs no import. Everything public is named here.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latebind._explain import explain
    from latebind.lowering.errors import CaptureError, CompileError

__all__ = ["CaptureError", "CompileError", "explain"]

# Imported on first use, so that a program pays only for the parts that it needs.
_MODULES = {
    "CaptureError": "latebind.lowering.errors",
    "CompileError": "latebind.lowering.errors",
    "explain": "latebind._explain",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'latebind' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)

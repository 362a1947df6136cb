"""A torch.compile backend for programs whose tensor sizes depend on data.

`torch.compile(model, backend="latebind")` needs no import. Everything public is named here.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch

from latebind import _torch_release

if TYPE_CHECKING:
    from latebind._explain import explain
    from latebind._export.api import export
    from latebind._mobile.converting import to_executorch
    from latebind._package.building import package
    from latebind._package.container import PackageError
    from latebind._package.loading import load
    from latebind._package.sources import to_sources
    from latebind._profile import profile
    from latebind.lowering.errors import CaptureError, CompileError

__all__ = [
    "CaptureError",
    "CompileError",
    "PackageError",
    "explain",
    "export",
    "load",
    "package",
    "profile",
    "to_executorch",
    "to_sources",
]

# Imported on first use, so that a program pays only for the parts that it needs.
_MODULES = {
    "CaptureError": "latebind.lowering.errors",
    "CompileError": "latebind.lowering.errors",
    "PackageError": "latebind._package.container",
    "explain": "latebind._explain",
    "export": "latebind._export.api",
    "load": "latebind._package.loading",
    "package": "latebind._package.building",
    "profile": "latebind._profile",
    "to_executorch": "latebind._mobile.converting",
    "to_sources": "latebind._package.sources",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'latebind' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def _install() -> None:
    from latebind._torch_private.patches import lazy_namespace

    # torch.export.load looks up the operators that an exported program holds.
    lazy_namespace.install("latebind", "", "latebind._tracer.operators")
    lazy_namespace.install("higher_order", "latebind_", "latebind._tracer.operators")


_torch_release.check(torch.__version__)
_install()

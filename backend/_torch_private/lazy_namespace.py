"""An operator namespace that imports its definitions when a name in it is first looked up."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch._ops import _OpNamespace


def install(namespace: str, module: str) -> None:
    class Lazy(_OpNamespace):
        __module__ = _OpNamespace.__module__  # which an operator's saved name starts with

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name.startswith("_"):
                    raise
            importlib.import_module(module)
            return vars(self).get(name) or super().__getattr__(name)

    getattr(torch.ops, namespace).__class__ = Lazy

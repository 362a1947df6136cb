"""Makes an operator namespace import some definitions when one of their names is first looked up."""

from __future__ import annotations

import importlib
from typing import Any

import torch


def install(namespace: str, prefix: str, module: str) -> None:
    """Names in `torch.ops.<namespace>` that start with `prefix` are defined by importing `module`."""
    operators = getattr(torch.ops, namespace)
    kind = type(operators)

    def look_up(self: Any, name: str) -> Any:
        try:
            return kind.__getattr__(self, name)
        except AttributeError:
            if name.startswith("_") or not name.startswith(prefix):
                raise
        importlib.import_module(module)
        return kind.__getattr__(self, name)

    # An operator's saved name starts with the module of its namespace's class.
    operators.__class__ = type(
        kind.__name__, (kind,), {"__getattr__": look_up, "__module__": kind.__module__}
    )

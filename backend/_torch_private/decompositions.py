"""PyTorch's decompositions of ATen operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload

__all__ = ["OpOverload", "pytorch_decompositions"]


def pytorch_decompositions(beyond_core: Iterable[Any]) -> dict[OpOverload, Callable[..., Any]]:
    """Those that lead to core ATen, and those of the given operators."""
    table = {**dict(core_aten_decompositions().items()), **get_decompositions(list(beyond_core))}
    # Autograd has expanded a composite operator long before a decomposition could.
    return {op: rule for op, rule in table.items() if isinstance(op, OpOverload) and not op._can_decompose()}

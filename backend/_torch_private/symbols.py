"""What tracing knows about a size, asked in ways that never add a guard."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode as UnansweredQuestion
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["Size", "UnansweredQuestion", "is_late", "known", "require", "tree_leaves", "tree_map"]

# An int or a torch.SymInt. PyTorch's own annotations mostly say int and accept both.
Size: TypeAlias = Any


def is_late(*values: object) -> bool:
    """Whether any of these numbers, or any size of these tensors, depends on data."""
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            if leaf.layout == torch.strided and is_late(*leaf.shape):
                return True
        elif isinstance(leaf, torch.Size):
            if is_late(*leaf):
                return True
        elif isinstance(leaf, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            if not symbolic_shapes.is_nested_int(leaf) and symbolic_shapes.free_unbacked_symbols(leaf):  # type: ignore[arg-type]
                return True
    return False


def known(condition: Any) -> bool:
    """Whether the condition holds for all data. One about input sizes alone is decided by a guard."""
    if is_late(condition):
        return symbolic_shapes.statically_known_true(condition)
    return bool(condition)


def require(condition: Any, message: str) -> None:
    """Raise RuntimeError when the program runs unless the condition holds. Tracing learns nothing."""
    if not is_late(condition):
        if not condition:
            raise RuntimeError(message)
    elif not known(condition):
        torch.ops.aten._assert_scalar.default(condition, message)

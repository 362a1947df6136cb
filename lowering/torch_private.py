"""The private PyTorch names that lowering needs. It may not import the backend, which has all the others."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing

__all__ = ["HigherOrderOperator", "OpOverload", "OperatorBase", "outside_tracing"]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def schema(op: OpOverload) -> Any:
    return op._schema


def formula(number: Any) -> Any:
    """The sympy expression of a number, symbolic or not."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def without_stride_floors(stride: sympy.Expr) -> sympy.Expr:
    """PyTorch writes a stride with max(1, size), which differs only when there is no element to reach."""

    def is_floor(part: sympy.Expr) -> bool:
        return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args

    return stride.replace(is_floor, lambda part: next(arg for arg in part.args if arg != 1))


def is_data_dependent(traced: int | torch.SymInt) -> bool:
    return isinstance(traced, torch.SymInt) and not traced.node.has_hint()


def known_range(traced: Any) -> Any:
    """The `lower` and `upper` bounds that tracing holds for a plain symbol, or None."""
    return traced.node.shape_env.var_to_range.get(formula(traced))

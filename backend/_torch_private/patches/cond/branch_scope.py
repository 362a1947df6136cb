"""Marks the tracing of a branch or a loop body, whose assertions hold only if it runs."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes.late_guards import inside_region, is_inside_region


def install() -> None:
    intercept(HigherOrderOperator, "__call__", _call)
    # Traces the backward branches. The package exports a function under the module's name.
    intercept(importlib.import_module("torch._higher_order_ops.cond"), "materialize_as_graph", _in_region)
    intercept(utils, "has_potential_input_alias_or_mutation", _aliases_and_mutations)


def _call(original: Hook, operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
    if operator in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop):
        return _in_region(original, operator, *args, **kwargs)
    return original(operator, *args, **kwargs)


def _in_region(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
    with inside_region():
        return original(*args, **kwargs)


def _aliases_and_mutations(original: Hook, *args: Any, **kwargs: Any) -> tuple[bool, bool]:
    """A region that writes nothing and copies its results cannot tell that its operands alias."""
    aliases, mutates = original(*args, **kwargs)
    return aliases and not is_inside_region(), mutates

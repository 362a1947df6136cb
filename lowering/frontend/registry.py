"""The table of lowering rules.

A rule takes the builder and then the operator's arguments in schema order, defaults filled in.
Tensors arrive as `Value`, symbolic integers as sizes, symbolic floats and bools as expressions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from latebind.lowering.torch_private import OpOverload

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    lower: Callable[..., Any]
    any_dtype: bool  # also sees tensors that expressions cannot compute with, such as quantised ones


RULES: dict[str, Rule] = {}
# For calls with a complex operand or result, which the rules above do not see.
COMPLEX_RULES: dict[str, Rule] = {}
# For Python's functions of numbers, such as `operator.add`, by the function.
NUMBER_RULES: dict[Any, Callable[..., Any]] = {}


def lowers(names: str, any_dtype: bool = False) -> Callable[[F], F]:
    """Registers a rule for overloads such as "add.Tensor relu torchvision::nms".

    Names are text so that a rule needs neither its library imported nor every release to have it.
    """
    return _registrar(RULES, names, any_dtype)


def lowers_complex(names: str) -> Callable[[F], F]:
    return _registrar(COMPLEX_RULES, names, False)


def _registrar(table: dict[str, Rule], names: str, any_dtype: bool) -> Callable[[F], F]:
    def register(rule: F) -> F:
        for name in names.split():
            qualified = name if "::" in name else f"aten::{name}"
            if qualified in table:
                raise ValueError(f"two rules for {qualified}")
            table[qualified] = Rule(rule, any_dtype)
        return rule

    return register


def native_operators() -> frozenset[OpOverload]:
    """The operators that have a rule, among those that are loaded."""
    found = []
    for qualified in {**RULES, **COMPLEX_RULES}:
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        found.append(
            getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        )
    return frozenset(op for op in found if isinstance(op, OpOverload))

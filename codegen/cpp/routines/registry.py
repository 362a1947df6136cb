"""The table of calls, by routine, and what its entries share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from latebind.lowering.tensor_ir.values import Value


class Host(Protocol):
    """What the printer of the host program lends to a routine."""

    def pointer(self, value: Value) -> str: ...

    def view(self, value: Value) -> str:
        """The initialiser of an `lb::View`."""

    def number(self, number: Any, dtype: torch.dtype | None = None) -> str:
        """An expression among the call's arguments, a size or a Python number; as `dtype`, if given."""

    def typed(self, function: str, value: Value) -> str:
        """The instance of a kernel's template for the dtype of `value`, which the build then includes."""

    def weight_cache(self, frozen: bool, key: Hashable = None) -> str:
        """A pointer to a `WeightCache` of the instance, or null. Calls that give one key share it."""


# From the host, the call and its arguments by name: the C++ function, and its arguments.
CallPrinter = Callable[..., tuple[str, list[str]]]

CALLS: dict[str, CallPrinter] = {}


def prints_call(printer: CallPrinter) -> None:
    """For the routine of the same name."""
    CALLS[printer.__name__] = printer


def optional(host: Host, value: Value | None) -> str:
    return "nullptr" if value is None else host.pointer(value)

"""The table of calls, by routine, and what its entries share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from latebind.lowering.values import Value


class Host(Protocol):
    """What the printer of the host program lends to a routine."""

    def pointer(self, value: Value) -> str: ...

    def view(self, value: Value) -> str:
        """The initialiser of an `lb::View`."""

    def number(self, number: Any, dtype: torch.dtype | None = None) -> str:
        """An expression among the call's arguments, a size or a Python number; as `dtype`, if given."""

    def typed(self, function: str, value: Value) -> str:
        """The instance of a kernel's template for the dtype of `value`, which the build then includes."""

    def weight_cache(self, frozen: bool) -> str:
        """A pointer to a new `WeightCache` of the instance, or null."""


@dataclass(frozen=True)
class Routine:
    header: str
    # From the host, the call and its arguments by name: the function, and its arguments.
    call: Callable[..., tuple[str, list[str]]]


ROUTINES: dict[str, Routine] = {}


def routine(header: str) -> Callable[[Callable[..., Any]], None]:
    return lambda call: ROUTINES.update({call.__name__: Routine(header, call)})


def optional(host: Host, value: Value | None) -> str:
    return "nullptr" if value is None else host.pointer(value)

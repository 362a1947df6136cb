"""A kernel's parameters, named by position so that equal kernels have equal text."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

import torch

from latebind.lowering.expr import Failure
from latebind.lowering.passes.memory import storage_of
from latebind.lowering.sizes import Size, Symbol
from latebind.lowering.values import Storage, Value


class Host(Protocol):
    """What a kernel needs to know of the host program at its launch."""

    # The board's slot for each size that the host does not know.
    slots: dict[Symbol, int]
    # Whether a launch may have failed since the host last looked.
    may_have_failed: bool

    def memory(self, storage: Storage) -> str: ...

    def is_number(self, value: Value) -> bool:
        """Whether it is a scalar that the host holds."""


@dataclass
class Parameters:
    host: Host
    written: Collection[Value] = ()
    # The name of each parameter, by the host's text for its argument.
    pointers: dict[tuple[str, torch.dtype, bool], str] = field(default_factory=dict)
    numbers: dict[str, str] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    # No position in the kernel exceeds all of these.
    reaches: list[Size] = field(default_factory=list)

    def pointer(self, value: Value) -> str:
        is_written = value in self.written
        prefix = "out" if is_written else "in"
        count = sum(name.startswith(prefix) for name in self.pointers.values())
        key = (self.host.memory(storage_of(value)), value.dtype, is_written)
        return self.pointers.setdefault(key, f"{prefix}{count}")

    def buffer(self, name: str, argument: str, dtype: torch.dtype) -> str:
        """A pointer to memory that no tensor of the program has."""
        return self.pointers.setdefault((argument, dtype, False), name)

    def board(self) -> str:
        return self.buffer("board", "call.board", torch.int64)

    def number(self, argument: str, prefix: str) -> str:
        count = sum(name.startswith(prefix) for name in self.numbers.values())
        return self.numbers.setdefault(argument, f"{prefix}{count}")

    def stamp(self, failure: Failure) -> str:
        if failure not in self.failures:
            self.failures.append(failure)
        return f"stamp + {self.failures.index(failure)}".removesuffix(" + 0")

"""All that control flow asks of a tracer: symbolic numbers, tensors and their memory, and regions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, fx

from latebind._torch_private.symbols import Size
from latebind._tracer.interruptions import Refusal
from latebind.lowering.errors import Location

# A sympy expression: the formula of a symbolic number or of a condition.
Formula: TypeAlias = Any


class Region(Protocol):
    """The whole program, one side of a branch, or a loop's body."""

    is_open: bool  # whether it is being traced, or holds the region that is


@dataclass(frozen=True)
class Uncertain:
    """The contents of memory that a write did or did not reach, depending on the path taken."""

    write: Location | None

    def refusal(self) -> Refusal:
        return Refusal(
            "cannot export this in-place update: after a branch or a loop on data, its tensor is on some "
            "paths, but not all, the same as another that is still needed.",
            "Write the update out of place, as in `x = x + y`, or clone the tensor before the branch.",
            self.write,
        )


@dataclass(eq=False)
class Memory:
    contents: fx.Node | Uncertain
    like: Tensor
    region: Region
    # Memory that is this same memory on some paths.
    may_alias: set[Memory] = field(default_factory=set)
    was_written: bool = False

    def may_be(self, others: Iterable[Memory]) -> None:
        for other in {twin for each in others for twin in (each, *each.may_alias)} - {self}:
            self.may_alias.add(other)
            other.may_alias.add(self)


class Tracer(Protocol):
    """While one is `active`, it records each call on tensors in the current region."""

    # Numbers

    def decide(self, condition: Formula) -> bool | None:
        """Its value, if that is the same for all the data that reach the current region."""

    def require(self, claim: Formula, message: str) -> None:
        """Makes the program raise unless the claim holds, and goes on knowing that it does."""

    def suppose(self, claim: Formula) -> None:
        """Goes on knowing that the claim holds, which the caller has proven."""

    def note(self, fact: Formula) -> None:
        """A weaker `suppose`: only `decide` learns of it, and nothing is recorded."""

    def always_holds(self, condition: Formula) -> bool:
        """Whether it is computed from constants alone, and is true."""

    def number(self, formula: Formula) -> Any:
        """The formula as a Python number, or as a symbolic one."""

    def can_compute(self, formula: Formula) -> bool:
        """Whether the current region has every number that the formula needs."""

    def is_valid_size(self, formula: Formula) -> bool:
        """Whether a new tensor may have this size with no check."""

    def new_size(self, least: int) -> Size:
        """A size that a branch or a loop decides."""

    # Tensors

    def new_tensor(self, shape: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor that only describes one. Nothing is recorded."""

    def is_in_scope(self, value: Any) -> bool:
        """Whether a tensor or a number exists in the current region."""

    def read(self, tensor: Tensor) -> fx.Node:
        """The node that has the tensor's present elements."""

    def test(self, tensor: Tensor) -> Any:
        """The element of a tensor of bools. Tests of the same two integers give the same symbol."""

    def bind(self, node: fx.Node) -> Tensor:
        """The tensor for a region's parameter or result, in memory of its own."""

    def in_new_memory(self, tensor: Tensor) -> Tensor:
        """The same elements in other memory. Nothing is copied."""

    def memory_of(self, tensor: Tensor) -> Memory: ...

    def overwrite(self, memory: Memory, contents: fx.Node | Uncertain) -> None: ...

    def undo_writes(self, region: Region) -> dict[Memory, fx.Node | Uncertain]:
        """Takes back a region's writes to outer memory, and returns them."""

    # Regions

    def before_unrolling(self, steps: int) -> None:
        """Told of each loop of known length in a function that decides on data."""

    def new_region(self, facts: Sequence[Formula]) -> AbstractContextManager[Region]:
        """A region inside the current one, which runs only where the facts hold."""

    def reopened(self, region: Region) -> AbstractContextManager[None]: ...

    def has_effect(self, region: Region) -> bool:
        """Whether it has to run even if nothing reads its results."""

    def start_loop_body(self, carried: Sequence[Tensor]) -> list[fx.Node]:
        """Gives the current region a parameter like each of these."""

    def end_loop_body(self, carried: Sequence[fx.Node], goes_on: Any) -> None: ...

    def end_branch(self, results: Sequence[fx.Node]) -> None: ...

    def add_branch(self, condition: Any, sides: Sequence[Region], results: Sequence[Tensor]) -> list[fx.Node]:
        """Returns a node for each result."""

    def add_loop(
        self, condition: Any, body: Region, initial: Sequence[fx.Node], results: Sequence[Tensor]
    ) -> list[fx.Node]:
        """Returns a node for each result."""


active: ContextVar[Tracer] = ContextVar("latebind_tracer")

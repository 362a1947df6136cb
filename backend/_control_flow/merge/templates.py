"""Templates: Python values with holes, whose contents a region hands on as tensors.

`take` puts one path's value into the slots, and `make` builds a value from the slots' tensors.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from latebind._control_flow.merge.growing_list import GrowingList, gather, length_of
from latebind._control_flow.objects.holders import ATOMS, has_native_state, slots_of
from latebind._control_flow.values import Conflict, Either, Missing, Partial
from latebind._torch_private.fake_tensors import SYMBOLIC, formula
from latebind._torch_private.jagged import Jagged, is_jagged, stored_values
from latebind._torch_private.programs import SUPPORTED_NODES

Filled = dict[int, Tensor]
_PLAIN = (bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, Conflict)


def identity(value: Any) -> Any:
    """Equal for values that can stand for each other."""
    if isinstance(value, SYMBOLIC):
        return formula(value)
    return (
        (type(value), repr(value) if isinstance(value, float) else value)
        if isinstance(value, _PLAIN)
        else id(value)
    )


@dataclass(frozen=True)
class Varying:
    """A size that differs between paths. Equal ones are equal on every path."""

    number: int
    least: int  # 1 if it is 0 on no path, else 0


@dataclass(frozen=True)
class Slot:
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]  # of sympy expressions and Varying


class Received(list[Tensor]):
    """The tensors of a plan's slots, and the containers made of them so far, each with its sources."""

    def __init__(self) -> None:
        self.containers: dict[int, tuple[Any, Sequence[Any]]] = {}


class Template(Protocol):
    def take(self, value: Any, filled: Filled) -> None: ...

    def make(self, tensors: Received) -> Any: ...


@dataclass(frozen=True)
class Same:
    key: Any
    value: Any = field(compare=False)

    def take(self, value: Any, filled: Filled) -> None:
        return None

    def make(self, tensors: Received) -> Any:
        return self.value


@dataclass(frozen=True)
class Hole:
    """A tensor, or a number in a tensor of no dimensions."""

    slot: int
    dtype: torch.dtype
    device: torch.device
    number: torch.dtype | None  # A bool travels as an integer, so that each reading of it is one symbol.

    def take(self, value: Any, filled: Filled) -> None:
        if value is Missing.IGNORED or self.slot in filled:
            return
        if isinstance(value, torch.SymBool):
            value = torch.sym_ite(value, 1, 0)
        is_tensor = isinstance(value, Tensor)
        filled[self.slot] = (
            value if is_tensor else torch.scalar_tensor(value, dtype=self.dtype, device=self.device)
        )

    def make(self, tensors: Received) -> Any:
        if self.number is None:
            return tensors[self.slot]
        return tensors[self.slot].item() != 0 if self.number == torch.bool else tensors[self.slot].item()


def take_apart(value: Any) -> tuple[Any, list[Any]] | None:
    """What must agree between containers, and their items. None for anything else."""
    kind: type = type(value)
    if is_jagged(value):
        rows = Jagged.of(value)
        return (kind, rows.ragged_dim), [stored_values(value), rows.offsets, rows.lengths]
    if kind is torch.Size:
        return (kind, len(value)), list(value)
    if kind is slice:
        return kind, [value.start, value.stop, value.step]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind, list(value)
    if kind in SUPPORTED_NODES:
        items, context = SUPPORTED_NODES[kind].flatten_fn(value)
        return (kind, len(items), context), list(items)
    if isinstance(value, Tensor | torch.nn.Module | Missing | type | list | dict | set) or callable(value):
        return None
    is_opaque = isinstance(value, ATOMS) or has_native_state(kind) or slots_of(kind)  # as a module is
    if hasattr(value, "__dict__") and not is_opaque:
        return (kind, *vars(value)), list(vars(value).values())
    return None


def put_together(example: Any, form: Any, items: list[Any]) -> Any:
    """The inverse of `take_apart`. `example` may have had other keys when that gave `form`."""
    kind: type = type(example)
    if is_jagged(example):
        rows = Jagged.of(example)
        is_same = items[1] is rows.offsets and items[2] is rows.lengths
        return (rows if is_same else Jagged(items[1], items[2], rows.ragged_dim, {})).wrap(items[0])
    if kind is torch.Size:
        return kind(items)
    if kind is slice or (isinstance(example, tuple) and hasattr(example, "_fields")):
        return kind(*items)
    if kind in SUPPORTED_NODES:
        return SUPPORTED_NODES[kind].unflatten_fn(items, form[-1])
    twin = copy.copy(example)
    vars(twin).clear()
    vars(twin).update(zip(form[1:], items, strict=True))
    return twin


@dataclass(frozen=True)
class Container:
    """Variables that share a container on every path share its template, and so the one that it makes."""

    items: tuple[Template, ...]
    number: int
    form: Any = field(compare=False)
    sources: Sequence[Any] = field(compare=False)  # the container on each path

    def take(self, value: Any, filled: Filled) -> None:
        if parts := take_apart(value):
            for template, item in zip(self.items, parts[1], strict=True):
                template.take(item, filled)

    def make(self, tensors: Received) -> Any:
        if self.number not in tensors.containers:
            example = next(each for each in self.sources if each is not Missing.IGNORED)
            made = put_together(example, self.form, [template.make(tensors) for template in self.items])
            tensors.containers[self.number] = made, self.sources
        return tensors.containers[self.number][0]


def split_partial(value: Any, otherwise: Missing | None) -> tuple[Any, Any]:
    """A variable's value where it has one, and whether it has."""
    if isinstance(value, Partial) and value.otherwise is otherwise:
        return value.value, value.present
    if value is Missing.IGNORED:
        return value, value
    return (Missing.IGNORED, False) if value is otherwise else (value, True)


@dataclass(frozen=True)
class Optional:
    value: Template
    present: Template
    otherwise: Missing | None

    def take(self, value: Any, filled: Filled) -> None:
        value, present = split_partial(value, self.otherwise)
        self.value.take(value, filled)
        self.present.take(present, filled)

    def make(self, tensors: Received) -> Any:
        return Partial(self.value.make(tensors), self.present.make(tensors), self.otherwise)


@dataclass(frozen=True, eq=False)
class Apart:
    """Each side of a branch hands on its own value, in slots that the other side fills with nothing."""

    sides: Either
    first: Template
    second: Template

    def take(self, value: Any, filled: Filled) -> None:
        (self.first if value is self.sides.first else self.second).take(value, filled)

    def make(self, tensors: Received) -> Any:
        return replace(self.sides, first=self.first.make(tensors), second=self.second.make(tensors))


@dataclass(frozen=True)
class Growing:
    head: Hole
    length: Hole
    axis: int | None
    of_numbers: bool
    may_repeat: bool
    number: int
    empty_shape: tuple[Any, ...] = field(compare=False)
    sources: Sequence[Any] = field(compare=False)

    def take(self, value: Any, filled: Filled) -> None:
        if value is not Missing.IGNORED:
            self.head.take(gather(value, self.empty_shape, self.head, self.axis), filled)
            self.length.take(length_of(value), filled)

    def make(self, tensors: Received) -> Any:
        if self.number not in tensors.containers:
            head = self.head.make(tensors)
            length = head.shape[0] if self.axis is None else self.length.make(tensors)
            made = GrowingList(head, length, self.axis, self.of_numbers, self.may_repeat)
            tensors.containers[self.number] = made, self.sources
        return tensors.containers[self.number][0]

"""What a variable can hold once paths have rejoined, beside ordinary Python values."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._export.interruptions import Refusal
from latebind._torch_private.symbols import Size
from latebind.lowering.errors import Location


class Missing(enum.Enum):
    UNBOUND = enum.auto()
    IGNORED = enum.auto()  # never read on this path


@dataclass(frozen=True, eq=False)
class Partial:
    """`value` on the paths where `present` holds; None or unbound on the others."""

    value: Any
    present: Any
    otherwise: Missing | None


@dataclass(frozen=True)
class Conflict:
    """Values that no single one can stand for. It is an error only if the variable is read."""

    difference: str
    advice: str
    origin: Location | None


@dataclass(frozen=True, eq=False)
class Either:
    """Values of different kinds, kept apart: `first` where the condition holds, else `second`.

    A statement that reads it is traced once for each.
    """

    condition: Any
    first: Any
    second: Any
    conflict: Conflict


class GrowingList(list[Any]):
    """A list of tensors or numbers whose length depends on data.

    Its first `length` items are in `head`: stacked, or joined along `axis` if their sizes differ there.
    It is a list, and one that holds a tensor, so that `torch.cat` takes it.
    """

    def __init__(self, head: Tensor, length: Size, axis: int | None, of_numbers: bool) -> None:
        super().__init__([head])
        self.head, self.length, self.axis, self.of_numbers = head, length, axis, of_numbers
        self.tail: list[Any] = []

    def copy(self) -> GrowingList:
        twin = GrowingList(self.head, self.length, self.axis, self.of_numbers)
        twin.extend(self.tail)
        return twin

    def append(self, item: Any) -> None:
        self.tail.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        if not isinstance(items, GrowingList):
            return self.tail.extend(items)
        if (self.of_numbers, self.head.dtype) != (items.of_numbers, items.head.dtype):
            self.refuse()
        axis = items.axis if self.axis is None else self.axis
        if items.axis not in (None, axis):
            self.refuse()
        parts = [gather(each, (), self.head, axis) for each in (self, items)]
        self._become(torch.cat(parts, axis or 0), self.size() + items.size(), axis)

    def _become(self, head: Tensor, length: Size, axis: int | None) -> None:
        list.__setitem__(self, 0, head)
        self.head, self.length, self.axis, self.tail = head, length, axis, []

    def __iadd__(self, items: Iterable[Any]) -> GrowingList:
        self.extend(items)
        return self

    def __add__(self, items: list[Any]) -> GrowingList:
        return self.copy().__iadd__(items)

    def __radd__(self, items: list[Any]) -> GrowingList:
        if type(items) is not list or not all(map(self._can_hold, items)):
            self.refuse()
        result = self.copy()
        if items:
            parts = [gather(each, (), self.head, self.axis) for each in (items, self)]
            result._become(torch.cat(parts, self.axis or 0), len(items) + self.size(), self.axis)
        return result

    def _can_hold(self, item: Any) -> bool:
        if not self.of_numbers:
            return isinstance(item, Tensor) and item.dtype == self.head.dtype
        is_integer = isinstance(item, int | torch.SymInt) and self.head.dtype == torch.int64
        return is_integer or (
            isinstance(item, int | float | torch.SymFloat) and self.head.is_floating_point()
        )

    def size(self) -> Size:
        return self.length + len(self.tail)

    def __len__(self) -> int:
        return int(self.size())

    def __bool__(self) -> bool:
        return bool(self.size() > 0)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            return self.tail[index]
        if isinstance(index, slice):
            self.refuse()
        item = self.stacked()[index]
        return item.item() if self.of_numbers else item

    def stacked(self) -> Tensor:
        if self.axis is not None:
            self.refuse()
        return gather(self, self.head.shape[1:], self.head, None)

    def joined(self, dim: int) -> Tensor:
        if self.axis is None:
            dim %= self.head.dim() - 1
            return torch.cat([self.head.movedim(0, dim).flatten(dim, dim + 1), *self.tail], dim)
        if dim % self.head.dim() != self.axis:
            self.refuse()
        return torch.cat([self.head, *self.tail], dim)

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal(
            "cannot export this use of a list whose length depends on data.",
            "Such a list can be appended to, extended, measured, and passed to torch.cat or torch.stack. "
            "Join it into a tensor first.",
        )

    __contains__ = __delitem__ = __eq__ = __mul__ = __ne__ = __reversed__ = refuse
    __rmul__ = __setitem__ = clear = count = index = insert = pop = remove = reverse = sort = refuse


def gather(items: list[Any], shape: Iterable[Size], like: Any, axis: int | None) -> Tensor:
    """All the items of a list as one tensor, in the form of `GrowingList.head`."""
    options = {"dtype": like.dtype, "device": like.device}
    parts, rest = [], items
    if isinstance(items, GrowingList):
        head = items.head.to(like.dtype)
        is_restacked = items.axis is None and axis is not None
        parts, rest = [head.movedim(0, axis).flatten(axis, axis + 1) if is_restacked else head], items.tail  # type: ignore[arg-type,operator]
    for item in rest:
        tensor = item if isinstance(item, Tensor) else torch.full((), item, **options)
        parts.append(tensor[None] if axis is None else tensor)
    if not parts:
        return torch.empty((0, *shape) if axis is None else tuple(shape), **options)
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis or 0)

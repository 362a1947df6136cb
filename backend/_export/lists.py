"""Lists whose length depends on data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._export.interruptions import Refusal
from latebind._torch_private.symbols import Size, known, require


class GrowingList(list[Any]):
    """A list of tensors or numbers whose length depends on data.

    Its first `length` items are in `head`: stacked, or joined along `axis` if their sizes differ there.
    It is a list, and one that holds a tensor, so that `torch.cat` takes it.
    """

    def __init__(self, head: Tensor, length: Size, axis: int | None, of_numbers: bool) -> None:
        super().__init__([head])
        self.head, self.length, self.axis, self.of_numbers = head, length, axis, of_numbers
        self.tail: list[Any] = []

    @staticmethod
    def of_rows(rows: Tensor, of_numbers: bool) -> GrowingList:
        return GrowingList(rows, rows.shape[0], None, of_numbers)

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
            rows = self.stacked().flip(0) if index == slice(None, None, -1) else self.stacked()[index]
            return GrowingList.of_rows(rows.clone(), self.of_numbers)
        item = self.stacked()[index]
        return item.item() if self.of_numbers else item

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            self.tail[index] = item
            return
        rows, shape = self.stacked().clone(), getattr(item, "shape", ())
        fits = len(shape) == rows.dim() - 1 and all(
            known(a == b) for a, b in zip(shape, rows.shape[1:], strict=True)
        )
        if isinstance(index, slice) or not (fits and self._can_hold(item)):
            self.refuse()
        rows[index] = item
        self._become(rows, self.size(), None)

    def pop(self, index: Any = -1) -> Any:
        if not (isinstance(index, int) and index in (0, -1)):
            self.refuse()
        if index == -1 and self.tail:
            return self.tail.pop()
        item = self[index]
        self.keep(slice(1, None) if index == 0 else slice(None, -1))
        return item

    def keep(self, part: slice) -> None:
        rows = self.stacked()[part].clone()
        self._become(rows, rows.shape[0], None)

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        if key is not None:
            self.refuse()
        self._become(self._numbers().sort(descending=reverse, stable=True).values, self.size(), None)

    def reverse(self) -> None:
        self._become(self.stacked().flip(0), self.size(), None)

    def count(self, item: Any) -> Any:
        return (self._numbers() == item).sum().item()

    def index(self, item: Any) -> Any:  # type: ignore[override]
        (places,) = (self._numbers() == item).nonzero(as_tuple=True)
        require(places.shape[0] > 0, "the item is not in the list", ValueError)
        return places[0].item()

    def _numbers(self) -> Tensor:
        return self.stacked() if self.of_numbers else self.refuse()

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
            "Join it into a tensor first, with torch.cat, torch.stack or torch.tensor.",
        )

    __contains__ = __delitem__ = __eq__ = __mul__ = __ne__ = __reversed__ = __rmul__ = refuse
    clear = insert = remove = refuse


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


def repeated(items: list[Any], count: Any) -> list[Any]:
    """`items * count`."""
    if not isinstance(count, torch.SymInt) or not items:
        return items * count
    if all(isinstance(x, Tensor) and x is items[0] for x in items):
        once = torch.stack(items)
    elif all(type(x) in (int, torch.SymInt) for x in items) or all(type(x) is float for x in items):
        dtype = torch.float64 if type(items[0]) is float else torch.int64
        once = torch.stack([torch.full((), x, dtype=dtype) for x in items])
    else:
        return items * count
    rows = once.repeat(torch.sym_max(count, 0), *[1] * (once.dim() - 1))
    return GrowingList.of_rows(rows, not isinstance(items[0], Tensor))


def as_index(index: Any) -> Any:
    """PyTorch would ask for the length of a list in a subscript."""
    return index.stacked() if isinstance(index, GrowingList) else index

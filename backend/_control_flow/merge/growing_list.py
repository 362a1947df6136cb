"""Lists whose length depends on data."""

from __future__ import annotations

import dis
import functools
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from latebind._control_flow.objects import messages, watching
from latebind._control_flow.objects.holders import Versioned
from latebind._torch_private.symbols import Size, known, require
from latebind._tracer.interface import active
from latebind._tracer.interruptions import Refusal

# From the narrowest to the widest.
NUMBERS: dict[torch.dtype, Any] = {
    torch.bool: bool | torch.SymBool,
    torch.int64: int | torch.SymInt,
    torch.float64: float | torch.SymFloat,
}


_ADD_IN_PLACE = next(x for x in dis.Bytecode("a += b") if x.argrepr == "+=")


class GrowingList(Versioned, list[Any]):
    """A list of tensors or numbers whose length depends on data.

    Its first `length` items are in `head`: stacked, or joined along `axis` if their sizes differ there.
    It is a list, and one that holds a tensor, so that `torch.cat` takes it. Numbers are held as bool, int64
    or float64. Tensors are copied into `head`, whose memory therefore may alias theirs: after a write to
    one, the other cannot be read. `may_repeat` says that two items may be the same tensor.
    """

    def __init__(
        self, head: Tensor, length: Size, axis: int | None, of_numbers: bool, may_repeat: bool = True
    ) -> None:
        super().__init__([head])
        self.head, self.length, self.axis, self.of_numbers = head, length, axis, of_numbers
        self.may_repeat = may_repeat
        self.tail: list[Any] = []
        self._version: GrowingList | None = None

    @staticmethod
    def of_rows(rows: Tensor, of_numbers: bool) -> GrowingList:
        if of_numbers and rows.dtype != torch.bool and not rows.is_complex():
            rows = rows.to(torch.float64 if rows.is_floating_point() else torch.int64)
        return GrowingList(rows, rows.shape[0], None, of_numbers)

    def copy(self) -> Self:
        twin = list.__new__(type(self))
        list.extend(twin, list.copy(self))
        vars(twin).update(vars(self), tail=self.tail.copy(), _version=None)
        return twin

    def is_same(self, other: GrowingList) -> bool:
        mine, others = ([*list.copy(each), *each.tail] for each in (self, other))
        return len(mine) == len(others) and all(map(operator.is_, mine, others))

    def version(self) -> GrowingList:
        if self._version is None or not self.is_same(self._version):
            self._version = self.copy()
        return self._version

    def revert(self, version: GrowingList) -> None:
        list.__setitem__(self, slice(None), list.copy(version))
        vars(self).update(vars(version), tail=version.tail.copy(), _version=version)

    def held(self) -> Sequence[Any]:
        return [self.head, *self.tail]

    def append(self, item: Any) -> None:
        self.tail.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        if not isinstance(items, GrowingList):
            return self.tail.extend(items)
        if type(items) is not GrowingList or self.of_numbers != items.of_numbers:
            self.refuse()
        if not self.of_numbers and self.head.dtype != items.head.dtype:
            self.refuse()
        axis = items.axis if self.axis is None else self.axis
        if items.axis not in (None, axis):
            self.refuse()
        self._become(_concatenated([self, items], axis), self.size() + items.size(), axis)

    def _become(self, head: Tensor, length: Size, axis: int | None) -> None:
        list.__setitem__(self, 0, head)
        self.head, self.length, self.axis, self.tail, self.may_repeat = head, length, axis, [], True

    def __repr__(self) -> str:
        return "[...]" if messages.is_only_shown() else messages.refuse()

    def __iadd__(self, items: Iterable[Any]) -> GrowingList:
        self.extend(items)
        return self

    def __add__(self, items: list[Any]) -> GrowingList:
        return self.copy().__iadd__(items)

    def __radd__(self, items: list[Any]) -> GrowingList:
        """Python calls this for `items += self` too, and then the result has to take the place of `items`."""
        if type(items) is not list:
            self.refuse()
        # What is assigned to, the caller's stack, `items` and this call's argument.
        if _adds_in_place(sys._getframe(1)) and sys.getrefcount(items) > 4 + _references_of_export(items):
            raise Refusal(
                "cannot export this `+=`: it adds an unknown number of items to a list that has other names.",
                "Keep the list in one variable, or write `a = a + b` if the others need not see the change.",
            )
        return self._after(items)

    def _after(self, items: list[Any]) -> GrowingList:
        if not all(map(self._can_hold, items)):
            self.refuse()
        result = self.copy()
        if items:
            result._become(_concatenated([items, self], self.axis), len(items) + self.size(), self.axis)
        return result

    def _can_hold(self, item: Any) -> bool:
        if not self.of_numbers:
            return isinstance(item, Tensor) and item.dtype == self.head.dtype
        return number_dtype(item) is not None

    def _like(self, others: Iterable[Any] = ()) -> Tensor:
        """An empty tensor of the dtype that holds every item, and these others."""
        items = [*self.tail, *others]
        if not all(map(self._can_hold, items)):
            self.refuse()
        kinds = map(number_dtype, items) if self.of_numbers else ()
        dtype = functools.reduce(torch.promote_types, kinds, self.head.dtype)  # type: ignore[arg-type]
        return active.get().new_tensor((), dtype, self.head.device)

    def size(self) -> Size:
        if list.__len__(self) != 1:  # Code written in C, such as heapq's, has taken it for a plain list.
            self.refuse()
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
            rows = self._rows()
            return GrowingList.of_rows(self._standing_for(sliced(rows, index), rows), self.of_numbers)
        item = self._rows()[index]
        if self.of_numbers:
            return item.item()
        return self._standing_for(active.get().in_new_memory(item), item) if self.may_repeat else item

    def _standing_for(self, copy: Tensor, *originals: Tensor) -> Tensor:
        return copy if self.of_numbers else as_possible_alias(copy, originals)

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            self.tail[index] = item
            return
        before, shape = self._rows(), getattr(item, "shape", ())
        rows = before.to(self._like([item]).dtype, copy=True)
        fits = len(shape) == rows.dim() - 1 and all(
            known(a == b) for a, b in zip(shape, rows.shape[1:], strict=True)
        )
        if isinstance(index, slice) or not (fits and self._can_hold(item)):
            self.refuse()
        rows[index] = item
        self._become(self._standing_for(rows, before, item), self.size(), None)

    def pop(self, index: Any = -1) -> Any:
        if not (isinstance(index, int) and index in (0, -1)):
            self.refuse()
        if index == -1 and self.tail:
            return self.tail.pop()
        item = self[index]
        self.keep(slice(1, None) if index == 0 else slice(None, -1))
        return item

    def keep(self, part: slice) -> None:
        rows = self[part].head
        self._become(rows, rows.shape[0], None)

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        if key is not None:
            self.refuse()
        self._become(self._numbers().sort(descending=reverse, stable=True).values, self.size(), None)

    def reverse(self) -> None:
        self.keep(slice(None, None, -1))

    def count(self, item: Any) -> Any:
        return (self._numbers() == item).sum().item()

    def index(self, item: Any) -> Any:  # type: ignore[override]
        (places,) = (self._numbers() == item).nonzero(as_tuple=True)
        require(places.shape[0] > 0, "the item is not in the list", ValueError)
        return places[0].item()

    def __eq__(self, items: object) -> Any:
        if type(items) is not list or not self.of_numbers:
            self.refuse()
        others = gather(items, (), self._like(items), None)
        padded = torch.cat([self._numbers().to(others.dtype), others])
        return (self.size() == len(items)) & (padded[: len(items)] == others).all().item()

    def __ne__(self, items: object) -> Any:
        return torch.sym_not(self == items)

    def _numbers(self) -> Tensor:
        return self.stacked() if self.of_numbers else self.refuse()

    def _rows(self) -> Tensor:
        if self.axis is not None:
            self.refuse()
        self.size()
        return gather(self, self.head.shape[1:], self._like(), None)

    def stacked(self) -> Tensor:
        """The items as a new tensor."""
        return active.get().in_new_memory(self._rows())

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

    __contains__ = __delitem__ = __mul__ = __reversed__ = __rmul__ = refuse
    __ge__ = __gt__ = __imul__ = __le__ = __lt__ = clear = insert = remove = refuse


def is_list(value: Any) -> bool:
    """Not of a user's subclass."""
    return type(value) is list or isinstance(value, GrowingList)


def length_of(items: list[Any]) -> Size:
    return items.size() if isinstance(items, GrowingList) else len(items)


def sliced(rows: Tensor, part: slice) -> Tensor:
    """A copy, as a list's slice is. A tensor takes no negative step."""
    return rows.flip(0) if part == slice(None, None, -1) else rows[part].clone()


def _adds_in_place(frame: types.FrameType) -> bool:
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    # Any call that gets here, such as that of `operator.iadd`, may be in place.
    return opcode != _ADD_IN_PLACE.opcode or argument == _ADD_IN_PLACE.arg


def _references_of_export(items: list[Any]) -> int:
    return sum(each.count_references(items) for each in watching.watcher_now().snapshots)


def number_dtype(value: Any) -> torch.dtype | None:
    return next((dtype for dtype, kinds in NUMBERS.items() if isinstance(value, kinds)), None)


def as_possible_alias(copy: Tensor, originals: Iterable[Tensor]) -> Tensor:
    tracer = active.get()
    tracer.memory_of(copy).may_be([tracer.memory_of(each) for each in originals])
    return copy


def _concatenated(lists: Sequence[list[Any]], axis: int | None) -> Tensor:
    grown = [each for each in lists if isinstance(each, GrowingList)]
    plain = [item for each in lists if not isinstance(each, GrowingList) for item in each]
    dtype = functools.reduce(torch.promote_types, (each._like(plain).dtype for each in grown))
    like = active.get().new_tensor((), dtype, grown[0].head.device)
    parts = [gather(each, (), like, axis) for each in lists]
    return grown[0]._standing_for(torch.cat(parts, axis or 0), *parts)


def gather(items: list[Any], shape: Iterable[Size], like: Any, axis: int | None) -> Tensor:
    """All the items of a list as one tensor, in the form of `GrowingList.head`."""
    options = {"dtype": like.dtype, "device": like.device}
    parts, rest = [], items
    if isinstance(items, GrowingList):
        head = items.head.to(like.dtype)
        if items.axis is None and axis is not None:
            joined = head.movedim(0, axis).flatten(axis, axis + 1)
            head = as_possible_alias(active.get().in_new_memory(joined), [head])
        parts, rest = [head], items.tail
    for item in rest:
        tensor = item if isinstance(item, Tensor) else torch.full((), item, **options)
        parts.append(tensor[None] if axis is None else tensor)
    if not parts:
        return torch.empty((0, *shape) if axis is None else tuple(shape), **options)
    if len(parts) == 1:
        return parts[0]
    of_numbers = items.of_numbers if isinstance(items, GrowingList) else not isinstance(items[0], Tensor)
    return as_possible_alias(torch.cat(parts, axis or 0), () if of_numbers else parts)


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
    if isinstance(items[0], Tensor):
        return GrowingList.of_rows(as_possible_alias(rows, items), of_numbers=False)
    return GrowingList.of_rows(rows, of_numbers=True)


def as_index(index: Any) -> Any:
    """PyTorch would ask for the length of a list in a subscript."""
    return index.stacked() if isinstance(index, GrowingList) else index

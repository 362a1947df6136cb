"""Sequences whose length depends on data, such as `range(n)` or the rows of a selection."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.objects import iterators
from latebind._control_flow.runtime.arrays import Array
from latebind._control_flow.runtime.variables import is_traced
from latebind._torch_private.symbols import Size, is_late, known, read_size, require


@dataclass(frozen=True, eq=False)
class Counted:
    length: Size | None  # None if it never ends
    item: Callable[[Size], Any]

    def __len__(self) -> int:
        return int(self.length)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, itertools.count() if self.length is None else range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        position = index + self.length if index < 0 else index
        torch._check((position >= 0) & (position < self.length), lambda: "index out of range")
        return self.item(position)


class CountedIterator:
    """An iterator over such a sequence. Branches and loops join its position like any attribute."""

    def __init__(self, items: Counted | GrowingList) -> None:
        self.items = items
        self.position: Size | None = 0  # None once another iterator or a running loop has taken it over

    def __iter__(self) -> CountedIterator:
        return self

    def __next__(self) -> Any:
        rest = self.rest()
        if rest.length is not None and not rest.length > 0:
            raise StopIteration
        self.position += 1  # type: ignore[operator]
        return rest.item(0)

    def is_fresh(self) -> bool:
        return isinstance(self.position, int) and self.position == 0

    def rest(self) -> Counted:
        if (start := self.position) is None:
            iterators.refuse()
        whole: Any = as_counted(self.items)
        if self.is_fresh():
            return whole
        length = None if whole.length is None else torch.sym_max(whole.length - start, 0)
        return Counted(length, lambda n: whole.item(start + n))


def taken_over(items: Any) -> Any:
    """`as_counted`, for a reader that leaves an iterator at no known position."""
    counted = as_counted(items)
    if isinstance(items, CountedIterator):
        items.position = None
    return counted


def as_counted(items: Any) -> Counted | None:
    """None for an iterable that cannot give its n-th item for an unknown n."""
    if isinstance(items, Counted):
        return items
    if isinstance(items, CountedIterator):
        return items.rest()
    if isinstance(items, GrowingList):
        return Counted(items.size(), items.__getitem__)
    if isinstance(items, Tensor | Array) and is_traced(items) and items.ndim:
        return Counted(items.shape[0], items.__getitem__)
    if isinstance(items, range):
        return Counted(len(items), lambda n: items.start + n * items.step)
    return None


def has_late_length(items: Any) -> bool:
    counted = as_counted(items)
    return counted is not None and is_late(counted.length)


def may_have_items(items: Any) -> Any:
    counted = as_counted(items)
    return counted is None or counted.length is None or counted.length > 0


def as_integer(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | Array) and is_traced(value) else value


def as_number(value: Any) -> Any:
    value = as_integer(value)
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def range_(*bounds: Any) -> Any:
    bounds = tuple(map(as_integer, bounds))
    if not is_late(bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_late(step):
        require(step != 0, "range() arg 3 must not be zero", ValueError)
        if known(stop - start == step):
            return (start,)
    elif step == 0:
        raise ValueError("range() arg 3 must not be zero")
    if known(step >= 0):
        length = (stop - start + step - 1) // torch.sym_max(step, 1)
    else:
        stride = torch.sym_max(torch.sym_max(step, -step), 1)
        direction = torch.sym_max(torch.sym_min(step, 1), -1)
        length = ((stop - start) * direction + stride - 1) // stride
    return Counted(torch.sym_max(length, 0), lambda n: start + n * step)


def enumerate_(iterable: Any, start: Size = 0) -> Any:
    counted = as_counted(iterable)
    if counted is None or not is_late(counted.length, start):
        return enumerate(iterable, start)
    taken_over(iterable)
    return CountedIterator(Counted(counted.length, lambda n: (start + n, counted.item(n))))


def zip_(*iterables: Any, strict: bool = False) -> Any:
    parts = [counted for counted in map(as_counted, iterables) if counted is not None]
    if len(parts) < len(iterables) or not any(map(has_late_length, parts)):
        return zip(*iterables, strict=strict)
    parts = list(map(taken_over, iterables))
    length, *others = (part.length for part in parts if part.length is not None)
    for other in others:
        if strict:
            torch._check(length == other, lambda: "zip() arguments differ in length")
        length = torch.sym_min(length, other)
    return CountedIterator(Counted(length, lambda n: tuple(part.item(n) for part in parts)))


def reversed_(items: Any) -> Any:
    counted: Any = as_counted(items)
    if not has_late_length(counted):
        return reversed(items)
    return CountedIterator(Counted(counted.length, lambda n: counted.item(counted.length - 1 - n)))


def map_(function: Callable[..., Any], *iterables: Any) -> Any:
    if not any(map(has_late_length, iterables)) or None in map(as_counted, iterables):
        return map(function, *iterables)
    rows = zip_(*iterables).rest()
    return CountedIterator(Counted(rows.length, lambda n: function(*rows.item(n))))


def iter_(items: Any, *sentinel: Any) -> Any:
    if sentinel or isinstance(items, CountedIterator) or not has_late_length(items):
        return iter(items, *sentinel)
    return CountedIterator(items if isinstance(items, GrowingList) else taken_over(items))


def count_(start: Size = 0, step: Size = 1) -> CountedIterator:
    return CountedIterator(Counted(None, lambda n: start + n * step))


def tolist(tensor: Tensor) -> Any:
    if tensor.dim() == 1 and is_late(tensor):
        return GrowingList.of_rows(tensor.clone(), of_numbers=True)
    if tensor.dim() > 1 and is_late(tensor.shape[0]):
        rows = tensor.clone()
        return Counted(rows.shape[0], lambda n: tolist(rows[n]))
    return tensor.tolist()


def unbind(input: Tensor, dim: int = 0) -> Any:
    if not is_late(input.shape[dim]):
        return input.unbind(dim)
    return Counted(input.shape[dim], lambda n: input.select(dim, n))


def split(tensor: Tensor, split_size: Any, dim: int = 0) -> Any:
    size = tensor.shape[dim]
    if isinstance(split_size, GrowingList):
        lengths = split_size.stacked()
        starts = lengths.cumsum(0) - lengths
        torch._check(lengths.sum().item() == size, lambda: "the split sizes must add up to the dimension")
        return Counted(
            lengths.shape[0], lambda n: tensor.narrow(dim, read_size(starts[n]), read_size(lengths[n]))
        )
    if not isinstance(split_size, int | torch.SymInt) or not is_late(size, split_size):
        return tensor.split(split_size, dim)
    count = torch.sym_max((size + split_size - 1) // split_size, 1)
    if not is_late(count):
        return tensor.split(split_size, dim)
    return Counted(count, lambda n: _piece(tensor, dim, split_size, n))


def chunk(tensor: Tensor, chunks: Any, dim: int = 0) -> Any:
    size = tensor.shape[dim]
    if not (is_late(size) and isinstance(chunks, int) and chunks > 0) or known(size % chunks == 0):
        return tensor.chunk(chunks, dim)
    each = torch.sym_max((size + chunks - 1) // chunks, 1)
    count = (size + each - 1) // each + chunks * (1 - torch.sym_min(size, 1))  # Nothing gives every chunk.
    return Counted(count, lambda n: _piece(tensor, dim, each, n))


def _piece(tensor: Tensor, dim: int, length: Size, n: Size) -> Tensor:
    return tensor[(*(slice(None),) * (dim % tensor.dim()), slice(n * length, (n + 1) * length))]

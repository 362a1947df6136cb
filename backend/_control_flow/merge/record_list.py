"""Lists of unknown length whose items are records: dicts, tuples or objects of tensors and numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.merge.growing_list import GrowingList, as_possible_alias, number_dtype, sliced
from latebind._control_flow.merge.templates import (
    Filled,
    Hole,
    Received,
    Same,
    identity,
    put_together,
    take_apart,
)
from latebind._control_flow.objects import watching
from latebind._control_flow.objects.aliases import is_mutable
from latebind._control_flow.objects.holders import ATOMS
from latebind._control_flow.values import Missing
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.symbols import Size, read_size, require
from latebind._tracer.interface import active

_CPU = torch.device("cpu")


class Unlike(Exception):
    """The items are not records of one layout."""


@dataclass(frozen=True)
class Field:
    """A tensor or a number that each record has."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | None, ...]  # None where the records may differ
    is_number: bool


@dataclass(frozen=True)
class Group:
    """A record, or a container inside one."""

    form: Any
    items: tuple[Layout, ...]
    example: Any = field(compare=False)


Layout = Field | Group | Same


def layout_of(value: Any, outer: frozenset[int] = frozenset()) -> Layout:
    """From here on, a write to the record would not reach its list, and so it is refused."""
    if dtype := number_dtype(value):
        return Field(dtype, _CPU, (), True)
    if isinstance(value, Tensor) and not is_jagged(value):
        return Field(
            value.dtype, value.device, tuple(n if type(n) is int else None for n in value.shape), False
        )
    if isinstance(value, Tensor | GrowingList | Missing) or type(value).__module__.startswith("latebind."):
        raise Unlike
    if (parts := take_apart(value)) is None:
        if not (isinstance(value, (*ATOMS, torch.nn.Module, type))):
            raise Unlike
        return Same(identity(value), value)
    if id(value) in outer:
        raise Unlike
    _watch(value)
    return Group(parts[0], tuple(layout_of(item, outer | {id(value)}) for item in parts[1]), value)


def _watch(record: Any) -> Any:
    if is_mutable(record):
        watching.watcher_now().aliases.add_record(record)
    return record


def common_layout(layouts: Sequence[Any]) -> Layout:
    first = layouts[0]
    if all(each == first for each in layouts):
        return first
    if all(isinstance(each, Group) and each.form == first.form for each in layouts):
        return replace(
            first, items=tuple(map(common_layout, zip(*(each.items for each in layouts), strict=True)))
        )
    if not all(isinstance(each, Field) for each in layouts):
        raise Unlike
    if len({(each.dtype, each.device, len(each.shape), each.is_number) for each in layouts}) > 1:
        raise Unlike
    sizes = zip(*(each.shape for each in layouts), strict=True)
    return replace(first, shape=tuple(column[0] if len(set(column)) == 1 else None for column in sizes))


def layouts_in(items: list[Any]) -> list[Layout]:
    if type(items) is GrowingList:
        raise Unlike
    if isinstance(items, RecordList):
        return [items.layout, *map(layout_of, items.tail)]
    return list(map(layout_of, items))


def fields_in(layout: Layout) -> list[Field]:
    if isinstance(layout, Group):
        return [each for item in layout.items for each in fields_in(item)]
    return [layout] if isinstance(layout, Field) else []


def _values_in(layout: Layout, record: Any) -> list[Any]:
    if not isinstance(layout, Group):
        return [record] if isinstance(layout, Field) else []
    _, items = take_apart(record)  # type: ignore[misc]
    return [each for pair in zip(layout.items, items, strict=True) for each in _values_in(*pair)]


def _build(layout: Layout, values: Iterator[Any]) -> Any:
    if not isinstance(layout, Group):
        return next(values) if isinstance(layout, Field) else layout.value
    return _watch(put_together(layout.example, layout.form, [_build(item, values) for item in layout.items]))


@dataclass(frozen=True, eq=False)
class Column:
    """One field of every record. Columns share nothing, so one that is never read is left out."""

    elements: Tensor  # of all the records, in one dimension
    places: Tensor  # a row for each record: where its elements start, then its sizes

    @staticmethod
    def of(kind: Field, value: Any) -> Column:
        tensor = torch.full((), value, dtype=kind.dtype) if kind.is_number else value
        place = torch.stack([torch.full((), n, dtype=torch.int64) for n in (0, *tensor.shape)])
        return Column(as_possible_alias(active.get().in_new_memory(tensor.flatten()), [tensor]), place[None])

    @staticmethod
    def joined(kind: Field, columns: Sequence[Column]) -> Column:
        width = 1 + len(kind.shape)
        if not columns:
            return Column(torch.empty(0, dtype=kind.dtype, device=kind.device), torch.empty(0, width).long())
        if len(columns) == 1:
            return columns[0]
        elements, is_start = [each.elements for each in columns], torch.arange(width) == 0
        starts = itertools.accumulate(each.shape[0] for each in elements)
        moved = [each.places + is_start * start for each, start in zip(columns[1:], starts, strict=False)]
        return Column(
            as_possible_alias(torch.cat(elements), elements), torch.cat([columns[0].places, *moved])
        )

    def item(self, kind: Field, index: Size) -> Any:
        place = self.places[index]
        sizes = [read_size(place[1 + dim]) if size is None else size for dim, size in enumerate(kind.shape)]
        tensor = self.elements.narrow(0, read_size(place[0]), math.prod(sizes)).view(sizes)
        if kind.is_number:
            return tensor.item()
        return as_possible_alias(active.get().in_new_memory(tensor), [self.elements])


class RecordList(GrowingList):
    """Its `head` has an element for each record that is in the columns, and no other use."""

    def __init__(self, layout: Layout, head: Tensor, columns: Sequence[Column]) -> None:
        super().__init__(head, head.shape[0], None, of_numbers=False)
        self.layout, self.columns = layout, columns

    @staticmethod
    def of(layout: Layout, lists: Sequence[list[Any]]) -> RecordList:
        """The items of all the lists, with none in the tail."""
        fields, rows, count = fields_in(layout), list[Sequence[Column]](), 0
        for each in lists:
            if isinstance(each, RecordList):
                rows, count, each = [*rows, each.columns], count + each.size() - len(each.tail), each.tail
            rows += [list(map(Column.of, fields, _values_in(layout, record))) for record in each]
            count += len(each)
        columns = [Column.joined(kind, [row[n] for row in rows]) for n, kind in enumerate(fields)]
        return RecordList(layout, torch.zeros(count, dtype=torch.bool), columns)

    def _joined(self, *lists: list[Any]) -> RecordList:
        try:
            return RecordList.of(common_layout([x for each in lists for x in layouts_in(each)]), lists)
        except Unlike:
            self.refuse()

    def extend(self, items: Iterable[Any]) -> None:
        if not isinstance(items, GrowingList):
            return self.tail.extend(items)
        self.revert(self._joined(self, items))

    def _after(self, items: list[Any]) -> RecordList:
        return self._joined(items, self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and -len(self.tail) <= index < 0:
            return self.tail[index]
        whole = self._joined(self) if self.tail else self
        if isinstance(index, slice):
            columns = [Column(each.elements, sliced(each.places, index)) for each in whole.columns]
            return RecordList(whole.layout, sliced(whole.head, index), columns)
        index = index.item() if isinstance(index, Tensor) else index
        require((index >= -self.size()) & (index < self.size()), "list index out of range", IndexError)
        pairs = zip(whole.columns, fields_in(whole.layout), strict=True)
        return _build(whole.layout, (column.item(kind, index) for column, kind in pairs))

    def keep(self, part: slice) -> None:
        self.revert(self[part])

    _rows = joined = GrowingList.refuse


@dataclass(frozen=True)
class Records:
    """The template of a `RecordList`."""

    layout: Layout
    head: Hole
    columns: tuple[tuple[Hole, Hole], ...]
    number: int
    sources: Sequence[Any] = field(compare=False)

    def take(self, value: Any, filled: Filled) -> None:
        if value is not Missing.IGNORED and self.head.slot not in filled:
            records = RecordList.of(self.layout, [value])
            self.head.take(records.head, filled)
            for (elements, places), column in zip(self.columns, records.columns, strict=True):
                elements.take(column.elements, filled)
                places.take(column.places, filled)

    def make(self, tensors: Received) -> Any:
        if self.number not in tensors.containers:
            columns = [
                Column(elements.make(tensors), places.make(tensors)) for elements, places in self.columns
            ]
            tensors.containers[self.number] = (
                RecordList(self.layout, self.head.make(tensors), columns),
                self.sources,
            )
        return tensors.containers[self.number][0]

"""Finds the template that covers the values that a variable has on several paths."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from latebind._control_flow.merge.growing_list import NUMBERS, GrowingList, is_list, length_of, number_dtype
from latebind._control_flow.merge.record_list import (
    RecordList,
    Records,
    Unlike,
    common_layout,
    fields_in,
    layouts_in,
)
from latebind._control_flow.merge.templates import (
    Apart,
    Container,
    Growing,
    Hole,
    Optional,
    Same,
    Slot,
    Template,
    Varying,
    identity,
    split_partial,
    take_apart,
)
from latebind._control_flow.values import Conflict, Either, Missing, Partial
from latebind._torch_private.fake_tensors import formula
from latebind._torch_private.jagged import is_jagged
from latebind._tracer.interface import Tracer
from latebind._tracer.interruptions import current_location
from latebind.lowering.errors import Location

_CPU = torch.device("cpu")
_SAME_KIND = "Give it the same type, dtype and number of dimensions on every path."
_LIST_ITEMS = (
    "A list whose length depends on data can hold numbers; tensors of one dtype whose sizes differ in at "
    "most one dimension; or dicts, tuples and objects that have the same fields, dtypes and ranks."
)


class Fork(NamedTuple):
    """The test that chose between two paths, and the line that first made it."""

    condition: Any
    origin: Location | None


class Mismatch(Exception):
    def __init__(self, values: Sequence[Any], advice: str = _SAME_KIND) -> None:
        self.difference, self.advice = " or ".join(dict.fromkeys(map(_describe, values))), advice


def _describe(value: Any) -> str:
    if isinstance(value, Either):
        return value.conflict.difference
    if isinstance(value, Tensor):
        return f"a {value.dim()}-d {str(value.dtype).removeprefix('torch.')} tensor"
    if isinstance(value, GrowingList):
        return "a list whose length depends on data"
    if isinstance(value, list | tuple | dict | set):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"


def _widest(numbers: Sequence[Any]) -> torch.dtype:
    return max((dtype for dtype in map(number_dtype, numbers) if dtype), key=list(NUMBERS).index)


def _has_records(items: list[Any]) -> bool:
    plain = items.tail if isinstance(items, GrowingList) else items
    is_simple = all(number_dtype(x) or (isinstance(x, Tensor) and not is_jagged(x)) for x in plain)
    return isinstance(items, RecordList) or not is_simple


class Joiner:
    """Each method takes one value for each path. Values that agree on every path share a slot."""

    def __init__(
        self,
        tracer: Tracer,
        existing: Collection[int],
        paths: Sequence[Callable[[], AbstractContextManager[None]]],
        fork: Fork | None,
        keeps_apart: bool,
    ) -> None:
        """`existing` holds the ids of the containers whose contents are joined in place.

        Inside each of `paths`, those containers hold what that path left in them.
        """
        self.tracer, self.existing, self.fork = tracer, existing, fork
        self._paths, self._keeps_apart = paths, keeps_apart
        self.slots: list[Slot] = []
        self.sources: dict[int, Sequence[Any]] = {}  # for a slot of tensors, the value on each path
        self._containers: dict[Any, int] = {}
        self._slot_numbers: dict[Any, int] = {}
        self._sizes: dict[Any, Varying] = {}

    def variable(self, values: Sequence[Any]) -> Template:
        """Unlike an item of a container, a variable may be absent on some paths, or of no use on any."""
        if conflict := next((value for value in values if isinstance(value, Conflict)), None):
            return Same(conflict, conflict)
        try:
            present = [value for value in values if value is not Missing.IGNORED]
            if len(set(map(identity, present))) == 1 and self._is_usable(present[0]):
                return Same(identity(present[0]), present[0])
            for absent in (Missing.UNBOUND, None):
                if any(x is absent or (isinstance(x, Partial) and x.otherwise is absent) for x in values):
                    inner, flags = zip(*(split_partial(value, absent) for value in values), strict=True)
                    return Optional(self.variable(inner), self.join(flags), absent)
            return self.join(values)
        except Mismatch as mismatch:
            origin = self.fork.origin if self.fork else None
            conflict = Conflict(mismatch.difference, mismatch.advice, origin or current_location())
            if not (self.fork and self._keeps_apart and len(present) == 2):
                return Same(conflict, conflict)
            first, second = present
            return Apart(
                Either(self.fork.condition, first, second, conflict),
                self.variable([first, Missing.IGNORED]),
                self.variable([Missing.IGNORED, second]),
            )

    def join(self, values: Sequence[Any]) -> Template:
        present = [value for value in values if value is not Missing.IGNORED]
        first = present[0] if present else Missing.IGNORED
        if len(set(map(identity, present))) <= 1 and self._is_usable(first):
            return Same(identity(first), first)
        if all(number_dtype(x) or (isinstance(x, Tensor) and not is_jagged(x)) for x in present):
            return self._hole(values, present)
        parts = self._read(take_apart, values)
        forms = [
            part and part[0]
            for part, value in zip(parts, values, strict=True)
            if value is not Missing.IGNORED
        ]
        if forms[0] is not None and all(form == forms[0] for form in forms):
            count = len(next(filter(None, parts))[1])
            columns = [[part[1][n] if part else Missing.IGNORED for part in parts] for n in range(count)]
            return Container(tuple(map(self.join, columns)), self._number_of(values), forms[0], values)
        if not all(map(is_list, present)):
            raise Mismatch(present)
        copies = [each for each in self._read(lambda items: items.copy(), values) if each is not None]
        if any(map(_has_records, copies)):
            return self._records(values, copies)
        return self._growing(present, copies)

    def _read(self, read: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
        """Reads each value as its path left it. Gives None for one that is ignored."""
        results = []
        for path, value in zip(self._paths, values, strict=True):
            with path():
                results.append(None if value is Missing.IGNORED else read(value))
        return results

    def _number_of(self, containers: Sequence[Any]) -> int:
        key = tuple(id(each) for each in containers if each is not Missing.IGNORED)
        return self._containers.setdefault(key, len(self._containers))

    def _is_usable(self, value: Any, seen: frozenset[int] = frozenset()) -> bool:
        """Whether the value means something outside the regions that have just been traced."""
        if id(value) in self.existing or id(value) in seen:
            return True
        if isinstance(value, GrowingList):
            inside = [value.head, value.length, *value.tail]
        elif not isinstance(value, Tensor) and (parts := take_apart(value)):
            inside = parts[1]
        else:
            return self.tracer.is_in_scope(value)
        return all(self._is_usable(item, seen | {id(value)}) for item in inside)

    def _hole(self, values: Sequence[Any], present: Sequence[Any]) -> Hole:
        key = tuple(map(identity, values))
        tensors = [value for value in present if isinstance(value, Tensor)]
        if not tensors:
            number = _widest(present)
            return self._add(key, Slot(torch.promote_types(number, torch.int64), _CPU, ()), number)
        like = tensors[0]
        if any((x.dim(), x.dtype, x.device) != (like.dim(), like.dtype, like.device) for x in tensors):
            raise Mismatch(present)
        if len(tensors) < len(present) and (like.dim() or not torch.can_cast(_widest(present), like.dtype)):
            raise Mismatch(
                present, "Start from a tensor, such as `torch.zeros_like(x)`, instead of a number."
            )
        sizes = [
            [x.shape[dim] if isinstance(x, Tensor) else None for x in values] for dim in range(like.dim())
        ]
        hole = self._add(key, Slot(like.dtype, like.device, tuple(map(self._size, sizes))))
        self.sources[hole.slot] = values
        return hole

    def _size(self, sizes: Sequence[Any]) -> Any:
        key = tuple(None if size is None else formula(size) for size in sizes)
        distinct = {size for size in key if size is not None}
        only, *others = distinct
        if not others and self.tracer.can_compute(only) and (None not in key or self._is_always_a_size(only)):
            return only
        # A loop's body is traced again if it breaks this bound. With it, `tokens[-1:]` has one element.
        return self._varying(key, least=int(all(self.tracer.decide(size >= 1) for size in distinct)))

    def _is_always_a_size(self, size: Any) -> bool:
        """A path that has no such tensor makes a stand-in, where a formula may be negative or divide by 0."""
        return self.tracer.is_valid_size(size)

    def _varying(self, key: Any, least: int = 0) -> Varying:
        return self._sizes.setdefault(key, Varying(len(self._sizes), least))

    def _add(self, key: Any, slot: Slot, number: torch.dtype | None = None) -> Hole:
        if key not in self._slot_numbers:
            self._slot_numbers[key] = len(self.slots)
            self.slots.append(slot)
        return Hole(self._slot_numbers[key], slot.dtype, slot.device, number)

    def _growing(self, sources: Sequence[list[Any]], lists: Sequence[list[Any]]) -> Growing:
        """`lists` are copies of `sources`, with the items that each path left in them."""
        grown = [each for each in lists if isinstance(each, GrowingList)]
        items = [item for each in lists for item in (each.tail if isinstance(each, GrowingList) else each)]
        kinds = {(each.of_numbers, each.head.dtype, each.head.device) for each in grown}
        kinds |= {
            (False, x.dtype, x.device) if isinstance(x, Tensor) else (True, _widest([x]), _CPU) for x in items
        }
        shapes = [[formula(size) for size in getattr(item, "shape", ())] for item in items]
        for each in grown:
            shape = [None if dim == each.axis else formula(size) for dim, size in enumerate(each.head.shape)]
            shapes.append(shape[1:] if each.axis is None else shape)
        if len(kinds) > 1 or len(set(map(len, shapes))) > 1:
            raise Mismatch(lists, _LIST_ITEMS)
        uneven = [
            dim
            for dim, sizes in enumerate(zip(*shapes, strict=True))
            if len(set(sizes)) > 1 or sizes[0] is None or not self.tracer.can_compute(sizes[0])
        ]
        if len(uneven) > 1:
            raise Mismatch(lists, _LIST_ITEMS)
        (of_numbers, dtype, device), axis = kinds.pop(), next(iter(uneven), None)
        lengths = tuple(identity(length_of(each)) for each in lists)
        # Lists that grow in step keep equal sizes.
        extents = lengths if axis is None else tuple(self._extent(each, axis) for each in lists)
        varying = self._varying(("list", *extents), self._least_length(lists) if axis is None else 0)
        shape = (
            [varying, *shapes[0]] if axis is None else [*shapes[0][:axis], varying, *shapes[0][axis + 1 :]]
        )
        empty = tuple(0 if dim == axis else self.tracer.number(size) for dim, size in enumerate(shapes[0]))
        head = self._add(("list", *map(id, sources)), Slot(dtype, device, tuple(shape)))
        length = self._add(lengths, Slot(torch.int64, _CPU, ()), torch.int64)
        may_repeat = not of_numbers and any(map(self._may_repeat, lists))
        return Growing(head, length, axis, of_numbers, may_repeat, self._number_of(sources), empty, sources)

    def _least_length(self, lists: Sequence[list[Any]]) -> int:
        return int(all(self.tracer.decide(formula(length_of(each)) >= 1) for each in lists))

    def _records(self, values: Sequence[Any], lists: Sequence[list[Any]]) -> Records:
        try:
            layout = common_layout([x for each in self._read(layouts_in, values) for x in each or ()])
        except Unlike:
            raise Mismatch(lists, _LIST_ITEMS) from None
        if not fields_in(layout):
            raise Mismatch(lists, _LIST_ITEMS)
        sources = [each for each in values if each is not Missing.IGNORED]
        key = ("records", *map(id, sources))
        count = self._varying(key, self._least_length(lists))
        columns = tuple(
            (
                self._add((key, n, "elements"), Slot(kind.dtype, kind.device, (self._varying((key, n)),))),
                self._add(
                    (key, n, "places"), Slot(torch.int64, _CPU, (count, sympy.Integer(1 + len(kind.shape))))
                ),
            )
            for n, kind in enumerate(fields_in(layout))
        )
        head = self._add(key, Slot(torch.bool, _CPU, (count,)))
        return Records(layout, head, columns, self._number_of(sources), sources)

    def _may_repeat(self, items: list[Any]) -> bool:
        """Whether two items may share memory, counting those that other steps of a loop add."""
        if isinstance(items, GrowingList):
            return items.may_repeat or self._may_repeat(items.tail)
        memories = [self.tracer.memory_of(item) for item in items]
        return len(set(memories)) < len(memories) or any(x.region.is_open or x.may_alias for x in memories)

    @staticmethod
    def _extent(items: list[Any], axis: int) -> Any:
        if not isinstance(items, GrowingList):
            return sum(formula(item.shape[axis]) for item in items)
        head = (
            items.head.shape[0] * items.head.shape[axis + 1] if items.axis is None else items.head.shape[axis]
        )
        return formula(head) + Joiner._extent(items.tail, axis)

"""Which objects a value may be, once paths have rejoined.

A join makes a new tensor or container, where Python would have one of the old ones. The difference shows
in `is`, and when one of the two is changed. The tracer deals with changes to tensors.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from latebind._control_flow.objects.holders import CONTAINERS, Contents, Versioned, contents
from latebind._control_flow.values import Missing
from latebind._tracer.interruptions import Refusal, current_location
from latebind.lowering.errors import Location

_ANY_RECORD = object()


@dataclass(frozen=True, eq=False)
class Joined:
    value: Any
    sources: Sequence[Any]  # one for each path
    condition: Any  # the formula that holds on a branch's first path. A loop has none.


@dataclass(eq=False)
class _Copy:
    """A container that stands for objects which can still be reached in another way."""

    value: Any
    originals: list[Any]
    location: Location | None
    before: list[Contents]

    @property
    def is_record(self) -> bool:
        return any(each is _ANY_RECORD for each in self.originals)

    def read(self) -> list[Contents]:
        return [part for each in (self.value, *self.originals) for part in _contents_of(each)]

    def refusal(self) -> Refusal:
        subject = f"cannot export a write to a {type(self.value).__name__}"
        if self.is_record:
            advice = "Finish it before it is appended, or build a new one."
            return Refusal(f"{subject} in a list whose length depends on data.", advice, self.location)
        advice = (
            "Write to each object under an `if` of its own, or keep the values in a tensor and index that."
        )
        return Refusal(f"{subject} that data chose on this line.", advice, self.location)


def _contents_of(item: Any) -> list[Contents]:
    if isinstance(item, Versioned):
        return [contents(item)]
    own = [contents(item)] if isinstance(item, CONTAINERS) else []
    return [*own, contents(vars(item))] if hasattr(item, "__dict__") else own


def is_mutable(value: Any) -> bool:
    return not isinstance(value, tuple | slice)


class Aliases:
    def __init__(self) -> None:
        self._shared: set[int] = set()  # the values that stand for an object from before their join
        self._tensors: dict[int, Joined] = {}
        self._copies: dict[int, _Copy] = {}

    # Identity

    def add_tensor(self, joined: Joined, is_shared: bool) -> None:
        self._tensors[id(joined.value)] = joined
        if is_shared:
            self._shared.add(id(joined.value))

    def _candidates(self, value: Any) -> set[int]:
        found, pending = set(), [value]
        while pending:
            if id(item := pending.pop()) not in found and item is not Missing.IGNORED:
                found.add(id(item))
                pending += self._tensors[id(item)].sources if id(item) in self._tensors else ()
                pending += self._copies[id(item)].originals if id(item) in self._copies else ()
        return found

    def is_joined(self, value: Any) -> bool:
        return id(value) in self._tensors or id(value) in self._copies

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._shared

    @property
    def any_shared(self) -> bool:
        return bool(self._shared)

    def same(self, first: Any, second: Any) -> Any:
        """The formula for `first is second`, or None if that takes more than the branches' conditions."""
        if first is second:
            return sympy.true
        if not self._candidates(first) & self._candidates(second):
            return sympy.false
        order = list(self._tensors)
        joins = [self._tensors[id(each)] for each in (first, second) if id(each) in self._tensors]
        latest = max(joins, key=lambda each: order.index(id(each.value)), default=None)
        if latest is None or latest.condition is None:
            return None
        other = second if latest.value is first else first
        then, otherwise = (self.same(source, other) for source in latest.sources)
        if then is None or otherwise is None:
            return None
        return (latest.condition & then) | (~latest.condition & otherwise)

    # Copies

    def add_copies(self, made: Sequence[Joined], reachable: Collection[int]) -> None:
        """`reachable` has the ids of the objects that the program can still get at, after the join."""
        for joined in made:
            others = {id(x) for each in made if each is not joined for x in each.sources}
            shared = [
                x
                for x in joined.sources
                if x is not Missing.IGNORED
                and (id(x) in reachable or id(x) in others or id(x) in self._copies)
            ]
            if shared:
                shared += [
                    x for each in shared if id(each) in self._copies for x in self._copies[id(each)].originals
                ]
                copy = self._copies[id(joined.value)] = _Copy(joined.value, shared, current_location(), [])
                copy.before = copy.read()
                self._shared.add(id(joined.value))

    def add_record(self, record: Any) -> None:
        """For an item of a list of unknown length, which keeps only its contents. It may be any other."""
        copy = self._copies.setdefault(id(record), _Copy(record, [], current_location(), []))
        if not copy.is_record:
            copy.originals.append(_ANY_RECORD)
            copy.before = copy.read()
            self._shared.add(id(record))

    def check_copies(self) -> None:
        for copy in self._copies.values():
            if all(now.is_same(then) for now, then in zip(copy.read(), copy.before, strict=True)):
                continue
            is_intact = all(a.is_same(b) for a, b in zip(_contents_of(copy.value), copy.before, strict=False))
            if not is_intact or sys.getrefcount(copy.value) > 2:  # Otherwise nothing can read it again.
                raise copy.refusal()

    def accept_changes(self) -> None:
        """For when export itself has set the objects back, or set them to joined values."""
        for copy in self._copies.values():
            copy.before = copy.read()

"""An iterator cannot be wound back, so one that moved on only some paths must not be used again."""

from __future__ import annotations

import gc
import io
import itertools
import operator
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from latebind._control_flow.objects.holders import has_native_state, read_cell
from latebind._tracer.interruptions import Refusal


def is_native(value: Any) -> bool:
    """An iterator that is written in Python keeps its position in attributes, like any other state."""
    kind: type = type(value)
    return (
        hasattr(kind, "__next__")
        and has_native_state(kind)
        and not issubclass(kind, io.StringIO | io.BytesIO)
    )


def position(value: Any) -> list[Any] | None:
    """Something that changes when an iterator advances, or None for any other value."""
    if not is_native(value):
        return None
    found: list[Any] = []
    pending, seen = [value], {id(value)}
    while pending:
        iterator = pending.pop()
        held = gc.get_referents(iterator)
        found += [operator.length_hint(iterator), *map(id, held)]
        found.append(repr(iterator) if isinstance(iterator, itertools.count) else None)
        found.append(getattr(getattr(iterator, "gi_frame", None), "f_lasti", None))
        for item in held:
            for inner in item if isinstance(item, tuple) else [item]:  # `zip` keeps its own in a tuple.
                if is_native(inner) and id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)
    return found


def refuse() -> NoReturn:
    raise Refusal(
        "cannot export this use of an iterator: how far it has advanced depends on data.",
        "Put its items in a list, and index that with a counter.",
    )


class Spoiled:
    """Takes the place of a local variable's iterator, which is harmless if it is never used again."""

    def __iter__(self) -> Spoiled:
        return self

    def __next__(self) -> NoReturn:
        refuse()


class Watched:
    """The iterators in some variables, and others that are held elsewhere, with their present positions."""

    def __init__(self, cells: Sequence[types.CellType], held: Sequence[Any]) -> None:
        self._variables = [
            (cell, read_cell(cell), position(read_cell(cell))) for cell in cells if is_native(read_cell(cell))
        ]
        self._held = [(each, position(each)) for each in held]

    def spoil_moved(self) -> None:
        if any(position(each) != before for each, before in self._held):
            refuse()
        for cell, iterator, before in self._variables:
            if read_cell(cell) is iterator and position(iterator) != before:
                cell.cell_contents = Spoiled()

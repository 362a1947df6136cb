"""An iterator cannot be wound back, so one that moved on only some paths must not be used again."""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

from latebind._export.interruptions import Refusal


def position(value: Any) -> list[Any] | None:
    """Something that changes when an iterator advances, or None for any other value."""
    if not isinstance(value, Iterator):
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
                if isinstance(inner, Iterator) and id(inner) not in seen:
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

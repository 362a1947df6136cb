"""Items and attributes that data chooses, as in `experts[n]` or `self[f"expert_{n}"]`: a branch for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from latebind._control_flow.merge.branching import assume
from latebind._control_flow.objects import messages
from latebind._control_flow.runtime.arrays import Table
from latebind._control_flow.runtime.call_frame import Frame
from latebind._control_flow.runtime.formatting import StringFromData, matching_names
from latebind._control_flow.runtime.sequences import as_number
from latebind._control_flow.runtime.variables import read, truth

Function = Callable[..., Any]


def subscripted(frame: Frame, container: Any) -> Any:
    if type(container) in (list, tuple) or isinstance(
        container, torch.nn.ModuleList | torch.nn.ParameterList
    ):
        return _Listed(frame, container)
    if type(container) is dict or isinstance(container, torch.nn.ModuleDict | torch.nn.ParameterDict):
        return _Keyed(frame, container)
    return Table(container) if type(container) is np.ndarray else container


class _Listed:
    def __init__(self, frame: Frame, items: Any) -> None:
        self.frame, self.items = frame, items

    def __getitem__(self, index: Any) -> Any:
        index, count = as_number(index), len(self.items)
        if not isinstance(index, torch.SymInt):
            return self.items[index]
        assume((index >= -count) & (index < count), "IndexError: list index out of range")
        return _item_at(self.frame, index % count, list(self.items))


class _Keyed:
    def __init__(self, frame: Frame, items: Any) -> None:
        self.frame, self.items = frame, items

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, torch.SymInt) and (numbers := [n for n in self.items if isinstance(n, int)]):
            numbered = {number: self.items[number] for number in numbers}
            return _item_numbered(self.frame, key, numbered, "KeyError: no item has this key")
        if type(key) is StringFromData:
            chosen, names = matching_names(key, self.items.keys())
            numbered = {number: self.items[name] for number, name in names.items()}
            return _item_numbered(self.frame, chosen, numbered, "KeyError: no item has this key")
        return self.items[key]


def getattr_(frame: Frame, owner: Any, name: Any, *default: Any) -> Any:
    if type(name) is not StringFromData:
        return getattr(owner, name, *default)
    if default:
        messages.refuse()
    chosen, names = matching_names(name, _attribute_names(owner))
    numbered = {number: getattr(owner, each) for number, each in names.items()}
    return _item_numbered(frame, chosen, numbered, "AttributeError: no attribute has this name")


def _attribute_names(owner: Any) -> list[str]:
    # A module's `dir` leaves out the names that start with a digit.
    children = owner.named_children() if isinstance(owner, torch.nn.Module) else ()
    return [*dir(owner), *(name for name, _ in children)]


def _item_numbered(frame: Frame, number: Any, items: dict[int, Any], missing: str) -> Any:
    if not items:
        messages.refuse()
    matches = torch.tensor(list(items), dtype=torch.int64) == number
    assume(matches.any().item(), missing)
    return _item_at(frame, matches.long().argmax().item(), list(items.values()))


def _item_at(frame: Frame, position: Any, items: Sequence[Any]) -> Any:
    def select(item: Function, start: int, end: int) -> Any:
        if end - start == 1:
            return item(start)
        middle = (start + end) // 2
        return frame.choose(
            truth(position < middle), lambda: select(item, start, middle), lambda: select(item, middle, end)
        )

    if all(map(callable, items)):
        return lambda *args, **kwargs: read(
            select(lambda n: items[n](*args, **kwargs), 0, len(items)), "this call's result"
        )
    return read(select(items.__getitem__, 0, len(items)), "this item")

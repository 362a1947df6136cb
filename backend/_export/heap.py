"""Remembers the mutable Python objects that some roots reach, to see and undo what tracing does to them."""

from __future__ import annotations

import collections
import logging
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind._export.values import Missing
from latebind._torch_private.fake_tensors import SYMBOLIC

_OPAQUE = (torch.Tensor, type, types.ModuleType, logging.Logger, str, int, float, type(None), *SYMBOLIC)
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True, eq=False)
class Contents:
    keys: Any  # what must agree between paths
    values: Sequence[Any]

    def is_same(self, other: Contents) -> bool:
        return self.keys == other.keys and all(a is b for a, b in zip(self.values, other.values, strict=True))


@dataclass(frozen=True, eq=False)
class Globals:
    """The few globals that a function names."""

    namespace: dict[str, Any]
    names: Sequence[str]


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing.UNBOUND


def write_cell(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value
    if value is Missing.UNBOUND:
        del cell.cell_contents


def contents(holder: Any) -> Contents:
    if isinstance(holder, dict):
        return Contents(list(dict.keys(holder)), list(dict.values(holder)))
    if isinstance(holder, set):
        return Contents(frozenset(holder), ())
    if isinstance(holder, types.CellType):
        return Contents(None, [read_cell(holder)])
    if isinstance(holder, Globals):
        return Contents(holder.names, [holder.namespace[name] for name in holder.names])
    items = list.copy(holder) if isinstance(holder, list) else list(holder)
    return Contents(len(items), items)


def refill(holder: Any, new: Contents) -> None:
    if isinstance(holder, dict):
        # A subclass may forbid changes, or mirror them in attributes, which are refilled by themselves.
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        for key, value in zip(new.keys, new.values, strict=True):
            base.__setitem__(holder, key, value)
    elif isinstance(holder, types.CellType):
        write_cell(holder, new.values[0])
    elif isinstance(holder, Globals):
        holder.namespace.update(zip(new.keys, new.values, strict=True))
    elif isinstance(holder, list):
        list.__setitem__(holder, slice(None), new.values)
    else:
        holder.clear()
        holder.update(new.keys) if isinstance(holder, set) else holder.extend(new.values)


class Heap:
    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.reached: dict[int, Any] = {id(each): each for each in skipped}
        self.before: dict[int, Contents] = {}
        self.held_iterators: list[Iterator[Any]] = []  # those that are not just roots
        pending = list(roots)
        while pending:
            item = pending.pop()
            if not isinstance(item, _OPAQUE) and id(item) not in self.reached:
                self.reached[id(item)] = item
                held = self._visit(item)
                self.held_iterators += [each for each in held if isinstance(each, Iterator)]
                pending += held

    def _visit(self, item: Any) -> Sequence[Any]:
        if isinstance(item, torch.nn.Module):
            # Its many tables of hooks are not worth following. But a model may add a forward hook in its
            # first call and note that in an attribute, and the two must be undone together.
            attributes = vars(item)
            for table in (attributes, *(attributes[name] for name in _FORWARD_HOOKS if name in attributes)):
                self.reached[id(table)], self.before[id(table)] = table, contents(table)
            return [value for name, value in attributes.items() if "_hooks" not in name]
        if isinstance(item, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            return [item.__self__]
        if isinstance(item, types.FunctionType):
            return item.__closure__ or ()
        found = list(item) if isinstance(item, tuple) else []
        if isinstance(item, list | dict | set | collections.deque | types.CellType | Globals):
            self.before[id(item)] = contents(item)
            found += self.before[id(item)].values
        if isinstance(item, Globals):
            return [
                value for value in found if isinstance(value, list | dict | set | Iterator | torch.nn.Module)
            ]
        return [*found, vars(item)] if hasattr(item, "__dict__") else found

    def changes(self) -> dict[int, Contents]:
        now = ((key, contents(self.reached[key])) for key in self.before)
        return {key: new for key, new in now if not new.is_same(self.before[key])}

    def restore(self) -> dict[int, Contents]:
        """Returns the changes that it undid."""
        changes = self.changes()
        for key in changes:
            refill(self.reached[key], self.before[key])
        return changes

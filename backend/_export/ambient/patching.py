"""Puts stand-ins in the place of built-in functions and methods for a while, whatever they are called.

A built-in has no code to swap, as `redirection.py` does for Python functions, so each reference is changed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from latebind._control_flow.objects.holders import Slots, contents, read_cell


class StandIn:
    """It keeps the function that it stands for in a slot, which is never replaced."""

    __slots__ = ()


def _set_in_class(kind: type, name: str, value: Any) -> None:
    """Also for a class written in C, which `setattr` refuses. None removes the name."""
    (namespace,) = gc.get_referents(vars(kind))
    if value is None:
        del namespace[name]
    else:
        namespace[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


@contextlib.contextmanager
def methods_replaced(stand_ins: Mapping[tuple[type, str], Any]) -> Iterator[None]:
    originals = {(kind, name): vars(kind).get(name) for kind, name in stand_ins}
    with contextlib.ExitStack() as undo:
        for (kind, name), stand_in in stand_ins.items():
            _set_in_class(kind, name, stand_in)
            undo.callback(_set_in_class, kind, name, originals[kind, name])
        yield


def module_namespaces() -> list[dict[str, Any]]:
    modules = (each for each in list(sys.modules.values()) if isinstance(each, types.ModuleType))
    return [object.__getattribute__(each, "__dict__") for each in modules]  # which wakes no lazy module


def replace_references(holders: Iterable[Any], new: Mapping[int, Any]) -> list[Any]:
    """`new` has the replacements by the id of what they replace. Returns the holders that have changed."""
    found = [each for each in holders if not new.keys().isdisjoint(map(id, _values(each)))]
    for holder in found:
        for key, value in list(_entries(holder)):
            if id(value) in new:
                _assign(holder, key, new[id(value)])
    return found


def _values(holder: Any) -> Iterable[Any]:
    return list(holder.values()) if type(holder) is dict else (value for _, value in _entries(holder))


def _entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    """An object's attributes are in its `__dict__`, which is a holder of its own."""
    kind: type = type(holder)
    if issubclass(kind, dict):
        return dict.items(holder)
    if issubclass(kind, list):
        return enumerate(list.copy(holder))
    if issubclass(kind, type):
        return vars(holder).items()
    if kind is types.CellType:
        return [(None, read_cell(holder))]
    if kind is types.FunctionType:
        return enumerate(holder.__defaults__ or ())
    if issubclass(kind, functools.partial):
        return [(None, holder.func)]
    if kind is Slots and not isinstance(holder.owner, StandIn):
        held = contents(holder)
        return zip(held.keys, held.values, strict=True)
    return ()


def _assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict):
        dict.__setitem__(holder, key, value)
    elif isinstance(holder, list):
        list.__setitem__(holder, key, value)
    elif isinstance(holder, type):
        _set_in_class(holder, key, value)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif isinstance(holder, types.FunctionType):
        defaults = list(holder.__defaults__ or ())
        defaults[key] = value
        holder.__defaults__ = tuple(defaults)
    elif isinstance(holder, functools.partial):
        state: Any = holder.__reduce__()[2]
        holder.__setstate__((value, *state[1:]))  # type: ignore[attr-defined]
    else:
        holder.members[key].__set__(holder.owner, value)

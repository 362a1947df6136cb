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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

# The reference counts at the last search, and the holders that it found.
_last_search: dict[tuple[int, ...], list[Any]] = {}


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


@contextlib.contextmanager
def references_replaced(pairs: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Takes pairs of a function and its stand-in, an object with slots.

    The local variables of a running function are left alone.
    """
    holders = _holders([function for function, _ in pairs], tuple({type(stand_in) for _, stand_in in pairs}))
    try:
        _replace(holders, {id(function): stand_in for function, stand_in in pairs})
        yield
    finally:
        _replace(holders, {id(stand_in): function for function, stand_in in pairs})


def _holders(functions: list[Any], stand_ins: tuple[type, ...]) -> list[Any]:
    """A search of all objects costs more than a small export, so it is repeated only for new references."""
    counts = (*map(id, functions), *map(sys.getrefcount, functions))
    if counts in _last_search:
        return _last_search[counts]
    found = [
        each for each in gc.get_referrers(*functions) if type(each) not in stand_ins and each is not functions
    ]
    # A tuple cannot be changed, but a function's defaults can be given another.
    owners = gc.get_referrers(*(each for each in found if isinstance(each, tuple | dict)))
    holders = [each for each in found if not isinstance(each, tuple)]
    holders += [each for each in owners if issubclass(type(each), type | types.FunctionType)]
    if gc.get_freeze_count():  # The search leaves those objects out.
        holders += [vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    holders = [
        each for each in holders if not isinstance(each, dict) or not _is_class_namespace(each, holders)
    ]
    holders = [each for each in holders if not isinstance(each, types.FunctionType) or each.__defaults__]
    _last_search.clear()
    if all(map(_is_permanent, holders)):  # Nothing else may be kept alive from here.
        _last_search[counts] = holders
    return holders


def _is_class_namespace(namespace: dict[Any, Any], holders: Sequence[Any]) -> bool:
    classes = (each for each in holders if isinstance(each, type))
    return "__module__" in namespace and any(gc.get_referents(vars(each))[0] is namespace for each in classes)


def _is_permanent(holder: Any) -> bool:
    if isinstance(holder, dict):
        return "__spec__" in holder
    return isinstance(holder, type | types.FunctionType) and "<locals>" not in holder.__qualname__


def _replace(holders: Sequence[Any], new: Mapping[int, Any]) -> None:
    def each_entry(entries: Any, assign: Callable[[Any, Any], None]) -> None:
        for key, value in list(entries):
            if id(value) in new:
                assign(key, new[id(value)])

    for holder in holders:
        if isinstance(holder, dict):
            each_entry(dict.items(holder), functools.partial(dict.__setitem__, holder))
        elif isinstance(holder, list):
            each_entry(enumerate(holder), functools.partial(list.__setitem__, holder))
        elif isinstance(holder, type):
            each_entry(vars(holder).items(), functools.partial(_set_in_class, holder))
        elif isinstance(holder, types.CellType):
            holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
        elif isinstance(holder, types.FunctionType):
            holder.__defaults__ = tuple(new.get(id(each), each) for each in holder.__defaults__ or ())
        elif isinstance(holder, functools.partial):
            state: Any = holder.__reduce__()[2]
            function, *rest = state
            holder.__setstate__((new.get(id(function), function), *rest))  # type: ignore[attr-defined]
        else:
            each_entry(_attributes(holder), functools.partial(object.__setattr__, holder))


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(holder, "__dict__", {}).items()
    for kind in type(holder).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                yield name, getattr(holder, name, None)

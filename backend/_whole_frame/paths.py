"""Walks the Python state that a program has read, and writes the lines that check it and find it again.

The checks go by structure, as Dynamo's do: another instance of a model, or a dict of the same keys, passes.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import gc
import logging
import operator
import os
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latebind._control_flow.objects import holders
from latebind._control_flow.source import usage
from latebind._control_flow.source.usage import Owner
from latebind._control_flow.values import Missing
from latebind._torch_private.tensor_kinds import is_wrapper_class
from latebind._tracer.interruptions import is_program_file
from latebind._whole_frame.reads import Reads, globals_named

_BY_VALUE = (int, str, bytes, range, torch.Size, torch.device)
_BY_TEXT = (float, complex, np.generic)  # NaN equals nothing, and 0.0 equals -0.0.
_BY_IDENTITY = (type(None), bool, enum.Enum, torch.dtype, torch.layout, logging.Logger, types.CodeType)
_PLAIN = (type(None), bool, int, float, str, bytes)
_PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}
_LRU_CACHE = type(functools.cache(len))
# Longer lists and dicts of plain values are compared in one call.
_MOST_SPELT_OUT = 16


@dataclass(frozen=True, eq=False)
class Place:
    """Where a value was found."""

    variable: str  # in the generated function
    path: str  # from an argument or a global, such as `self.layers[0]`
    value: Any
    holder: Any = None  # a dict or a list, if the value is an entry of one
    key: Any = None


def is_numeric(value: Any) -> bool:
    """Whether it is a number or a shape, which a graph could take as an input."""
    is_shape = type(value) in (tuple, torch.Size) and bool(value) and all(type(x) is int for x in value)
    return is_shape or type(value) in (int, float)


def _arguments_cached_by(cache: Any) -> list[Any]:
    """On a hit, the function does not run, so nothing says what it read of these."""
    tables = [each for each in gc.get_referents(cache) if type(each) is dict and each is not vars(cache)]
    return [x for table in tables for key in table for x in (key if isinstance(key, tuple | list) else [key])]


def _same_text(values: Iterable[Any], saved: list[Any]) -> bool:
    return all(map(operator.is_, values := list(values), saved)) or repr(values) == repr(saved)


class Walk:
    """`numbers` are the entries that the graph takes as inputs, by the id of their holder and their key."""

    def __init__(
        self, variables: Mapping[str, Any], reads: Reads, numbers: Collection[tuple[int, Any]] = ()
    ) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {
            "UNBOUND": Missing.UNBOUND,
            "attributes": object.__getattribute__,
            "contents": holders.contents,
            "read_cell": holders.read_cell,
            "same_text": _same_text,
        }
        self.objects: dict[int, Place] = {}  # with the tensors, by id
        self.numbers: dict[tuple[int, Any], Place] = {}
        self._reads, self._inputs = reads, numbers
        self._ran = {(x.f_code.co_filename, x.f_code.co_firstlineno) for x in reads.functions.values()}
        self._seen: set[tuple[int, str]] = set()  # the entries of namespaces
        self._constant_names: dict[int, str] = {}
        self._absent: dict[frozenset[Any], str] = {}
        self._identified = set(reads.identified)  # the ids of the objects for which no other would do
        self._count = 0
        self._pending = collections.deque[Place]()
        for name, value in variables.items():
            self._follow(f"variables[{self.constant(name)}]", name, value, variables, name)
        self._globals()
        while self._pending:
            self._visit(self._pending.popleft())
        self._check_identities()

    def constant(self, value: Any) -> str:
        """Its name in the generated function. No text of the program's gets into that."""
        name = self._constant_names.setdefault(id(value), f"c{len(self._constant_names)}")
        self.constants[name] = value
        return name

    def check(self, condition: str, path: str) -> None:
        self.lines.append(f"if not ({condition}): return {self.constant(path)}")

    def _follow(self, expression: str, path: str, value: Any, holder: Any = None, key: Any = None) -> None:
        self._count += 1
        self.lines.append(f"v{self._count} = {expression}")
        self._pending.append(Place(f"v{self._count}", path, value, holder, key))

    def _check_identities(self) -> None:
        """Objects that were two stay two. The program may have compared them, or written to one."""
        places = {key: x for key, x in self.objects.items() if type(x.value) not in (tuple, frozenset)}
        names = ", ".join(place.variable for place in places.values())
        self.check(f"len({{*map(id, [{names}])}}) == {len(places)}", "which objects are the same")
        for key in self._identified & places.keys():
            self.check(f"id({places[key].variable}) == {key}", places[key].path)

    def _globals(self) -> None:
        for function in self._reads.functions.values():
            code, names = function.f_code, function.f_globals
            if is_program_file(code.co_filename):
                named = globals_named(code)
                self._namespace(names, names, self._reads.names if "globals" in named else named, "")
                for module in filter(None, usage.modules_named(function)):
                    self._module(module, module.__name__)
                if "sys" in named and "modules" in code.co_names:
                    self._check_imported([x for x in code.co_consts if type(x) is str])
        if not self._reads.names.isdisjoint({"environ", "getenv"}):
            environment = vars(os.environ)["_data"]
            self.check(f"{self.constant(environment)} == {self.constant(dict(environment))}", "os.environ")

    def _check_imported(self, names: list[str]) -> None:
        imported = self.constant(sys.modules.keys() & names)
        self.check(
            f"{self.constant(sys.modules)}.keys() & {self.constant(names)} == {imported}", "sys.modules"
        )

    def _namespace(self, owner: Any, entries: Any, names: Collection[str] | None, path: str) -> None:
        """Of a module or a class, which is the same object in every call."""
        for name, value in list(entries.items()):
            is_read = name in names if names is not None else not name.startswith("__")
            is_implicit = isinstance(owner, type) and name.startswith("__") and callable(value)
            if (is_read or is_implicit) and (id(owner), name) not in self._seen and name != "__builtins__":
                self._seen.add((id(owner), name))
                entry = f"{self.constant(entries)}.get({self.constant(name)}, UNBOUND)"
                self._follow(entry, path + name, value, entries if type(entries) is dict else None, name)

    def _module(self, module: Any, path: str) -> None:
        entries = object.__getattribute__(module, "__dict__")
        if usage.owner_of(entries) is not Owner.SYSTEM:
            self._namespace(entries, entries, self._reads.names_read_of(module), f"{path}.")

    def _class(self, kind: type) -> None:
        for each in kind.__mro__:
            if (id(each), "") not in self._seen and usage.owner_of_class(each) is not Owner.SYSTEM:
                self._seen.add((id(each), ""))
                self._check_absent(self.constant(vars(each)), vars(each), each.__name__)
                self._namespace(each, vars(each), self._reads.names_read_of(each), f"{each.__name__}.")

    def _check_absent(self, expression: str, entries: Any, path: str) -> None:
        present = frozenset(self._reads.names.intersection(entries))
        if present not in self._absent:
            # Python adds some of its own names to a class when it first needs them.
            absent = frozenset(x for x in self._reads.names - present if not x.startswith("__"))
            self._absent[present] = self.constant(absent)
        self.check(f"{self._absent[present]}.isdisjoint({expression})", f"the attributes of {path}")

    # Values

    def _visit(self, place: Place) -> None:
        name, value, kind = place.variable, place.value, type(place.value)
        has_type = f"type({name}) is {self.constant(kind)}"
        if is_numeric(value) and place.holder is not None:
            self.numbers[id(place.holder), place.key] = place
            if (id(place.holder), place.key) in self._inputs:
                kinds = (
                    f"[*map(type, {name})] == {self.constant([int] * len(value))}"
                    if kind not in (int, float)
                    else "True"
                )
                return self.check(f"{has_type} and {kinds}", place.path)
        if issubclass(kind, _BY_IDENTITY):
            self.check(f"{name} is {self.constant(value)}", place.path)
        elif kind in _BY_VALUE:
            self.check(f"{has_type} and {name} == {self.constant(value)}", place.path)
        elif issubclass(kind, (*_BY_TEXT, *_BY_VALUE)):
            same = self.constant(value)
            self.check(f"{name} is {same} or {has_type} and repr({name}) == repr({same})", place.path)
        elif id(value) in self.objects and kind not in (tuple, frozenset):
            self.check(f"{name} is {self.objects[id(value)].variable}", place.path)
        else:
            self.objects.setdefault(id(value), place)
            self.check(
                has_type if self._goes_by_structure(value) else f"{name} is {self.constant(value)}",
                place.path,
            )
            self._visit_parts(place)

    def _goes_by_structure(self, value: Any) -> bool:
        kind: Any = type(value)
        if kind in _PARTS or issubclass(kind, Tensor | np.ndarray | types.FunctionType | weakref.ref):
            return True
        if issubclass(kind, type | types.ModuleType) or (kind is dict and "__builtins__" in value):
            return False
        is_machinery = kind.__module__.startswith("torch.") and not kind.__module__.startswith("torch.nn.")
        return not (holders.has_native_state(kind) or (is_machinery and not issubclass(kind, tuple)))

    def _visit_parts(self, place: Place) -> None:
        name, path, value, kind = place.variable, place.path, place.value, type(place.value)
        if kind in _PARTS:
            for part in _PARTS[kind]:
                self._follow(f"{name}.{part}", f"{path}.{part}", getattr(value, part))
        elif kind is types.FunctionType:
            self._function(place)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            self._module(value, path)
        elif kind is dict and "__builtins__" in value:
            self._namespace(value, value, self._reads.names, f"{path}.")
        elif kind is types.CellType:
            self._follow(f"read_cell({name})", path, holders.read_cell(value))
        elif kind is _LRU_CACHE:
            self._identified.update(map(id, _arguments_cached_by(value)))
            self._follow(f"{name}.__wrapped__", path, value.__wrapped__)
        elif issubclass(kind, weakref.ref):
            self._follow(f"{name}()", f"{path}()", value())
        elif kind is contextvars.ContextVar:
            self._follow(f"{name}.get(UNBOUND)", f"{path}.get()", value.get(Missing.UNBOUND))
        elif issubclass(kind, np.ndarray):
            described = self.constant((value.dtype, value.shape, value.tobytes()))
            self.check(f"({name}.dtype, {name}.shape, {name}.tobytes()) == {described}", path)
        elif issubclass(kind, Tensor):
            self._tensor_attributes(place)
        else:
            self._items(place)
            self._attributes(place)
            self._class(kind)

    def _function(self, place: Place) -> None:
        name, path, function = place.variable, place.path, place.value
        code, names = function.__code__, function.__globals__
        self.check(
            f"{name}.__code__ is {self.constant(code)} and {name}.__globals__ is {self.constant(names)}", path
        )
        is_programs = is_program_file(code.co_filename)
        has_run = (code.co_filename, code.co_firstlineno) in self._ran
        for n, cell in enumerate(function.__closure__ or ()):
            # One of Python's or PyTorch's own may be a decorator's wrapper.
            if has_run or callable(holders.read_cell(cell)):
                self._follow(f"{name}.__closure__[{n}]", f"{path}.<{code.co_freevars[n]}>", cell)
        if is_programs and has_run:
            for part in ("__defaults__", "__kwdefaults__"):
                if getattr(function, part) is not None:
                    self._follow(f"{name}.{part}", f"{path}.{part}", getattr(function, part))
        if is_programs and vars(function):
            self._attributes(place)

    def _tensor_attributes(self, place: Place) -> None:
        is_wrapper = is_wrapper_class(type(place.value))
        for key, value in vars(place.value).items():
            if is_wrapper or key in self._reads.names:
                entry = f"vars({place.variable}).get({self.constant(key)}, UNBOUND)"
                self._follow(entry, f"{place.path}.{key}", value)

    def _items(self, place: Place) -> None:
        name, path, value, kind = place.variable, place.path, place.value, type(place.value)
        if issubclass(kind, set | frozenset):
            for member in (each for each in value if type(each) not in _PLAIN):
                self._follow(self.constant(member), f"a member of {path}", member)
            return self.check(f"{name} == {self.constant(frozenset(value))}", path)
        bases = (collections.OrderedDict, dict, types.MappingProxyType, list, tuple, collections.deque)
        base: Any = next((each for each in bases if issubclass(kind, each)), None)
        if base is None:
            return None
        of_base, keys = self.constant(base), list[Any](range(base.__len__(value)))
        if not keys:
            return self.check(f"not {name if kind is base else f'{of_base}.__len__({name})'}", path)
        if hasattr(base, "values"):
            keys = list(base.__iter__(value))
            if all(type(key) in _PLAIN for key in keys):
                self.check(f"[*{of_base}.__iter__({name})] == {self.constant(keys)}", f"the keys of {path}")
            else:
                self.check(f"{of_base}.__len__({name}) == {len(keys)}", f"the keys of {path}")
                of_keys = Place(name, f"{path}.keys()", value)
                self._unpack(f"{of_base}.__iter__({name})", of_keys, range(len(keys)), keys, None)
            items, expression = list(base.values(value)), f"{of_base}.values({name})"
        else:
            self.check(f"{of_base}.__len__({name}) == {len(keys)}", f"the length of {path}")
            items, expression = list(base.__iter__(value)), f"{of_base}.__iter__({name})"
        if len(items) > _MOST_SPELT_OUT and all(type(item) in _PLAIN for item in items):
            return self.check(f"same_text({expression}, {self.constant(items)})", path)
        self._unpack(expression, place, keys, items, value if kind in (dict, list) else None)

    def _unpack(self, expression: str, place: Place, keys: Any, items: Any, holder: Any) -> None:
        names = [f"v{self._count + 1 + n}" for n in range(len(items))]
        self._count += len(items)
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        for name, key, item in zip(names, keys, items, strict=True):
            text = repr(key) if type(key) in _PLAIN else type(key).__name__
            self._pending.append(Place(name, f"{place.path}[{text}]", item, holder, key))

    def _attributes(self, place: Place) -> None:
        name, path, value = place.variable, place.path, place.value
        if slots := holders.slots_of(type(value)):  # type: ignore[arg-type]
            expression = f"contents({self.constant(holders.Slots)}({name})).values"
            self._unpack(expression, place, list(slots), holders.contents(holders.Slots(value)).values, None)
        is_thread_local = type(value).__module__ == "_thread" and hasattr(value, "__dict__")
        if not (type(value).__dictoffset__ or is_thread_local) or type(value) is collections.OrderedDict:
            return
        entries = vars(value) if is_thread_local else object.__getattribute__(value, "__dict__")
        expression = f"vars({name})" if is_thread_local else f"attributes({name}, '__dict__')"
        names = self._reads.names_read_of(value)
        if id(entries) in self.objects:
            return self._follow(expression, path, entries)
        own = self.objects[id(entries)] = Place(f"{name}_", path, entries)
        self.lines.append(f"{own.variable} = {expression}")
        if names is None:
            self.check(f"len({own.variable}) == {len(entries)}", f"the attributes of {path}")
        else:
            self._check_absent(own.variable, entries, path)
        for key, item in entries.items():
            if names is None or key in names:
                self._follow(
                    f"{own.variable}.get({self.constant(key)}, UNBOUND)", f"{path}.{key}", item, entries, key
                )

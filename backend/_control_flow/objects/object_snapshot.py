"""A snapshot of the mutable Python objects that some roots reach, to see and undo what tracing does to them.

A module or a class reaches far too much to walk. Each gets a shallow copy, and an entry of it is walked only
once a function that names the entry is about to run, which `watching.py` reports.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from latebind._control_flow.objects import holders, iterators
from latebind._control_flow.objects.holders import (
    ATOMS,
    CONTAINERS,
    Attribute,
    Contents,
    Native,
    Slots,
    contents,
    refill,
)
from latebind._control_flow.source import usage
from latebind._control_flow.source.usage import Function, Owner
from latebind._control_flow.values import Missing
from latebind._torch_private.fake_tensors import SYMBOLIC, FakeTensor

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_WRAPPERS = (functools.partial, staticmethod, classmethod, property, types.MappingProxyType)
_LRU_CACHE = type(functools.cache(len))
# Methods that run though no function names them.
_IMPLICIT = frozenset({"forward", "__call__", "__init__", "__getitem__", "__getattr__"})
_SET_BY_TRACING = ("constant", "last_seen")


@dataclass(frozen=True, eq=False)
class _Namespace:
    """The globals of a module, or the attributes of a class or a tensor."""

    owner: Any  # a dict or a class
    entries: Mapping[str, Any]
    before: dict[str, Any]
    is_library: bool = False

    def changed_names(self) -> list[str]:
        entries, before, unbound = self.entries, self.before, Missing.UNBOUND
        if len(entries) == len(before) and all(map(operator.is_, entries.values(), before.values())):
            return []
        return [x for x in {**before, **entries} if entries.get(x, unbound) is not before.get(x, unbound)]

    def is_state(self, name: str) -> bool:
        """False for Python's own bookkeeping, and for what a lazy import leaves."""
        old, new = self.before.get(name), self.entries.get(name)
        is_import = isinstance(new, types.ModuleType) or (
            isinstance(new, type | types.FunctionType) and self.is_library and "__path__" in self.entries
        )
        return not (name.startswith("__") and name.endswith("__")) and not (old is None and is_import)


class ObjectSnapshot:
    def __init__(self, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.reached: dict[int, Any] = {id(each): each for each in skipped}
        self.before: dict[int, Contents] = {}
        self._iterators: list[tuple[Any, Any]] = []  # those that are not just roots, each with its position
        self.natives: dict[int, Native] = {}  # by the id of the object
        self.functions: dict[tuple[int, int], Function] = {}  # those that have run
        # Whether to leave alone what caches and installed libraries note for themselves.
        self.spares_caches = False
        self.set_aside: Sequence[list[Any]] = ()  # lists of which the program has been given copies
        self._names = set(_IMPLICIT)
        self._namespaces: dict[int, _Namespace] = {}
        self._tensors: list[_Namespace] = []
        self._attributes: dict[tuple[int, str], Attribute] = {}
        self._lru_caches: list[tuple[Any, int]] = []  # each with its count of misses
        self._in_library: set[int] = set()
        # How objects were reached: as the value of these names, or from another object.
        self._named: dict[int, set[str]] = collections.defaultdict(set)
        self._held: set[int] = set()
        self._pending: list[tuple[Sequence[Any], bool]] = []
        self.add(roots)

    # Taking the snapshot

    def add(self, roots: Iterable[Any]) -> None:
        roots = list(roots)
        self._held.update(map(id, roots))
        self._pending.append((roots, False))
        self._walk()

    def add_function(self, function: Function) -> None:
        """Takes in the globals and class attributes that a function names, before it runs."""
        self.functions[function.key] = function
        names = usage.names_in(function.f_code)
        new = names - self._names
        self._names |= new
        for namespace in list(self._namespaces.values()):
            self._follow(namespace, new & namespace.before.keys())
        self._add_namespace(function.f_globals, usage.owner_of(function.f_globals))
        if "globals" in names and (own := self._namespaces.get(id(function.f_globals))):
            self._follow(own, [name for name in own.before if not name.startswith("__")])
        self._pending.append((usage.modules_named(function), False))
        self._walk()

    def _add_namespace(self, owner: Any, whose: Owner) -> None:
        if whose is Owner.SYSTEM or id(owner) in self._namespaces:
            return
        entries = vars(owner) if isinstance(owner, type) else owner
        namespace = _Namespace(owner, entries, dict(entries), whose is Owner.LIBRARY)
        self._namespaces[id(owner)] = namespace
        self._follow(namespace, self._names & entries.keys())

    def _follow(self, namespace: _Namespace, names: Iterable[str]) -> None:
        values = {name: namespace.before[name] for name in names if name != "__builtins__"}
        for name, value in values.items():
            self._named[id(value)].add(name)
        if values:
            self._add_iterators(values.values())
            self._pending.append((list(values.values()), namespace.is_library))

    def _walk(self) -> None:
        while self._pending:
            values, is_library = self._pending.pop()
            pending = list(values)
            while pending:
                item = pending.pop()
                if issubclass(type(item), ATOMS) or id(item) in self.reached:
                    continue
                self.reached[id(item)] = item
                if is_library:
                    self._in_library.add(id(item))
                held = [each for each in self._visit(item) if not issubclass(type(each), ATOMS)]
                self._add_iterators(held)
                self._held.update(map(id, held))
                pending += held

    def _add_iterators(self, values: Iterable[Any]) -> None:
        self._iterators += [(x, iterators.position(x)) for x in values if iterators.is_native(x)]

    def _save(self, holder: Any) -> Sequence[Any]:
        self.reached[id(holder)] = holder
        before = self.before[id(holder)] = contents(holder)
        return before.values

    def _visit(self, item: Any) -> Sequence[Any]:
        """Takes a snapshot of one object, and returns those that it holds."""
        kind = type(item)
        if kind is dict and "__builtins__" in item:
            self._add_namespace(item, usage.owner_of(item))
            return ()
        if kind in CONTAINERS:
            return self._save(item)
        if issubclass(kind, holders.Versioned):
            self._save(item)
            return item.held()
        if issubclass(kind, torch.Tensor):
            self._tensors.append(_Namespace(vars(item), vars(item), dict(vars(item))))
            return ()
        if issubclass(kind, types.ModuleType):
            namespace = object.__getattribute__(item, "__dict__")  # which does not wake a lazy module
            self._add_namespace(namespace, usage.owner_of(namespace))
            return ()
        if issubclass(kind, type):
            self._add_namespace(item, usage.owner_of_class(item))
            return item.__bases__
        if issubclass(kind, torch.nn.Module):
            # Its many tables of hooks are not worth following. But a model may add a forward hook in its
            # first call and note that in an attribute, and the two must be undone together.
            attributes = vars(item)
            self._save(attributes)
            hooks = [attributes[name] for name in _FORWARD_HOOKS if name in attributes]
            functions = [hook for table in hooks for hook in self._save(table)]
            return [kind, *functions, *(value for name, value in attributes.items() if "_hooks" not in name)]
        if issubclass(kind, _METHODS):
            return [item.__self__, getattr(item, "__func__", None)]
        if kind is types.FunctionType:
            return _held_by_function(item)
        if kind is _LRU_CACHE:
            self._lru_caches.append((item, item.cache_info().misses))
            return [item.__wrapped__, *_cached_results(item)]
        if issubclass(kind, weakref.ref):
            return [item()]
        return gc.get_referents(item) if issubclass(kind, _WRAPPERS) else self._visit_object(item)

    def _visit_object(self, item: Any) -> Sequence[Any]:
        kind: Any = type(item)
        found: list[Any] = [kind, *item] if issubclass(kind, tuple | frozenset) else [kind]
        if issubclass(kind, CONTAINERS):
            found += self._save(item)
        if holders.slots_of(kind):
            found += self._save(Slots(item))
        if holders.has_native_state(kind):
            found += self._visit_native(item)
        try:
            return [*found, object.__getattribute__(item, "__dict__")]
        except (AttributeError, TypeError):
            return (
                [*found, vars(item)] if kind.__module__ == "_thread" and hasattr(item, "__dict__") else found
            )

    def _visit_native(self, item: Any) -> Sequence[Any]:
        if isinstance(item, np.ndarray):
            found = [item.base]
        else:
            found = [] if type(item).__module__.startswith(("torch", "_io")) else gc.get_referents(item)
        if iterators.is_native(item):
            # `iterators.py` watches it, and the iterators inside it.
            parts = [part for each in found for part in (each if type(each) is tuple else [each])]
            return [part for part in parts if not iterators.is_native(part)]
        if (holder := holders.native_holder(item)) is None:
            return found
        if isinstance(holder, Native):
            self.natives[id(item)] = holder
        return [*found, *self._save(holder)]

    # Comparing with it

    @property
    def held_iterators(self) -> list[Any]:
        return [each for each, _ in self._iterators]

    def count_references(self, item: Any) -> int:
        """Those that are only there so that it can be put back."""
        saved = [*(each.values for each in self.before.values()), *self.set_aside]
        return sum(value is item for values in saved for value in values) + (id(item) in self.reached)

    def moved_iterators(self) -> list[Any]:
        return [each for each, before in self._iterators if iterators.position(each) != before]

    def changes(self) -> dict[int, Contents]:
        changes = self._all_changes()
        if not self.spares_caches:
            return changes
        return {
            key: new for key, new in changes.items() if not (self._is_spared(key, new) or self.is_cache(key))
        }

    def has_lasting_changes(self) -> bool:
        """Whether a library has changed something that is no cache, and that `restore` leaves as it is."""
        changes = self._all_changes().items()
        return any(self._is_spared(key, new) and not self.is_cache(key) for key, new in changes)

    def restore(self) -> dict[int, Contents]:
        """Returns the changes that it undid."""
        changes = self._all_changes()
        if self.spares_caches:
            changes = {key: new for key, new in changes.items() if not self._is_spared(key, new)}
        for key in changes:
            refill(self.reached[key], self.before[key])
        for cache, misses in self._lru_caches:
            if cache.cache_info().misses != misses and holds_traced(gc.get_referents(cache)):
                cache.cache_clear()
        return changes

    def _all_changes(self) -> dict[int, Contents]:
        for namespace in self._namespaces.values():
            for name in filter(namespace.is_state, namespace.changed_names()):
                self._add_attribute(namespace, name)
        for namespace in self._tensors:
            for name in namespace.changed_names():
                if name in self._names and not name.startswith("_") and name not in _SET_BY_TRACING:
                    self._add_attribute(namespace, name)
        now = ((key, contents(self.reached[key])) for key in self.before)
        return {key: new for key, new in now if not new.is_same(self.before[key])}

    def _add_attribute(self, namespace: _Namespace, name: str) -> None:
        if (id(namespace), name) not in self._attributes:
            holder = self._attributes[id(namespace), name] = Attribute(namespace.owner, name)
            self.reached[id(holder)] = holder
            self.before[id(holder)] = Contents([name], [namespace.before.get(name, Missing.UNBOUND)])
            if namespace.is_library:
                self._in_library.add(id(holder))

    def _is_spared(self, key: int, new: Contents) -> bool:
        """Undoing half of a library's lazy set-up could break it."""
        return (key in self._in_library or self.is_cache(key)) and not holds_traced(new.values)

    def is_cache(self, key: int) -> bool:
        return key in self.reached and self.is_only_a_cache(self.reached[key])

    def is_only_a_cache(self, holder: Any) -> bool:
        """Whether no result depends on it: it only saves work, or keeps a warning from being repeated."""
        names = {holder.name} if isinstance(holder, Attribute) else self._named.get(id(holder), set())
        if not names or id(holder) in self._held:
            return False
        users = [(x, name) for x in self.functions.values() for name in names & usage.names_in(x.f_code)]
        return bool(users) and all(usage.only_caches(function, name) for function, name in users)


def reachable_from(roots: Iterable[Any]) -> Collection[int]:
    """The ids of what a snapshot reaches, and of what the program has hung on the tensors among that."""
    snapshot, count = ObjectSnapshot(roots), 0
    while count < len(snapshot.reached):
        count = len(snapshot.reached)
        tensors = [each for each in snapshot.reached.values() if issubclass(type(each), torch.Tensor)]
        attributes = (value for tensor in tensors for value in vars(tensor).values())
        snapshot.add(x for x in attributes if not type(x).__module__.startswith(("torch._", "latebind.")))
    return snapshot.reached.keys()


def _held_by_function(function: types.FunctionType) -> list[Any]:
    if usage.owner_of(function.__globals__) is Owner.SYSTEM:  # It may be a decorator's wrapper.
        return [*(function.__closure__ or ())]
    if usage.only_logs(Function(function.__code__, function.__globals__)):
        return []
    return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function)]


def _cached_results(cache: Any) -> list[Any]:
    """An unbounded cache keeps them in a dict, which is not the program's state."""
    parts = [each for each in gc.get_referents(cache) if each is not vars(cache)]
    if cache.cache_parameters()["maxsize"] is not None:
        return [each for each in parts if not _is_table_of(cache, each)]
    return [result for each in parts if type(each) is dict for result in each.values()]


def _is_table_of(cache: Any, part: Any) -> bool:
    """Whether it is the dict of a bounded cache's links, and not a result."""
    return type(part) is dict and all(type(x).__module__ == "functools" for x in part.values())


def holds_traced(values: Iterable[Any]) -> bool:
    """Whether a fake tensor or a symbolic number is among these values, or inside one."""
    pending, seen = list(values), set()
    while pending:
        kind = type(item := pending.pop())
        if issubclass(kind, (FakeTensor, *SYMBOLIC)) or kind.__module__.startswith("latebind."):
            if kind is not Missing:
                return True
        elif id(item) not in seen and not issubclass(
            kind, (*ATOMS, type, types.ModuleType, types.FunctionType)
        ):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return False

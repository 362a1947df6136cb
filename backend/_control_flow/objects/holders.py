"""Reads and sets the contents of each kind of mutable Python object."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import io
import logging
import pickle
import random
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch

from latebind._control_flow.values import Missing
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._torch_private.schemas import OpOverload, OpOverloadPacket

CONTAINERS = (list, dict, set, collections.deque, types.CellType)
# Values that are the same everywhere, and machinery that holds none of a model's state.
ATOMS = (
    *(str, bytes, int, float, complex, range, type(None), enum.Enum, np.generic, np.dtype, np.ufunc),
    *(types.CodeType, types.FrameType, types.TracebackType, types.GenericAlias, types.UnionType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(logging.Logger, logging.Handler, logging.LoggerAdapter, sympy.Basic, *SYMBOLIC),
    *(torch.dtype, torch.device, torch.Size, torch.fx.Graph, torch.fx.Node),
    *(OpOverload, OpOverloadPacket, torch.library.CustomOpDef),
    *(
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        np.random.BitGenerator,
    ),  # `interception.py` has these
)
# Built-in classes whose whole state is their items and attributes.
_TRANSPARENT = (
    *(object, tuple, frozenset, types.SimpleNamespace, *CONTAINERS),
    *(collections.OrderedDict, collections.defaultdict),
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of `type.__flags__`


@dataclass(frozen=True, eq=False)
class Contents:
    keys: Any  # what must agree between paths
    values: Sequence[Any]

    def is_same(self, other: Contents) -> bool:
        return self.keys == other.keys and all(a is b for a, b in zip(self.values, other.values, strict=True))


class Versioned:
    """A container that paths join as one value, and not entry by entry."""

    def version(self) -> Any:
        """A copy that nothing changes. It is the same object until the container changes."""
        raise NotImplementedError

    def revert(self, version: Any) -> None:
        raise NotImplementedError

    def held(self) -> Sequence[Any]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Attribute:
    """One global, or one attribute of a class or a tensor. `owner` is a namespace or a class."""

    owner: Any
    name: str


@dataclass(frozen=True, eq=False)
class Slots:
    owner: object

    @property
    def members(self) -> dict[str, Any]:
        kind: type = type(self.owner)
        return slots_of(kind)


@dataclass(frozen=True, eq=False)
class Buffer:
    """The bytes of a NumPy array, a bytearray or the like."""

    owner: Any


@dataclass(eq=False)
class Native:
    """The state that an extension type keeps to itself. A change can be seen, but not undone."""

    owner: Any
    calls: int = 0  # of its methods, which is all there is to see if it cannot be pickled


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing.UNBOUND


def write_cell(cell: types.CellType, value: Any) -> None:
    cell.cell_contents = value
    if value is Missing.UNBOUND:
        del cell.cell_contents


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, Any]:
    owners = (each for each in reversed(kind.__mro__) if "__slots__" in vars(each))
    members = (pair for each in owners for pair in vars(each).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


@functools.lru_cache(maxsize=1024)
def has_native_state(kind: type) -> bool:
    def is_native(each: type) -> bool:
        is_fixed = each.__flags__ & _IMMUTABLE_TYPE or not each.__flags__ & _HEAP_TYPE
        return bool(is_fixed) or isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)

    bases = (each for each in kind.__mro__ if each not in _TRANSPARENT and each.__module__ != "typing")
    return not issubclass(kind, BaseException | tuple) and any(map(is_native, bases))


def native_holder(item: Any) -> Buffer | Native | None:
    """None if it cannot change."""
    if isinstance(item, np.ndarray):
        return Buffer(item) if item.flags.writeable else None
    try:
        with memoryview(item) as view:
            return None if view.readonly else Buffer(item)
    except (TypeError, ValueError):
        is_pytorchs = type(item).__module__.partition(".")[0] == "torch"
        return None if is_pytorchs else Native(item)


class _StatePickler(pickle.Pickler):
    """Stops at the objects inside that have a snapshot of their own."""

    def __init__(self, file: io.BytesIO, root: Any) -> None:
        super().__init__(file)
        self.root, self.fast = root, True  # With a memo, the bytes would depend on reference counts.

    def persistent_id(self, item: Any) -> int | None:
        kind: Any = type(item)
        is_inline = kind in (list, tuple, dict, set) or issubclass(kind, ATOMS) or has_native_state(kind)
        return None if item is self.root or (is_inline and not issubclass(kind, torch.Tensor)) else id(item)


def _native_state(holder: Native) -> Any:
    if isinstance(holder.owner, contextvars.ContextVar):
        return id(holder.owner.get(None))
    try:
        _StatePickler(file := io.BytesIO(), holder.owner).dump(holder.owner)
    except Exception:
        return holder.calls
    return file.getvalue()


def _read_slot(member: Any, owner: Any) -> Any:
    try:
        return member.__get__(owner)
    except AttributeError:
        return Missing.UNBOUND


def contents(holder: Any) -> Contents:
    if isinstance(holder, Versioned):
        return Contents(None, [holder.version()])
    if isinstance(holder, dict):
        return Contents(list(dict.keys(holder)), list(dict.values(holder)))
    if isinstance(holder, set):
        return Contents(frozenset(holder), ())
    if isinstance(holder, types.CellType):
        return Contents(None, [read_cell(holder)])
    if isinstance(holder, Attribute):
        entries = vars(holder.owner) if isinstance(holder.owner, type) else holder.owner
        return Contents([holder.name], [entries.get(holder.name, Missing.UNBOUND)])
    if isinstance(holder, Slots):
        members = holder.members
        return Contents(list(members), [_read_slot(member, holder.owner) for member in members.values()])
    if isinstance(holder, Buffer):
        if isinstance(array := holder.owner, np.ndarray) and array.dtype == object:
            return Contents(array.shape, list(array.flat))
        return Contents(array.tobytes() if isinstance(array, np.ndarray) else bytes(array), ())
    if isinstance(holder, Native):
        return Contents(_native_state(holder), ())
    items = list.copy(holder) if isinstance(holder, list) else list(holder)
    return Contents(len(items), items)


def refill(holder: Any, new: Contents) -> None:
    if isinstance(holder, Versioned):
        holder.revert(new.values[0])
    elif isinstance(holder, dict):
        # A subclass may forbid changes, or mirror them in attributes, which are refilled by themselves.
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        base.clear(holder)
        for key, value in zip(new.keys, new.values, strict=True):
            base.__setitem__(holder, key, value)
    elif isinstance(holder, types.CellType):
        write_cell(holder, new.values[0])
    elif isinstance(holder, Attribute):
        _write_attribute(holder.owner, holder.name, new.values[0])
    elif isinstance(holder, Slots):
        for member, value in zip(holder.members.values(), new.values, strict=True):
            member.__set__(holder.owner, value)
            if value is Missing.UNBOUND:
                member.__delete__(holder.owner)
    elif isinstance(holder, Buffer):
        _write_buffer(holder.owner, new)
    elif isinstance(holder, list):
        list.__setitem__(holder, slice(None), new.values)
    elif isinstance(holder, set):
        holder.clear()
        holder.update(new.keys)
    elif not isinstance(holder, Native):
        holder.clear()
        holder.extend(new.values)


def _write_attribute(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
        if value is Missing.UNBOUND:
            type.__delattr__(owner, name)
    elif value is Missing.UNBOUND:
        owner.pop(name, None)
    else:
        owner[name] = value


def _write_buffer(owner: Any, new: Contents) -> None:
    if isinstance(owner, np.ndarray) and owner.dtype == object:
        for index, value in zip(np.ndindex(owner.shape), new.values, strict=True):
            owner[index] = value
    elif isinstance(owner, np.ndarray):
        np.copyto(owner, np.frombuffer(new.keys, owner.dtype).reshape(owner.shape))
    elif memoryview(owner).nbytes == len(new.keys):
        memoryview(owner).cast("B")[:] = new.keys
    else:  # a bytearray or an array.array that has changed its length
        del owner[:]
        getattr(owner, "frombytes", owner.extend)(new.keys)


def describe(holder: Any) -> str:
    if isinstance(holder, Attribute):
        return f"`{holder.name}`"
    return f"a {type(holder.owner if isinstance(holder, Slots | Buffer | Native) else holder).__name__}"

"""Chooses which sizes and numbers of a frame are inputs of its graph."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from latebind._control_flow.objects.holders import Attribute
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot
from latebind._export.state.assignments import entries
from latebind._torch_private import frame_inputs
from latebind._torch_private.symbols import known
from latebind._torch_private.tensor_kinds import real_tensors
from latebind._whole_frame.paths import Place, Walk, is_numeric
from latebind._whole_frame.reads import Reads

_DEEPEST = 6


@dataclass
class Varying:
    """What a trace leaves open."""

    # By id, each with its path and its dimensions.
    tensors: dict[int, tuple[Tensor, str, set[int]]] = field(default_factory=dict)
    numbers: dict[tuple[int, Any], Place] = field(default_factory=dict)
    # The ids of the tensors that a call replaces. Their successors may have other strides.
    replaced: set[int] = field(default_factory=set)
    may_grow: bool = True

    def add_dims(self, tensor: Tensor, path: str, dims: set[int]) -> bool:
        """Whether any is new."""
        dims = {dim for dim in dims - frame_inputs.static_dims(tensor) if tensor.shape[dim] > 1}
        if not (dims := dims - self.tensors.get(id(tensor), (tensor, path, set()))[2]):
            return False
        self.tensors.setdefault(id(tensor), (tensor, path, set()))[2].update(dims)
        return True

    def add_what_a_call_changes(self, snapshot: ObjectSnapshot) -> bool:
        """Such as a counter, or a shape that a model remembers. True if that calls for another trace."""
        has_grown = False
        for key, after in snapshot.changes().items() if self.may_grow else ():
            holder, now = snapshot.reached[key], entries(after)
            if isinstance(holder, Attribute) and type(holder.owner) is dict:
                holder = holder.owner
            for name, old in entries(snapshot.before[key]).items() if type(holder) is dict else ():
                new = now.get(name, old)
                if new is not old and is_numeric(old) and _is_other_number(old, new):
                    self.numbers[id(holder), name], has_grown = Place("", str(name), old, holder, name), True
                elif _is_sized(old) and isinstance(new, Tensor) and new.dim() == old.dim():
                    dims = {dim for dim in range(old.dim()) if not known(old.shape[dim] == new.shape[dim])}
                    if self.add_dims(old, str(name), dims):
                        self.replaced.add(id(old))
                        has_grown = True
        return has_grown

    def add_length(self, length: int, variables: Mapping[str, Any]) -> bool:
        """For a long loop, which would be unrolled: the sizes that its length may come from."""
        tensors = (each for name, value in variables.items() for each in _tensors_in(value, name, _DEEPEST))
        with real_tensors():
            sized = [
                (x, path, {dim for dim, size in enumerate(x.shape) if size == length}) for path, x in tensors
            ]
            added = [self.may_grow and self.add_dims(*each) for each in sized]
        return any(added)

    def __bool__(self) -> bool:
        return bool(self.tensors or self.numbers)


def _is_other_number(old: Any, new: Any) -> bool:
    if isinstance(old, tuple):
        is_alike = isinstance(new, tuple) and len(new) == len(old)
        return is_alike and any(map(_is_other_number, old, new))
    return isinstance(new, torch.SymInt | torch.SymFloat) or (type(new) is type(old) and new != old)


class History:
    """The shapes and numbers that one function has been compiled for, by path."""

    def __init__(self) -> None:
        self.compilations = 0
        self._reads: Reads | None = None
        self._shapes: dict[str, set[tuple[int, ...]]] = collections.defaultdict(set)
        self._numbers: dict[Any, set[Any]] = collections.defaultdict(set)

    def note(self, walk: Walk, reads: Reads) -> None:
        self.compilations += 1
        self._reads = Reads(reads.names, functions=reads.functions)
        for place in _tensor_places(walk):
            self._shapes[place.path].add(tuple(place.value.shape))
        for place in walk.numbers.values():
            self._numbers[_identity(place)].add(place.value)

    def varying(self, variables: Mapping[str, Any], expects_new_sizes: bool) -> Varying:
        """Those that are dynamic from the start, and those that have now been seen to change."""
        found, is_dynamic = (
            Varying(may_grow=frame_inputs.become_dynamic()),
            frame_inputs.are_dynamic_at_first(),
        )
        for name, value in variables.items():
            if is_dynamic and type(value) is int and not name.startswith("__"):
                found.numbers[id(variables), name] = Place("", name, value, variables, name)
            for path, tensor in _tensors_in(value, name, _DEEPEST):
                is_open = is_dynamic or (expects_new_sizes and found.may_grow)
                found.add_dims(
                    tensor, path, set(range(tensor.dim())) if is_open else frame_inputs.dynamic_dims(tensor)
                )
        if self._reads is None or not found.may_grow:
            return found
        walk = Walk(variables, self._reads)
        for place in _tensor_places(walk):
            shape = place.value.shape
            for before in (each for each in self._shapes.get(place.path, ()) if len(each) == len(shape)):
                found.add_dims(
                    place.value, place.path, {dim for dim, x in enumerate(before) if x != shape[dim]}
                )
        for key, place in walk.numbers.items():
            if any(
                _is_other_number(place.value, before) for before in self._numbers.get(_identity(place), ())
            ):
                found.numbers[key] = place
        return found


def _identity(place: Place) -> Any:
    """Two layers that differ in a setting, such as a stride, are not one whose setting varies."""
    is_modules = type(place.holder) is dict and "_modules" in place.holder
    return (id(place.holder), place.key) if is_modules else place.path


def _is_sized(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _tensor_places(walk: Walk) -> list[Place]:
    return [place for place in walk.objects.values() if _is_sized(place.value)]


def _tensors_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Those of an argument. A module's own have fixed shapes until they are seen to change."""
    if _is_sized(value):
        yield path, value
    elif depth and not isinstance(
        value, Tensor | torch.nn.Module | type | types.ModuleType | types.FunctionType
    ):
        if isinstance(value, list | tuple):
            parts: Any = enumerate(value)
        else:
            parts = dict.items(value) if isinstance(value, dict) else getattr(value, "__dict__", {}).items()
        for key, part in parts:
            yield from _tensors_in(part, f"{path}[{key!r}]", depth - 1)

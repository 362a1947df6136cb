"""Spells the way from a variable to an object, such as `cache.layers[0]`."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from latebind._control_flow.objects.holders import Attribute, Buffer, Native, Slots, contents
from latebind._control_flow.objects.object_snapshot import ObjectSnapshot

# A module's tables, whose entries are read as its attributes.
_MODULE_TABLES = ("._modules", "._buffers", "._parameters")


class Path(NamedTuple):
    text: str
    has_attributes: bool  # whether the holder's entries are attributes of what `text` names, and not items

    def entry(self, key: Any) -> str:
        return f"{self.text}.{key}" if self.has_attributes else f"{self.text}[{key!r}]"


def path_to(holder: Any, variables: Mapping[str, Any], snapshot: ObjectSnapshot) -> Path | None:
    """The shortest, if there is one."""
    if isinstance(holder, Attribute):
        return None
    target = holder.owner if isinstance(holder, Slots | Buffer | Native) else holder
    path = next((path for path, value in walk(variables, snapshot) if value is target), None)
    return path and (Path(path.text, True) if isinstance(holder, Slots) else path)


def walk(variables: Mapping[str, Any], snapshot: ObjectSnapshot) -> Iterator[tuple[Path, Any]]:
    """Every attribute and item that the variables lead to, nearest first. Each object is entered once."""
    pending, seen = collections.deque((Path(name, False), x) for name, x in variables.items()), set()
    while pending:
        yield (step := pending.popleft())
        if id(step[1]) in snapshot.reached and id(step[1]) not in seen:
            seen.add(id(step[1]))
            pending += _steps(*step)


def _steps(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        held = contents(value)
        keys = held.keys if issubclass(kind, dict) else range(held.keys)
        for key, item in zip(keys, held.values, strict=True):
            if type(key) in (int, str):
                is_table = (text := path.entry(key)).endswith(_MODULE_TABLES)
                yield Path(path.text if is_table else text, is_table), item
    if kind.__dictoffset__ and not issubclass(kind, type | torch.Tensor):
        yield Path(path.text, True), object.__getattribute__(value, "__dict__")

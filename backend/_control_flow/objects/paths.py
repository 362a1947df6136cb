"""Spells the way from a variable to an object, such as `cache.layers[0]`, for an error's message."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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
    pending, seen = collections.deque((Path(name, False), x) for name, x in variables.items()), set()
    while pending:
        path, value = pending.popleft()
        if value is target:
            return Path(path.text, True) if isinstance(holder, Slots) else path
        if id(value) in snapshot.reached and id(value) not in seen:
            seen.add(id(value))
            pending += _steps(path, value)
    return None


def _steps(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        held = contents(value)
        keys = held.keys if issubclass(kind, dict) else range(held.keys)
        for key, item in zip(keys, held.values, strict=True):
            if type(key) in (int, str):
                is_table = (text := path.entry(key)).endswith(_MODULE_TABLES)
                yield Path(path.text if is_table else text, is_table), item
    if kind.__dictoffset__ and not issubclass(kind, type):
        yield Path(path.text, True), object.__getattribute__(value, "__dict__")

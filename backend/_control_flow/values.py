"""What a variable can hold once paths have rejoined, beside ordinary Python values."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from latebind.lowering.errors import Location


class Missing(enum.Enum):
    UNBOUND = enum.auto()
    IGNORED = enum.auto()  # never read on this path


@dataclass(frozen=True, eq=False)
class Partial:
    """`value` on the paths where `present` holds; None or unbound on the others."""

    value: Any
    present: Any
    otherwise: Missing | None


@dataclass(frozen=True)
class Conflict:
    """Values that no single one can stand for. It is an error only if the variable is read."""

    difference: str
    advice: str
    origin: Location | None


@dataclass(frozen=True, eq=False)
class Either:
    """Values of different kinds, kept apart: `first` where the condition holds, else `second`.

    A statement that reads it is traced once for each.
    """

    condition: Any
    first: Any
    second: Any
    conflict: Conflict

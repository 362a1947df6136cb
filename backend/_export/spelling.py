"""Strings that spell an integer which depends on data, such as `f"expert_{n}"`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._export.interruptions import Refusal
from latebind._export.recorder import active
from latebind.lowering import dtypes


class Spelled(str):
    """Its text names the symbols, which serves for a log line. `lookups.py` takes it as a key."""

    parts: Sequence[str | torch.SymInt]

    @property
    def number(self) -> torch.SymInt:
        numbers = [part for part in self.parts if isinstance(part, torch.SymInt)]
        return numbers[0] if len(numbers) == 1 else self.refuse()

    def among(self, names: Iterable[Any]) -> dict[int, str]:
        """The names that it may be, by the number that spells each."""
        pattern = "".join(re.escape(x) if isinstance(x, str) else "(0|-?[1-9][0-9]*)" for x in self.parts)
        matches = (re.fullmatch(pattern, name) for name in names if isinstance(name, str))
        return {int(match[1]): match[0] for match in matches if match}

    def refuse(self) -> NoReturn:
        raise Refusal(
            "cannot export this use of a string that depends on data.",
            "One that holds a single integer can be a subscript, or a name for getattr. "
            "Otherwise, test the number itself.",
        )


def spelled(values: Sequence[Any]) -> str:
    """The f-string with these values between its braces, or around them."""
    numbers = (value.item() if is_traced_integer(value) else value for value in values)
    parts = [part if isinstance(part, torch.SymInt) else format(part) for part in numbers]
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    text = Spelled("".join(map(str, parts)))
    text.parts = parts
    return text


def str_(*args: Any, **kwargs: Any) -> str:
    return spelled(args) if len(args) == 1 and isinstance(args[0], torch.SymInt) else str(*args, **kwargs)


def refuse_if_among(value: Any, others: Any) -> None:
    """Its text would equal none of them, whatever the data."""
    if isinstance(value, Spelled) and isinstance(others, Collection) and value.among(others):
        value.refuse()


def is_traced_integer(value: Any) -> bool:
    is_scalar = isinstance(value, Tensor) and value.dim() == 0 and active.get(None) is not None
    return is_scalar and dtypes.is_integer(value.dtype)

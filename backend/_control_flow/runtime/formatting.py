"""Strings that are made from data, such as `f"expert_{n}"`."""

from __future__ import annotations

import re
import string
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._control_flow.objects import messages, watching
from latebind._control_flow.source import usage
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._torch_private.symbols import tree_leaves
from latebind._tracer.interface import active
from latebind._tracer.interruptions import Refusal
from latebind.lowering.tensor_ir import dtypes

_PERCENT_FIELD = re.compile(r"(%[%dis])")


class StringFromData:
    """A string whose text is not known yet. `lookups.py` takes it as a key, and other uses are refused.

    It is no `str`, whose characters Python's own code would read unseen.
    """

    __slots__ = ("_parts", "_text")

    def __init__(self, parts: Sequence[str | torch.SymInt | None], text: str) -> None:
        """None is a part that is no plain integer. `text` names the symbols, which serves for a log line."""
        self._parts, self._text = parts, text

    def __add__(self, other: Any) -> Any:
        return concatenated([self, other]) if isinstance(other, str | StringFromData) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return concatenated([other, self]) if isinstance(other, str) else NotImplemented

    def __str__(self) -> str:
        return self._text if messages.is_only_shown() or is_asked_by_us() else messages.convert_or_refuse()

    def __format__(self, spec: str) -> str:
        return format(self._text if is_asked_by_us() else self.__str__(), spec)

    __repr__ = __str__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the program's `isinstance(text, str)` holds."""
        return StringFromData if is_asked_by_us() else str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or not hasattr(str, name):
            raise AttributeError(f"'str' object has no attribute {name!r}")
        messages.refuse()

    def _use(self, *_: Any) -> NoReturn:
        messages.convert_or_refuse()

    __bool__ = __contains__ = __float__ = __getitem__ = __hash__ = __int__ = __iter__ = __len__ = _use
    __eq__ = __ge__ = __gt__ = __le__ = __lt__ = __mod__ = __mul__ = __ne__ = __rmul__ = _use


def is_asked_by_us() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals is globals():
        frame = frame.f_back
    return usage.owner_of(frame.f_globals) is usage.Owner.SYSTEM


def matching_names(text: StringFromData, names: Iterable[Any]) -> tuple[torch.SymInt, dict[int, str]]:
    """The string's one integer, and the names that the string may be, by the value that gives each."""
    numbers = [part for part in text._parts if not isinstance(part, str)]
    if len(numbers) != 1 or numbers[0] is None:
        messages.refuse()
    pattern = "".join(re.escape(x) if isinstance(x, str) else "(0|-?[1-9][0-9]*)" for x in text._parts)
    matches = (re.fullmatch(pattern, name) for name in names if isinstance(name, str))
    return numbers[0], {int(match[1]): match[0] for match in matches if match}


def _is_from_data(value: Any) -> bool:
    leaves = [x for leaf in tree_leaves(value) for x in (leaf if type(leaf) is torch.Size else [leaf])]
    return active.get(None) is not None and any(
        isinstance(x, (*SYMBOLIC, Tensor, StringFromData)) for x in leaves
    )


def formatted(value: Any, conversion: str | None = None, spec: Any = "") -> Any:
    """One field of an f-string."""
    if active.get(None) is not None and isinstance(value, Tensor) and not (value.dim() or conversion):
        value = value.item()
    if not (_is_from_data(value) or type(spec) is StringFromData):
        text = _own_text(value, conversion)
        return text if type(text) is StringFromData and not spec else format(text, spec)
    if type(spec) is str and type(value) is StringFromData and not spec and conversion in (None, "s"):
        return value
    is_plain = isinstance(value, torch.SymInt) and type(spec) is str and spec in ("", "d")
    with watching.paused():
        return StringFromData(
            [value if is_plain else None], "<tensor>" if isinstance(value, Tensor) else str(value)
        )


def _own_text(value: Any, conversion: str | None) -> Any:
    """The value after the conversion. A converted `__repr__` may give a string that Python would reject."""
    kind: Any = type(value)
    uses_str = conversion == "s" or (conversion is None and kind.__format__ is object.__format__)
    method = kind.__repr__ if conversion == "r" or kind.__str__ is object.__str__ else kind.__str__
    if (uses_str or conversion == "r") and isinstance(method, types.FunctionType):
        return method(value)
    return string.Formatter().convert_field(value, conversion)


def message(make: Callable[[], Any], source: str) -> Any:
    """The text of an exception that is being raised. If it cannot be traced, its source code stands in."""
    if active.get(None) is None:
        return make()
    try:
        return make()
    except Refusal as refusal:
        refusal.dismiss()
    except Exception:
        pass
    return StringFromData([None], source)


def concatenated(pieces: Sequence[Any]) -> Any:
    """The strings joined."""
    if not any(type(piece) is StringFromData for piece in pieces):
        return "".join(pieces)
    text = "".join(x._text if type(x) is StringFromData else x for x in pieces)
    parts = [part for x in pieces for part in (x._parts if type(x) is StringFromData else [x])]
    return text if messages.is_only_shown() else StringFromData(parts, text)


def str_(*args: Any, **kwargs: Any) -> Any:
    return concatenated([formatted(args[0], "s")]) if len(args) == 1 and not kwargs else str(*args, **kwargs)


def repr_(value: Any) -> Any:
    return concatenated([formatted(value, "r")])


def format_(value: Any, spec: str = "") -> Any:
    return concatenated([formatted(value, None, spec)])


def format_method(template: str, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_from_data((args, kwargs)):
        return template.format(*args, **kwargs)
    formatter, pieces, count = string.Formatter(), [], 0
    for literal, name, spec, conversion in formatter.parse(template):
        pieces.append(literal)
        if name is not None:
            if not name or name[0] in ".[":
                name, count = f"{count}{name}", count + 1
            pieces.append(formatted(formatter.get_field(name, args, kwargs)[0], conversion, spec))
    return concatenated(pieces)


def join_method(separator: str, items: Iterable[Any]) -> Any:
    return concatenated([piece for item in items for piece in (separator, item)][1:])


def modulo(left: Any, right: Any) -> Any:
    """`left % right`, which formats if `left` is a string."""
    if type(left) is not str or not _is_from_data(right):
        return left % right
    values, pieces = list(right) if type(right) is tuple else [right], _PERCENT_FIELD.split(left)
    fields = [piece for piece in pieces[1::2] if piece != "%%"]
    if len(fields) != len(values) or any("%" in piece for piece in pieces[::2]):
        return concatenated([StringFromData([None], left)])
    for n in range(1, len(pieces), 2):
        pieces[n] = "%" if pieces[n] == "%%" else _percent_field(pieces[n], values.pop(0))
    return concatenated(pieces)


def _percent_field(field: str, value: Any) -> Any:
    if not _is_from_data(value):
        return field % (value,)
    if field == "%s":
        return formatted(value, "s")
    is_integer = isinstance(value, torch.SymInt) or (
        isinstance(value, Tensor) and dtypes.is_integer(value.dtype)
    )
    return formatted(value) if is_integer else StringFromData([None], field)

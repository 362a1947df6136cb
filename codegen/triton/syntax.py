"""Pieces of Python and Triton text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from latebind.lowering.tensor_ir.dtypes import Number

_LINE_LENGTH = 106
_SMALLEST_NORMAL = 2.0**-126


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def number(value: Number) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _is_negative_zero(value: Number) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def _digits(value: Number, dtype: torch.dtype) -> str:
    return number(float(f"{value:.9g}") if dtype == torch.float32 else value)


def constant(value: Number, dtype: torch.dtype, shape: Sequence[str] = ()) -> str:
    """A tile of one value, or a scalar."""
    if _is_negative_zero(value):  # `tl.full` would drop the sign.
        return f"({constant(0.0, dtype, shape)} * -1.0)"
    return f"tl.full({as_tuple(shape)}, {_digits(value, dtype)}, {triton_type(dtype)})"


def bare_constant(value: Number, dtype: torch.dtype) -> str:
    """A constant beside a tile of its dtype: a plain literal, where Triton would keep its value."""
    if dtype == torch.float32:
        is_kept = not (0 < abs(value) < 2 * _SMALLEST_NORMAL or 3e38 < abs(value) < math.inf)
    else:
        is_kept = dtype in (torch.int32, torch.int64) and abs(value) < 1 << 31
    return _digits(value, dtype) if is_kept and not _is_negative_zero(value) else constant(value, dtype)


def as_tuple(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def comment(text: str) -> str:
    return "# " + "".join(c if " " <= c <= "~" else "?" for c in text)[:100]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def wrapped(opening: str, items: Sequence[str], closing: str = ")") -> list[str]:
    """A call or a list, on one line if it fits."""
    whole = f"{opening}{', '.join(items)}{closing}"
    if len(whole) <= _LINE_LENGTH or not items:
        return [whole]
    rows = [f"{items[0]},"]
    for item in items[1:]:
        if len(rows[-1]) + len(item) + 6 > _LINE_LENGTH:
            rows.append(f"{item},")
        else:
            rows[-1] += f" {item},"
    return [opening, *indented(rows), closing]

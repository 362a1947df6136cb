"""Pieces of C++ text: types, literals, sizes and messages."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import torch

from latebind.lowering.errors import Location
from latebind.lowering.tensor_ir import dtypes
from latebind.lowering.tensor_ir.dtypes import Number
from latebind.lowering.tensor_ir.expr import Failure

# In the order of `lb_dtype`.
ABI_DTYPES = (*dtypes.NAMES, torch.complex64, torch.complex128)
_STATUSES = {
    IndexError: "LB_INDEX_ERROR",
    ValueError: "LB_VALUE_ERROR",
    ZeroDivisionError: "LB_ZERO_DIVISION",
    OverflowError: "LB_OVERFLOW_ERROR",
    torch.linalg.LinAlgError: "LB_LINALG_ERROR",
}
_LONGEST_MESSAGE = 900
_LINE_LENGTH = 108


def variable(name: str) -> str:
    """A numbered name, kept apart from the types that it could spell, such as `u8` and `i64`."""
    return f"{name}_" if name in dtypes.NAMES.values() else name


def element_type(dtype: torch.dtype) -> str:
    """Elements that no kernel computes with need only their size."""
    return dtypes.NAMES.get(dtype) or f"Opaque<{dtype.itemsize}>"


def value_type(dtype: torch.dtype, is_vector: bool) -> str:
    name = dtypes.NAMES[dtype]
    return name if not is_vector else "Mask" if dtype == torch.bool else f"Vec<{name}>"


def dtype_code(dtype: torch.dtype) -> str:
    return f"LB_{str(dtype).removeprefix('torch.').upper()}" if dtype in ABI_DTYPES else "LB_OPAQUE"


def literal(value: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return f"{dtypes.NAMES[dtype]}({integer(int(value))})"
    suffix = "f" if dtype == torch.float32 else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return f"{'-' * (value < 0)}__builtin_inf{suffix}()"
    return f"{float(f'{value:.9g}') if suffix else float(value)!r}{suffix}"


def integer(value: int) -> str:
    return "INT64_MIN" if value <= -(1 << 63) else str(min(value, (1 << 63) - 1))


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def string(text: str) -> str:
    """A string literal that holds exactly `text`, whatever is in it."""
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n"}
    encoded = text.encode(errors="replace")
    escaped = "".join(escapes.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in encoded)
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", escaped) + '"'  # Two question marks could start a trigraph.


def comment(text: str) -> str:
    return "// " + "".join(c if " " <= c <= "~" and c != "\\" else "?" for c in text).replace("??/", "?? /")


def located(message: str, location: Location | None) -> str:
    return (f"{message}\n{location.describe()}" if location else message)[:_LONGEST_MESSAGE]


def failure_arguments(failure: Failure, shown: int = 0) -> str:
    """The status and the format for `fail`, which shows this many integers."""
    pieces = located(failure.message, failure.location).replace("%", "%%").split("{}", shown)
    return f"{_STATUSES.get(failure.error, 'LB_RUNTIME_ERROR')}, {string('%lld'.join(pieces))}"


def wrapped_call(function: str, arguments: Sequence[str], ending: str) -> list[str]:
    lines = [f"{function}("]
    for number, argument in enumerate(arguments):
        piece = argument + ("," if number < len(arguments) - 1 else "")
        if len(lines[-1]) + len(piece) > _LINE_LENGTH:
            lines.append(f"    {piece}")
        else:
            lines[-1] += piece if number == 0 else f" {piece}"
    lines[-1] += f"){ending}"
    return lines

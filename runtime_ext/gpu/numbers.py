"""Arithmetic for the host program, which never raises where a kernel would not."""

from __future__ import annotations

import math
import struct
from typing import Any

import torch

_FLOAT, _INTEGER = struct.Struct("d"), struct.Struct("q")


def to_bits(number: float) -> int:
    """Floats go to and from the device as integers, which no launcher rounds."""
    return _INTEGER.unpack(_FLOAT.pack(number))[0]


def from_bits(bits: int) -> float:
    return _FLOAT.unpack(_INTEGER.pack(bits))[0]


def held_by(scalar: Any) -> Any:
    """The value of a CPU scalar, which may arrive as a tensor or as a Python number."""
    return scalar.item() if isinstance(scalar, torch.Tensor) else scalar


def floor_div(a: int, b: int) -> int:
    return a // b if b else 0


def remainder(a: int, b: int) -> int:
    return a % b if b else 0


def div(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def minimum(a: float, b: float) -> float:
    return a if a != a or a < b else b


def maximum(a: float, b: float) -> float:
    return a if a != a or a > b else b


def floor(x: float) -> float:
    return float(math.floor(x)) if math.isfinite(x) else x


def ceil(x: float) -> float:
    return float(math.ceil(x)) if math.isfinite(x) else x


def trunc(x: float) -> float:
    return float(math.trunc(x)) if math.isfinite(x) else x


def sqrt(x: float) -> float:
    return math.sqrt(x) if x >= 0 else math.nan


def to_integer(x: float) -> int:
    return int(x) if abs(x) < 1 << 63 else -(1 << 63)

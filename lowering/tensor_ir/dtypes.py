"""The dtypes that tensors are stored in, and the five that expressions compute in."""

from __future__ import annotations

import math

import torch

Number = bool | int | float

NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
COMPLEX = (torch.complex64, torch.complex128)
NARROW = {
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


def name(dtype: torch.dtype) -> str:
    return NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def computed(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which elements stored as `dtype` are loaded and computed."""
    return NARROW.get(dtype, dtype)


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def lowest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def identity(combine: str, dtype: torch.dtype) -> Number:
    """What `add`, `mul`, `maximum` or `minimum` gives over no elements."""
    return {"add": 0, "mul": 1, "maximum": lowest(dtype), "minimum": highest(dtype)}[combine]


def wrap_integer(value: int, dtype: torch.dtype) -> int:
    info = torch.iinfo(dtype)
    return (value - info.min) % (1 << info.bits) + info.min

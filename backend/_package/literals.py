"""Python's plain values as JSON, so that a package needs no pickle."""

from __future__ import annotations

import enum
from typing import Any

import torch

from latebind.lowering.errors import CompileError

_TORCH_NAMES = (torch.dtype, torch.layout, torch.memory_format)


def qualified_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def encode(value: Any) -> Any:
    """Numbers become text, since a manifest's own are 64-bit integers."""
    if isinstance(value, enum.Enum):
        return encode(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    kind: Any
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return {kind.__name__: kind.__repr__(value)}
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(encode, value))}
    if isinstance(value, dict):
        return {"dict": list(map(encode, value.items()))}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, _TORCH_NAMES):
        return {"torch": str(value).removeprefix("torch.")}
    raise CompileError(
        f"latebind cannot package a model whose arguments or results hold {value!r}.",
        advice="Use tensors, numbers, strings and None, in tuples, lists, dicts or dataclasses.",
    )


_DECODERS: dict[str, Any] = {
    "int": int,
    "float": float,
    "complex": complex,
    "tuple": lambda items: tuple(decode(items)),
    "dict": lambda items: dict(decode(items)),
    "device": torch.device,
    "torch": lambda name: vars(torch)[name],
}


def decode(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return list(map(decode, encoded))
    if isinstance(encoded, dict):
        ((kind, value),) = encoded.items()
        return _DECODERS[kind](value)
    return encoded

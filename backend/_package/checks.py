"""Checks inputs in Python. A CPU package checks their sizes in `signature.h`, in the same words."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from latebind._package.container import Json

_CPU = torch.device("cpu")


def refusal(name: str, expected: object, got: object, error: type[Exception] = ValueError) -> Exception:
    return error(f"argument {name!r}: expected {expected}, but got {got}".replace(" torch.", " "))


def resolve(
    value: Any, name: str, dtype: torch.dtype | None, is_mutated: bool, device: torch.device = _CPU
) -> Any:
    """An integer if there is no dtype, and else a tensor whose memory says all that there is to it."""
    if dtype is None:
        if not hasattr(value, "__index__"):
            raise refusal(name, "an integer", type(value).__name__, TypeError)
        return operator.index(value)
    if not isinstance(value, torch.Tensor):
        raise refusal(name, "a tensor", type(value).__name__, TypeError)
    if value.is_nested or value.layout != torch.strided:
        raise refusal(name, "a dense tensor", "a nested one" if value.is_nested else f"layout {value.layout}")
    if value.device != device:
        raise refusal(name, f"a tensor on {device}", f"one on {value.device}")
    if value.dtype != dtype:
        raise refusal(name, f"dtype {dtype}", value.dtype)
    if is_mutated and (value.is_conj() or value.is_neg()):
        raise refusal(name, "a tensor that the model can write to", "a conjugated or negated view")
    return value.resolve_conj().resolve_neg()


def checked_inputs(signature: Json, inputs: Sequence[Any], devices: Sequence[torch.device]) -> list[Any]:
    described = signature["inputs"]
    if len(inputs) != len(described):
        raise TypeError(f"expected {len(described)} inputs, but got {len(inputs)}")
    sizes, given = _Sizes(signature["dimensions"]), []
    for each, value, device in zip(described, inputs, devices, strict=True):
        name, is_integer = each["name"], each["value"] is not None
        value = resolve(
            value, name, None if is_integer else getattr(torch, each["dtype"]), each["mutated"], device
        )
        given.append(value)
        if is_integer:
            sizes.check(name, "the value", each["value"], value)
        elif value.dim() != len(each["shape"]):
            raise refusal(name, f"rank {len(each['shape'])}", f"rank {value.dim()}")
        for dim, extent in enumerate(each["shape"]):
            sizes.check(name, f"the size of dimension {dim}", extent, value.shape[dim])
    tensors = {each["name"]: x for each, x in zip(described, given, strict=True) if each["value"] is None}
    for each in described:
        if each["mutated"]:
            _check_writable(each["name"], tensors)
    return given


class _Sizes:
    def __init__(self, ranges: Sequence[Json]) -> None:
        self.ranges = ranges
        self.known: dict[int, tuple[int, str]] = {}  # each dimension's value, and where it was read

    def check(self, name: str, what: str, extent: int | Json, actual: int) -> None:
        if problem := self._unmet(f"{what} of {name!r}", extent, actual):
            raise refusal(name, f"{what} to be {problem}", actual)

    def _unmet(self, place: str, extent: int | Json, actual: int) -> str | None:
        if isinstance(extent, int):
            return None if actual == extent else str(extent)
        scale, offset, bounds = extent["scale"], extent["offset"], self.ranges[extent["dimension"]]
        n, first = self.known.setdefault(extent["dimension"], ((actual - offset) // scale, place))
        if first != place:
            return None if actual == scale * n + offset else f"{scale * n + offset}, to match {first}"
        if bounds["min"] is not None and n < bounds["min"]:
            return f"at least {scale * bounds['min'] + offset}"
        if bounds["max"] is not None and n > bounds["max"]:
            return f"at most {scale * bounds['max'] + offset}"
        return (
            None
            if actual == scale * n + offset
            else f"a multiple of {scale}" + f" plus {offset}" * bool(offset)
        )


def _check_writable(name: str, tensors: dict[str, torch.Tensor]) -> None:
    def holds(outer: torch.Tensor, inner: torch.Tensor) -> bool:
        return 0 <= inner.data_ptr() - outer.data_ptr() < (outer.nbytes if outer.is_contiguous() else 1)

    tensor, expected = tensors[name], "memory of its own, since the model writes to it"
    if not tensor.numel():
        return
    if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise refusal(name, expected, "an expanded tensor")
    for other_name, other in tensors.items():
        if other_name != name and other.numel() and (holds(tensor, other) or holds(other, tensor)):
            raise refusal(name, expected, f"a tensor that overlaps {other_name!r}")

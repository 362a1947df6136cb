"""Checks inputs in Python. A CPU package checks their sizes in `signature.h`, in the same words."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from latebind._boundary import dense
from latebind._package.container import Json

_CPU = torch.device("cpu")
_WRITABLE = "a tensor that the model can write to"


def refusal(name: str, expected: object, got: object, error: type[Exception] = ValueError) -> Exception:
    return error(f"argument {name!r}: expected {expected}, but got {got}")


def resolve(
    value: Any, name: str, dtype: torch.dtype | None, is_mutated: bool, device: torch.device = _CPU
) -> Any:
    """An integer if there is no dtype, and else a tensor whose memory says all that there is to it."""
    if dtype is None:
        if not hasattr(value, "__index__"):
            raise refusal(name, "an integer", type(value).__name__, TypeError)
        if not -(2**63) <= (number := operator.index(value)) < 2**63:
            raise refusal(name, "an integer of 64 bits", f"one of {number.bit_length() + 1}", OverflowError)
        return number
    if isinstance(value, np.ndarray | np.generic):
        value = _from_array(np.asarray(value), name, is_mutated)
    if not isinstance(value, torch.Tensor):
        raise refusal(name, "a tensor", type(value).__name__, TypeError)
    require_dense(value, name)
    plain = dense.resolved(value)
    if plain.device != device:
        raise refusal(name, f"a tensor on {device}", f"one on {plain.device}")
    if plain.dtype != dtype:
        raise refusal(name, f"dtype {dtype_name(dtype)}", dtype_name(plain.dtype))
    if is_mutated and dense.is_lazy(value):
        raise refusal(name, _WRITABLE, "a conjugated or negated view, or a zero tensor with no memory")
    return plain


def _from_array(array: np.ndarray, name: str, is_mutated: bool) -> torch.Tensor:
    """It shares the array's memory where a tensor can."""
    if array.dtype.kind not in "biufc" or array.itemsize > 8 * (1 + (array.dtype.kind == "c")):
        raise refusal(name, "an array of a dtype that PyTorch has", array.dtype)
    has_plain_strides = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if array.flags.writeable and array.flags.aligned and array.dtype.isnative and has_plain_strides:
        return torch.from_numpy(array)
    if is_mutated:
        raise refusal(name, _WRITABLE, "an array that is read-only, reversed or not in this machine's layout")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def require_dense(tensor: torch.Tensor, name: str) -> None:
    if problem := dense.obstacle(tensor):
        raise refusal(name, "a dense tensor", problem)


def require_untracked(value: Any, name: str) -> None:
    """Autograd would not see the model's write, and would give the gradient of the old values."""
    if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise refusal(name, _WRITABLE, "one that requires grad. Detach it, or call under torch.no_grad()")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        if "not_contiguous" in each and not value.is_contiguous():
            raise RuntimeError(each["not_contiguous"])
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
        if actual == scale * n + offset:
            return None
        return f"a multiple of {scale} plus {offset}" if offset else f"a multiple of {scale}"


def _check_writable(name: str, tensors: dict[str, torch.Tensor]) -> None:
    tensor, expected = tensors[name], "memory of its own, since the model writes to it"
    if not tensor.numel():
        return
    if dense.repeats_elements(tensor):
        raise refusal(name, expected, "an expanded tensor, or another whose elements overlap")
    for other_name, other in tensors.items():
        if other_name != name and dense.overlap(tensor, other):
            raise refusal(name, expected, f"a tensor that overlaps {other_name!r}")

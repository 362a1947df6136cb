"""How far one result is from another, in units of what rounding allows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from latebind._torch_private.jagged import is_jagged

_NUMBERS = (bool, int, float, complex)
_RELATIVE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-4, torch.complex64: 1e-4}
_EPSILONS_IN_LOW_PRECISION = 8


def _dense(value: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # No tensor holds it.
        return value
    if isinstance(value, _NUMBERS):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if isinstance(value, Tensor) and is_jagged(value):  # Holes between its rows hold anything.
        rows = [row.flatten() for row in value.unbind()]
        return torch.cat([value.values().new_empty(0), *rows, *(row.new_tensor([len(row)]) for row in rows)])
    return value


def _as_tensors(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Where paths rejoin, export may widen a number: to a float, or to a tensor."""
    is_number = isinstance(actual, _NUMBERS) or isinstance(expected, _NUMBERS)
    actual, expected = _dense(actual), _dense(expected)
    if is_number and isinstance(actual, Tensor) and isinstance(expected, Tensor):
        expected = (
            expected.to(actual.device, actual.dtype)
            if torch.can_cast(expected.dtype, actual.dtype)
            else expected
        )
    return actual, expected


def distance(actual: Any, expected: Any) -> float:
    """At most 1 if they agree. Infinite for another kind of value, or for other integers."""
    actual, expected = _as_tensors(actual, expected)
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        is_same = type(actual) is type(expected) and (actual is expected or (actual == expected) is True)
        return 0.0 if is_same else math.inf
    if (actual.shape, actual.dtype, actual.layout) != (expected.shape, expected.dtype, expected.layout):
        return math.inf
    return float(_excess(actual, expected).max()) if actual.numel() else 0.0


def _excess(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.where(actual == expected, 0.0, math.inf)
    relative = _RELATIVE.get(expected.dtype) or _EPSILONS_IN_LOW_PRECISION * torch.finfo(expected.dtype).eps
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    sizes = expected.abs().nan_to_num(0, 0, 0)
    # An element near zero is often a difference of larger terms, so it is held to the size of its neighbours.
    allowed = relative * (sizes + sizes.median() + 0.01)
    excess = ((actual - expected).abs() / allowed).nan_to_num(math.inf, math.inf)
    return excess.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)


def describe(actual: Any, expected: Any) -> str:
    """For values that do not agree."""
    actual, expected = _as_tensors(actual, expected)
    are_tensors = isinstance(actual, Tensor) and isinstance(expected, Tensor)
    if not are_tensors or _kind(actual) != _kind(expected):
        return f"the program gives {_kind(actual)}, and eager gives {_kind(expected)}"
    excess = _excess(actual, expected)
    index = tuple(map(int, torch.unravel_index(excess.argmax(), excess.shape))) if excess.dim() else ()
    values = f"the program gives {actual[index].item():.8g}, and eager gives {expected[index].item():.8g}"
    if not index:
        return values
    return f"{int((excess > 1).sum())} of {excess.numel()} elements differ; at {list(index)} {values}"


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return repr(value)

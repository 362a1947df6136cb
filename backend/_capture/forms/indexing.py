"""Indexing by tensors of late sizes, and `one_hot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.forms.broadcasting import common_shape, stretch
from latebind._capture.table import as_pytorch_does, dense, form, replaces
from latebind._torch_private.symbols import Size, count_true, is_late, known, require_all


@replaces(F.one_hot)
def _one_hot_as_operator(input: Tensor, num_classes: int = -1) -> Tensor:
    """Dynamo refuses to infer the classes of the function, but records the operator."""
    return torch.ops.aten.one_hot(input, num_classes)


@form(F.one_hot, torch.ops.aten.one_hot, when=dense)
def one_hot(input: Tensor, num_classes: Size = -1) -> Any:
    if input.dtype != torch.int64:
        return NotImplemented
    require_all(input >= 0, "Class values must be non-negative.")
    if known(num_classes == -1):
        num_classes = input.max().item() + 1
        torch._check(num_classes >= 1, lambda: "Class values must be non-negative.")
    else:
        require_all(input < num_classes, "Class values must be smaller than num_classes.")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()


def _stretched_indices(index: Any) -> Any:
    """The subscript with its integer tensors broadcast together, or None if that changes nothing."""
    if not isinstance(index, tuple):
        return None
    positions = [x for x in index if isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64)]
    if len(positions) < 2:
        return None
    shape = common_shape(*(x.shape for x in positions))
    stretched = tuple(stretch(x, shape) if any(x is p for p in positions) else x for x in index)
    return None if all(new is old for new, old in zip(stretched, index, strict=True)) else stretched


def _dims_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


def _select_late_position(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Apply the subscript's first late integer, which PyTorch's indexing would convert to a Python int."""
    parts = index if isinstance(index, tuple) else (index,)
    for place, part in enumerate(parts):
        if isinstance(part, torch.SymInt) and is_late(part):
            before, after = parts[:place], parts[place + 1 :]
            from_end = any(earlier is Ellipsis for earlier in before)
            dim = -1 - sum(map(_dims_taken, after)) if from_end else sum(map(_dims_taken, before))
            return x.select(dim, part), (*before, *after)
    return None


def _selected_shape(x: Tensor, parts: tuple[Any, ...]) -> Sequence[Size] | None:
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)]
    if not masks:
        return x[parts].shape
    return (count_true(masks[0]), *x.shape[masks[0].dim() :]) if len(parts) == 1 else None


def _is_scalar_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() == 0


@form("__getitem__", when=dense)
def getitem_by_scalar_mask(input: Tensor, index: Any) -> Any:
    """It selects one row or none, and PyTorch would ask which."""
    return input[None][index[None]] if _is_scalar_mask(index) else NotImplemented


@form("__setitem__", when=dense)
def setitem_by_scalar_mask(input: Tensor, index: Any, value: Any) -> Any:
    return input[None].__setitem__(index[None], value) if _is_scalar_mask(index) else NotImplemented


@form("__getitem__")
def getitem(input: Tensor, index: Any) -> Any:
    if selected := _select_late_position(input, index):
        return selected[0][selected[1]]
    stretched = _stretched_indices(index)
    return NotImplemented if stretched is None else input[stretched]


@form("__setitem__")
def setitem(input: Tensor, index: Any, value: Any) -> Any:
    if selected := _select_late_position(input, index):
        selected[0][selected[1]] = value
        return None
    if (stretched := _stretched_indices(index)) is not None:
        input[stretched] = value
        return None
    parts = index if isinstance(index, tuple) else (index,)
    if not (isinstance(value, Tensor) and value.dim() > 0):
        return NotImplemented
    if any(isinstance(part, (Tensor, list, bool)) for part in parts):
        # Assignment broadcasts at run time by itself. Only its gradient assumes equal sizes.
        shape = _selected_shape(input, parts) if value.requires_grad and is_late(value) else None
        if shape is None or (fitted := stretch(value, shape)) is value:
            return NotImplemented
        return as_pytorch_does(Tensor.__setitem__, input, index, fitted)
    target = input[index]
    while value.dim() > target.dim():
        torch._check(value.shape[0] == 1, lambda: "the assigned value has too many dimensions")
        value = value[0]
    target.copy_(value)
    return None


@form("take_along_dim", when=dense)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.dim() != indices.dim() or input.dim() == 0:
        return NotImplemented
    input, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    batch = common_shape(input.shape[:-1], indices.shape[:-1])
    indices = torch.where(indices < 0, indices + input.shape[-1], indices)
    return input.expand(*batch, -1).gather(-1, indices.expand(*batch, -1)).movedim(-1, dim)


@form(torch.unravel_index, when=dense)
def unravel_index(indices: Tensor, shape: Any) -> Any:
    """PyTorch makes a tensor of the shape, which fixes its sizes."""
    if not isinstance(shape, Sequence) or not any(isinstance(size, torch.SymInt) for size in shape):
        return NotImplemented
    coordinates, rest = [], indices.long()
    for size in reversed(shape):
        coordinates.append(rest % size)
        rest = rest // size
    return tuple(reversed(coordinates))


@form("masked_select", when=dense)
def masked_select(input: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]

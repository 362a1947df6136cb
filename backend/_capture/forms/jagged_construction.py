"""Constructors of jagged tensors that branch on their data in Python. Dynamo traces these instead."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nested import nested_tensor_from_jagged

from latebind._capture.table import replaces


@replaces(torch.nested.as_nested_tensor)
def _from_list(ts: Any, dtype: Any = None, device: Any = None, layout: Any = None) -> Tensor:
    if layout != torch.jagged or isinstance(ts, Tensor) or len(ts) == 0:
        return torch.nested.as_nested_tensor(ts, dtype, device, layout)
    if not all(x.dtype == ts[0].dtype and x.dim() == ts[0].dim() > 0 for x in ts):
        return torch.nested.as_nested_tensor(ts, dtype, device, layout)  # which reports it
    first = ts[0]
    uneven = [
        dim
        for dim in range(first.dim())
        if not all(guard_or_false(x.shape[dim] == first.shape[dim]) for x in ts)
    ]
    dim = uneven[0] if uneven else 0
    values = torch.cat(list(ts), dim).to(dtype=dtype, device=device)
    lengths = [x.shape[dim] for x in ts]
    offsets = torch.stack([torch.full((), size, device=values.device) for size in (0, *lengths)]).cumsum(0)
    shortest = longest = lengths[0]
    for length in lengths[1:]:
        shortest, longest = torch.sym_min(shortest, length), torch.sym_max(longest, length)
    return nested_tensor_from_jagged(values, offsets, None, dim + 1, shortest, longest)


@replaces(torch.nested.nested_tensor)
def _copy_of_list(tensor_list: Any, **settings: Any) -> Tensor:
    is_plain = all(name in ("device", "dtype", "layout") for name in settings)
    if (
        is_plain
        and settings.get("layout") == torch.jagged
        and all(isinstance(x, Tensor) for x in tensor_list)
    ):
        return torch.nested.as_nested_tensor([x.detach() for x in tensor_list], **settings)
    return torch.nested.nested_tensor(tensor_list, **settings)


@replaces(torch.nested.narrow)
def _from_spans(tensor: Tensor, dim: int, start: Any, length: Any, layout: Any = torch.strided) -> Tensor:
    """Always with `lengths`, where eager drops them if the rows happen to leave no holes."""
    if layout != torch.jagged or dim != 1:
        return torch.nested.narrow(tensor, dim, start, length, layout)
    batch, width = tensor.shape[:2]
    rows = torch.arange(batch, device=tensor.device)
    starts, lengths = rows * width + start, torch.zeros_like(rows) + length
    offsets = torch.cat([starts, starts[-1:] + lengths[-1:]])
    shortest: Any = lengths.min().item()
    longest: Any = lengths.max().item()
    return nested_tensor_from_jagged(tensor.flatten(0, 1), offsets, lengths, 1, shortest, longest)


@replaces(torch.nested.masked_select)
def _masked_select(tensor: Tensor, mask: Tensor) -> Tensor:
    if tensor.layout != torch.strided or mask.layout != torch.strided:
        return torch.nested.masked_select(tensor, mask)  # which reports it
    lengths = mask.expand(tensor.shape).sum(-1).flatten()
    return nested_tensor_from_jagged(tensor.masked_select(mask), F.pad(lengths.cumsum(0), (1, 0)))

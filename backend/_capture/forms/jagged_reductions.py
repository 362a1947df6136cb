"""Reductions, softmax and layer norm along the ragged dimension, which PyTorch computes by padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latebind._capture.precision import widened
from latebind._capture.rows import Rows
from latebind._capture.table import form, jagged
from latebind._torch_private.jagged import Jagged, is_jagged, jagged_values


def _is_ragged(x: Tensor, dim: Any) -> bool:
    """Whether `dim` names the ragged dimension and no other."""
    if isinstance(dim, Sequence) and len(dim) == 1:
        dim = dim[0]
    return isinstance(dim, int) and Jagged.of(x).ragged_dim in (dim, dim + x.dim())


def _accumulate(op: str) -> Callable[[Rows, Tensor], Tensor]:
    return lambda rows, values: rows.reduce(values, op)


def _mean(rows: Rows, values: Tensor) -> Tensor:
    mean = rows.reduce(widened(values), "sum") / rows.lengths()
    return mean.to(values.dtype) if values.is_floating_point() else mean


def _extreme(rows: Rows, values: Tensor, op: str) -> Tensor:
    if not values.is_floating_point():
        return rows.reduce(values, op)
    limits = torch.finfo(values.dtype)  # what eager pads with
    return rows.reduce(values, op).masked_fill(
        rows.lengths() == 0, limits.min if op == "amax" else limits.max
    )


def _extreme_position(rows: Rows, values: Tensor, op: str) -> Tensor:
    values = values.detach()
    wins = (values == rows.spread(rows.reduce(values, op))) | values.isnan()
    candidates = torch.where(wins, rows.as_column(rows.positions()), torch.iinfo(torch.int64).max)
    return rows.reduce(candidates, "amin").masked_fill(rows.lengths() == 0, 0)


def _extreme_and_position(rows: Rows, values: Tensor, op: str) -> Any:
    position = _extreme_position(rows, values, op)
    if values.requires_grad:  # the gradient goes to that position alone, even in a tie
        values = torch.where(
            rows.as_column(rows.positions()) == rows.spread(position),
            values,
            -math.inf if op == "amax" else math.inf,
        )
    return _extreme(rows, values, op), position


_REDUCTIONS: dict[str, Callable[[Rows, Tensor], Any]] = {
    "sum": _accumulate("sum"),
    "prod": _accumulate("prod"),
    "mean": _mean,
    "amax": lambda rows, values: _extreme(rows, values, "amax"),
    "amin": lambda rows, values: _extreme(rows, values, "amin"),
    "argmax": lambda rows, values: _extreme_position(rows, values, "amax"),
    "argmin": lambda rows, values: _extreme_position(rows, values, "amin"),
    "max": lambda rows, values: _extreme_and_position(rows, values, "amax"),
    "min": lambda rows, values: _extreme_and_position(rows, values, "amin"),
    "any": lambda rows, values: rows.reduce((values != 0).long(), "sum") > 0,
    "all": lambda rows, values: rows.reduce((values == 0).long(), "sum") == 0,
}


def _register_reduction(name: str) -> None:
    @form(name, when=jagged)
    def reduction(input: Tensor, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        if not (is_jagged(input) and _is_ragged(input, dim)):
            return NotImplemented
        rows = Rows(input)
        is_integral = not (input.is_floating_point() or input.is_complex())
        if dtype is None and is_integral and name in ("sum", "prod", "mean"):
            dtype = torch.int64
        result = _REDUCTIONS[name](rows, rows.values.to(dtype or input.dtype))
        results = [
            x.unsqueeze(rows.dim) if keepdim else x
            for x in (result if isinstance(result, tuple) else [result])
        ]
        return results[0] if len(results) == 1 else getattr(torch.return_types, name)(results)


def _register_feature_reduction(name: str) -> None:
    """PyTorch has these forward, but lacks some of their gradients."""

    @form(name, when=jagged)
    def reduction(input: Tensor, dim: Any, keepdim: bool = False, **settings: Any) -> Any:
        dims = list(dim) if isinstance(dim, Sequence) else [dim]
        layout, rank = Jagged.of(input), input.dim()
        if not (
            dims
            and all(isinstance(d, int) and -rank <= d < rank and d % rank > layout.ragged_dim for d in dims)
        ):
            return NotImplemented
        inner = [each % rank - 1 for each in dims]
        return layout.wrap(getattr(torch, name)(jagged_values(input), inner, keepdim, **settings))


for _name in _REDUCTIONS:
    _register_reduction(_name)
for _name in ("amax", "amin", "mean", "sum"):
    _register_feature_reduction(_name)


def _register_softmax(name: str) -> None:
    @form(name, when=jagged)
    def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        if not _is_ragged(input, dim):
            return NotImplemented
        rows = Rows(input)
        values = widened(rows.values.to(dtype or input.dtype))
        shifted = values - rows.spread(rows.reduce(values.detach(), "amax"))
        weights = shifted.exp()
        totals = rows.reduce(weights, "sum")
        result = weights / rows.spread(totals) if name == "softmax" else shifted - rows.spread(totals.log())
        rows.layout.note_measured("max_seqlen")
        return rows.wrap(result.to(dtype or input.dtype))


_register_softmax("softmax")
_register_softmax("log_softmax")


@form(F.layer_norm, when=jagged)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[Any],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    first = input.dim() - len(normalized_shape)
    if not (first == Jagged.of(input).ragged_dim == 1 and weight is None and bias is None):
        return NotImplemented
    rows = Rows(input)
    values = widened(rows.values)
    count = rows.lengths().clamp_min(1) * math.prod(values.shape[1:])

    def row_mean(x: Tensor) -> Tensor:
        return rows.spread(rows.reduce(x, "sum").sum(list(range(1, x.dim())), keepdim=True) / count)

    if values.dim() < 2:
        return NotImplemented
    centred = values - row_mean(values)
    rows.layout.note_measured("max_seqlen")
    return rows.wrap((centred * (row_mean(centred.square()) + eps).rsqrt()).to(input.dtype))

"""Moving between jagged and dense tensors: padding, broadcasting and single rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latebind._capture.forms.broadcasting import ELEMENTWISE, IN_PLACE
from latebind._capture.operators.segments import segment_pad, segment_unpad
from latebind._capture.rows import Rows
from latebind._capture.table import Function, form, jagged
from latebind._torch_private import builtins
from latebind._torch_private.jagged import Jagged, is_jagged, is_view_of_leaf, jagged_values, same_ragged_size
from latebind._torch_private.symbols import Size, known, read_size, require


@form("to_padded_tensor", torch.nested.to_padded_tensor, when=jagged)
def to_padded_tensor(input: Tensor, padding: float, output_size: Sequence[Size] | None = None) -> Tensor:
    rows = Rows(input)
    if output_size is not None:
        width = output_size[rows.dim]
    elif rows.layout.is_measured("max_seqlen"):
        width = rows.layout.measure("max_seqlen")
    else:
        width = jagged_values(input).shape[0]  # eager's stand-in for a length that it has not cached
    return segment_pad(rows.values, rows.offsets, width, padding).movedim(1, rows.dim)


def _along_rows(dense: Tensor, like: Tensor) -> Tensor:
    """A dense tensor with a batch dimension, as a jagged one with the rows of `like`."""
    rows = Rows(like)
    dense = dense.movedim(rows.dim, 1)
    if known(dense.shape[1] == 1):
        return rows.wrap(rows.spread(dense[:, 0]))
    torch._check(dense.shape[0] == like.shape[0], lambda: "the batch sizes differ")
    width = rows.layout.measure("max_seqlen") if rows.layout.is_measured("max_seqlen") else rows.total
    require(dense.shape[1] == width, "a dense operand must be as wide as the padded jagged one, or 1")
    return rows.wrap(segment_unpad(dense, rows.offsets, rows.total))


def _register_broadcast(function: Function, in_place: bool) -> None:
    @form(function, when=jagged)
    def broadcast(*args: Any, **kwargs: Any) -> Any:
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        like = next(filter(is_jagged, operands))

        def is_by_row(x: Any) -> bool:
            has_batch = isinstance(x, Tensor) and not is_jagged(x) and x.dim() == like.dim()
            return has_batch and not (
                known(x.shape[0] == 1) and known(x.shape[Jagged.of(like).ragged_dim] == 1)
            )

        def each(change: Function) -> tuple[list[Any], dict[str, Any]]:
            return [change(x) for x in args], {name: change(x) for name, x in kwargs.items()}

        if any(map(is_by_row, operands)):
            new_args, new_kwargs = each(lambda x: _along_rows(x, like) if is_by_row(x) else x)
            return function(*new_args, **new_kwargs)
        if in_place or len(operands) < 2 or not all(_lines_up(x, like) for x in operands):
            return NotImplemented
        # On the values, autograd can sum the gradient of an operand that was broadcast.
        new_args, new_kwargs = each(lambda x: _values_like(x, like))
        return Jagged.of(like).wrap(function(*new_args, **new_kwargs))


def _lines_up(x: Tensor, like: Tensor) -> bool:
    """Whether an operand broadcasts against the values of `like` as it does against `like`."""
    dim = Jagged.of(like).ragged_dim
    if is_jagged(x):
        return x.dim() == like.dim() and Jagged.of(x).ragged_dim == dim and same_ragged_size(x, like)
    from_end = dim - like.dim()
    return x.dim() <= like.dim() and (x.dim() < -from_end or known(x.shape[from_end] == 1))


def _values_like(x: Any, like: Tensor) -> Any:
    if is_jagged(x):
        return jagged_values(x)
    return x[0] if isinstance(x, Tensor) and x.dim() == like.dim() else x


for _function in ELEMENTWISE:
    _register_broadcast(_function, in_place=False)
for _function in IN_PLACE:
    _register_broadcast(_function, in_place=True)


@form(builtins.nested_values, when=jagged)
def values(input: Tensor) -> Any:
    """AOTAutograd drops the gradient of a result that views an input through a jagged tensor."""
    return jagged_values(input) if input.requires_grad and is_view_of_leaf(input) else NotImplemented


@form("select", when=jagged)
def select(input: Tensor, dim: int, index: Size) -> Any:
    """PyTorch unbinds every row to reach one, which fixes the batch size."""
    if dim not in (0, -input.dim()):
        return NotImplemented
    layout = Jagged.of(input)
    start, length = read_size(layout.offsets[:-1][index]), read_size(layout.row_lengths()[index])
    return jagged_values(input).narrow(layout.ragged_dim - 1, start, length)


@form("unbind", when=jagged)
def unbind(input: Tensor, dim: int = 0) -> Any:
    if dim != 0:
        return NotImplemented
    layout, values = Jagged.of(input), jagged_values(input)
    spans = zip(layout.offsets[:-1].unbind(), layout.row_lengths().unbind(), strict=True)
    rows = [values.narrow(layout.ragged_dim - 1, *map(read_size, span)) for span in spans]
    # AOTAutograd cannot return differentiable views of one tensor from a graph that has a jagged input.
    # Eager forbids writing to such rows, so copies serve as well.
    return tuple(row.clone() if row.requires_grad else row for row in rows)


@form("__getitem__", when=jagged)
def getitem(input: Tensor, index: Any) -> Any:
    return select(input, 0, index) if type(index) in (int, torch.SymInt) else NotImplemented


@form("contiguous", when=jagged)
def contiguous(input: Tensor) -> Any:
    if Jagged.of(input).lengths is None:
        return NotImplemented
    rows = Rows(input)
    packed = dataclasses.replace(rows.layout, offsets=rows.offsets, lengths=None, cache={})
    packed.note_measured("min_seqlen")
    packed.note_measured("max_seqlen")
    return packed.wrap(rows.values.movedim(0, rows.dim - 1).contiguous())

"""Tensors of the IR, and where they lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.nodes import CONSTRUCTORS, Expr, ExprLike
from latebind.lowering.tensor_ir.sizes import Size

CPU = torch.device("cpu")


@dataclass(eq=False)
class Value:
    """A tensor with one definition. It never changes, whatever memory planning later shares."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    device: torch.device = CPU
    # None until a pass chooses them; set from the start where a caller or a library dictates them.
    strides: tuple[Size, ...] | None = None
    # Every element is known to lie in [0, limit).
    limit: Size | None = None
    # No element is of greater magnitude. It spares overflow checks, and takes no part in other proofs.
    largest: Size | None = field(default=None, repr=False)
    # Element t is the segment that holds row t under these offsets, or -1.
    segments_of: Value | None = field(default=None, repr=False)
    # For a view or a constant: the element at `indices_of(shape)`, which reads are replaced by.
    formula: Expr | None = field(default=None, repr=False)
    # The same in every call, so a library may pack it once.
    frozen: bool = False
    # Set by memory planning.
    storage: Storage | None = field(default=None, repr=False)
    offset: Size = sizes.ZERO

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    def __getitem__(self, indices: ExprLike | Sequence[ExprLike]) -> Expr:
        """The element at indices that are in range."""
        return CONSTRUCTORS["load"](self, indices if isinstance(indices, Sequence) else [indices])


@dataclass(eq=False)
class Storage:
    """A block of memory, laid out for `first`, the value that it is allocated or received for."""

    first: Value
    # Whether the host must see it as a tensor: it reaches an output or a fallback.
    escapes: bool = False


def storage_of(value: Value) -> Storage:
    assert value.storage is not None
    return value.storage


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides with no gaps, for dimensions listed in `order` from the outermost to the innermost."""
    strides, step = [sizes.ONE] * len(shape), sizes.ONE
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, sizes.size(step * shape[dim])
    return tuple(strides)


def dense_order(shape: Sequence[Size], strides: Sequence[Size]) -> tuple[int, ...] | None:
    """The order that `dense_strides` would need, or None if these strides leave gaps or overlap."""
    if any(extent == 0 for extent in shape):
        return tuple(range(len(shape)))
    order: list[int] = []
    step, remaining = sizes.ONE, list(reversed(range(len(shape))))
    while remaining:
        fitting = [dim for dim in remaining if strides[dim] == step]
        units = [dim for dim in remaining if shape[dim] == 1]
        candidates = [dim for dim in fitting if dim in units] or fitting or units
        if not candidates:
            return None
        dim = candidates[0]
        remaining.remove(dim)
        order.insert(0, dim)
        step = sizes.size(step * shape[dim])
    return tuple(order)


def same_strides(shape: Sequence[Size], first: Sequence[Size], second: Sequence[Size]) -> bool:
    return all(extent == 1 or a == b for extent, a, b in zip(shape, first, second, strict=True))


class Part(NamedTuple):
    """Elements of a weight, in the order in which they are read."""

    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


def part_of(value: Value) -> Part | None:
    """None unless it lies in a frozen argument, at a place that is known now."""
    shape, strides = value.shape, value.strides or ()
    if value.rank == 3 and (shape[0] == 1 or strides[0] == 0):  # one matrix, whatever the batch
        shape, strides = shape[1:], strides[1:]
    is_fixed = not any(size.free_symbols for size in (value.offset, *shape, *strides))
    return Part(value.offset, shape, strides) if is_fixed and storage_of(value).first.frozen else None

"""Which rows of a tensor are needed, and how two such needs combine.

A selection is a set of points in a range. A demand says which row of a tensor each point stands for.
So one selection serves a whole chain of tensors, through any reshapes, slices and transposes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from latebind.lowering.tensor_ir import positions, sizes
from latebind.lowering.tensor_ir.expr import Expr, Var
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

_POINT_LEVEL = -(1 << 40)  # No loop has it.


def point_in(extent: Size) -> Var:
    """The variable that predicates and demands are written in."""
    return Var(_POINT_LEVEL, extent)


@dataclass(frozen=True)
class Kept:
    """The points that satisfy a predicate. If `by_product`, the others are only multiplied by zero."""

    predicate: Expr
    by_product: bool = False


@dataclass(frozen=True)
class Reached:
    """The values that `position` takes over another selection."""

    origin: Selection
    position: Expr


@dataclass(frozen=True)
class Visible:
    """The keys that some query gives a weight to, under the bias of an attention."""

    bias: Value
    batch: Size
    keys: Size
    causal: bool


Reason: TypeAlias = Kept | Reached | Visible


@dataclass(frozen=True)
class Selection:
    """The points of [0, extent) that any of the reasons holds for. With no reasons, all of them."""

    extent: Size
    reasons: frozenset[Reason] = frozenset()

    @property
    def point(self) -> Var:
        return point_in(self.extent)

    def all_reasons(self) -> set[Reason]:
        inner = (reason.origin.all_reasons() for reason in self.reasons if isinstance(reason, Reached))
        return set(self.reasons).union(*inner)

    def union(self, other: Selection) -> Selection:
        both = self.reasons | other.reasons if self.reasons and other.reasons else frozenset()
        return Selection(self.extent, both)


@dataclass(frozen=True)
class Demand:
    """For each point, the row at the indices `at`. A dimension with None there is needed whole."""

    selection: Selection
    at: tuple[Expr | None, ...]
    # The position, in its block, of the first operation that cannot wait for these rows.
    deadline: int

    @property
    def row_dims(self) -> list[int]:
        return [dim for dim, index in enumerate(self.at) if index is not None]

    @property
    def column_dims(self) -> list[int]:
        return [dim for dim, index in enumerate(self.at) if index is None]

    def rows_in(self, value: Value) -> Size:
        return sizes.product(value.shape[dim] for dim in self.row_dims)

    def row_number(self, value: Value, indices: Sequence[Expr | None]) -> Expr:
        """Counts the rows of `value` in row-major order."""
        picked = [
            (index, extent)
            for index, extent, at in zip(indices, value.shape, self.at, strict=True)
            if at is not None and index is not None
        ]
        return positions.ravel([index for index, _ in picked], [extent for _, extent in picked])

    def numbers_rows(self, value: Value) -> bool:
        """Whether each point is the number of its row."""
        is_whole = self.selection.extent == self.rows_in(value)
        return is_whole and self.row_number(value, self.at) is self.selection.point

    def only_in(self, dims: Sequence[int]) -> Demand:
        return replace(self, at=tuple(index if dim in dims else None for dim, index in enumerate(self.at)))

    def saves_work(self, value: Value) -> bool:
        points, rows = self.selection.extent, self.rows_in(value)
        if points == rows:
            return bool(self.selection.reasons)
        return sizes.at_most(points, rows) or sizes.estimate(points) <= sizes.estimate(rows)

    def by_row_number(self, value: Value) -> Demand:
        """The same rows, once each and in order."""
        if self.numbers_rows(value):
            return self
        reached = Reached(self.selection, self.row_number(value, self.at))
        return numbered(value, self.row_dims, frozenset([reached]), self.deadline)


def numbered(value: Value, dims: Sequence[int], reasons: frozenset[Reason], deadline: int) -> Demand:
    """A demand whose points are the numbers of the rows of `value`."""
    extents = [value.shape[dim] for dim in dims]
    selection = Selection(sizes.product(extents), reasons)
    at = dict(zip(dims, positions.unravel(selection.point, extents), strict=True))
    return Demand(selection, tuple(map(at.get, range(value.rank))), deadline)


def shared(value: Value, first: Demand, second: Demand) -> Demand | None:
    """One demand for both, if they give each point the same row."""
    if first.selection.extent != second.selection.extent:
        return None
    agreeing = first.only_in([dim for dim in first.row_dims if first.at[dim] is second.at[dim]])
    both = Demand(first.selection.union(second.selection), agreeing.at, min(first.deadline, second.deadline))
    return both if both.saves_work(value) else None

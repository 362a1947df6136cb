"""Finds the rows that a kernel reaches through an index tensor, which the hardware cannot foresee."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from latebind.codegen.schedule.nests import Nest
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Loop, Placements
from latebind.lowering.tensor_ir import bounds, positions, scalar
from latebind.lowering.tensor_ir.expr import (
    ORIGIN,
    TRUE,
    Affine,
    Division,
    Expr,
    Index,
    Load,
    Reduce,
    Var,
    can_fail,
    loads,
)
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

# Finding a row's address twice must cost much less than waiting for the row.
_MOST_COST = 12


@dataclass(frozen=True)
class GatheredRow:
    value: Value
    start: Expr  # of the variable of the loop that gathers it
    length: Size


def gathered_rows(nest: Nest, placements: Placements) -> list[GatheredRow]:
    """Only those that every step of the outermost loop reaches, so that their indices are safe to read."""
    accesses = [(write.target, write.address) for write in nest.writes if write.where is TRUE]
    for expr, contexts in placements.items():
        if isinstance(expr, Load) and any(
            all(isinstance(f, Loop) and f.is_whole for f in c) for c in contexts
        ):
            accesses.append((expr.value, expr.indices[0]))
    rows = (_row(value, address, nest.vars[0]) for value, address in accesses) if nest.vars else ()
    return [row for row in dict.fromkeys(rows) if row is not None]


def summed_rows(group: Sequence[Reduce], placements: Placements) -> list[GatheredRow]:
    """The rows that reductions gather, as an embedding bag does. Looking ahead may leave the segment."""
    loop = Loop.of(group[0])
    reached = (
        load
        for load in loads(reduction.body for reduction in group)
        if any(loop in context and all(isinstance(f, Loop) for f in context) for context in placements[load])
    )
    rows = (_row(load.value, load.indices[0], loop.var) for load in reached)
    return [row for row in dict.fromkeys(rows) if row is not None and _is_safe_anywhere(row.start)]


def _is_safe_anywhere(start: Expr) -> bool:
    return not can_fail(start) and all(bounds.within(x.indices[0], x.value.numel) for x in loads([start]))


def _row(value: Value, address: Expr, outer: Var) -> GatheredRow | None:
    if outer not in address.free or len(address.free) != 2:
        return None
    (inner,) = address.free - {outer}
    start = _unchecked(scalar.substitute(address, {inner: ORIGIN}))
    is_gathered = any(load.free and load.value.segments_of is None for load in loads([start]))
    if is_gathered and positions.stride_along(address, inner) == 1 and placement.cost([start]) <= _MOST_COST:
        return GatheredRow(value, start, inner.extent)
    return None


def _unchecked(position: Expr) -> Expr:
    """A prefetch of a bad address does nothing. What is loaded on the way to it keeps its checks."""
    if isinstance(position, Index):
        return _unchecked(position.position)
    if isinstance(position, Affine | Division):
        return scalar.rebuild(position, [_unchecked(child) for child in position.children])
    return position

"""Finds the loads that the hardware would fetch too late: rows behind an index, and streams under a mask."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from latebind.codegen.schedule.nests import Nest
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Branch, Loop, Placements
from latebind.lowering.tensor_ir import bounds, positions, scalar, sizes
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
# How many elements ahead a stream is asked for.
STREAM_DISTANCE = 1024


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


def masked_streams(placements: Placements) -> set[Expr]:
    """The contiguous loads of each long loop in which some load waits for a mask that is read from memory.

    The processor then runs too few steps ahead to hide their latency.
    """
    streams: dict[Loop, set[Expr]] = defaultdict(set)
    waiting: set[Loop] = set()
    for load in (expr for expr in placements if isinstance(expr, Load)):
        for context in placements[load]:
            loop = next((frame for frame in reversed(context) if isinstance(frame, Loop)), None)
            if loop is None or sizes.at_most(loop.var.extent, STREAM_DISTANCE):
                continue
            if positions.stride_along(load.indices[0], loop.var) == 1:
                streams[loop].add(load)
                tested = loads([context[-1].condition]) if isinstance(context[-1], Branch) else []
                if load not in tested and any(loop.var in each.free for each in tested):
                    waiting.add(loop)
    return set().union(*(streams[loop] for loop in waiting))

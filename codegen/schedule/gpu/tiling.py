"""Chooses which loops share a tile, and how many lanes each gets.

A tile has one axis for each loop that is open, the innermost first. The choice depends on static
sizes alone, so one compilation serves all others.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from latebind.codegen.schedule.nests import Nest
from latebind.lowering.analysis.accesses import jumps
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.expr import Expr, Index, Load, Reduce, Var, loads, walk
from latebind.lowering.tensor_ir.sizes import Size

TILE, LEAST_TILE = 1024, 256
_UNKNOWN_ROW, _UNKNOWN_SEGMENT = 256, 32
# A reduction down columns leaves most lanes to the columns, which lie side by side in memory.
_DOWN_COLUMNS = 16
# For rows that an index picks. A thread checks the index of each row that it touches, so the tile is low.
CHECKED_ROWS, UNKNOWN_CHECKED_WIDTH = 8, 32

Group = tuple[Var, ...]


def groups_of(nest: Nest, variables: Sequence[Var]) -> list[Group]:
    """Cuts the loops wherever the outer ones have a reduction or a check of their own.

    Each group runs as one flat loop.
    """
    cuts = {checked_depth(nest), *map(nest.depth_of, nest.writes)}
    for expr, contexts in nest.placements.items():
        for context in contexts if isinstance(expr, Reduce) else ():
            own = [frame.var for frame in context if isinstance(frame, Loop)]
            cuts.add(len(own) if own == list(nest.vars[: len(own)]) else 0)
    ends = sorted({0, len(variables), *(cut for cut in cuts if cut < len(variables))})
    return [tuple(variables[start:stop]) for start, stop in itertools.pairwise(ends)]


def checked_depth(nest: Nest) -> int:
    """For a gather or a scatter of whole rows: how many loops its indices and its condition depend on."""
    parts = list(walk(nest.expressions))
    indices = [each for each in parts if isinstance(each, Index)]
    if not indices or any(isinstance(each, Reduce) for each in parts):
        return 0
    outer = [*indices, *(write.where for write in nest.writes)]
    depth = max((var.level + 1 for each in outer for var in each.free), default=0)
    return depth if depth < len(nest.vars) else 0


def length_of(group: Group) -> Size:
    return sizes.product(var.extent for var in group)


def lanes_for(length: Size, unknown: int) -> int:
    """The power of two that covers a static length, up to a whole tile."""
    known = sizes.static(length)
    return unknown if known is None else min(1 << max(known - 1, 0).bit_length(), TILE)


def wanted_by_group(group: Group) -> int:
    return lanes_for(length_of(group), _UNKNOWN_ROW)


def wanted_by_reduction(reduction: Reduce) -> int:
    is_part = not (Loop.of(reduction).is_whole or loads([reduction.start, reduction.stop]))
    usual = _UNKNOWN_SEGMENT if loads([reduction.start]) else _UNKNOWN_ROW if reduction.free else TILE
    wanted = lanes_for(reduction.var.extent, TILE if is_part else usual)
    if not reduction.free:
        return wanted
    streams: list[Load] = [
        load for load in loads([reduction.where, reduction.body]) if reduction.var in load.free
    ]
    addresses, last = [load.indices[0] for load in streams], max(reduction.free, key=lambda var: var.level)
    if jumps(addresses, last) < jumps(addresses, reduction.var):
        return min(wanted, _DOWN_COLUMNS)
    return min(wanted, _UNKNOWN_SEGMENT) if loads([reduction.start]) else wanted


def needed_inside(roots: Sequence[Expr], variables: Collection[Var]) -> int:
    """How many lanes the reductions inside a loop over these variables would like."""
    inside = (e for e in walk(roots) if isinstance(e, Reduce) and not e.free.isdisjoint(variables))
    needs = (wanted_by_reduction(e) * needed_inside([e.where, e.body], [e.var]) for e in inside)
    return min(max(needs, default=1), TILE)


def width(wanted: int, needed: int, room: int) -> int:
    """Inner loops come first, as they are the ones that walk memory."""
    return max(min(wanted, room // needed), 1)

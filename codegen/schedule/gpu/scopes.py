"""The scopes of a GPU kernel. A loop adds an axis to the tile; a branch only narrows the mask."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from latebind.codegen.loops.terms import Local, Term
from latebind.codegen.schedule.gpu.tiling import TILE
from latebind.codegen.schedule.scope import Scope
from latebind.lowering.analysis.placement import Branch
from latebind.lowering.tensor_ir.expr import Expr


@dataclass(eq=False)
class Tile:
    """The lanes that run in a scope."""

    # The number of lanes along each axis, the innermost loop's first.
    axes: tuple[Term, ...] = ()
    # How many more lanes the loops inside may take.
    room: int = TILE
    # What a lane must satisfy besides the parent's mask. Each check in the scope adds to it.
    conditions: list[Term] = field(default_factory=list)
    masks: dict[tuple[Term, ...], Local] = field(default_factory=dict)
    # The integers that have been computed as positions, in the type `INDEX`.
    positions: dict[Expr, Local] = field(default_factory=dict)
    branches: dict[Branch, GpuScope] = field(default_factory=dict)


GpuScope: TypeAlias = Scope[Tile]


def enclosing(scope: GpuScope) -> list[GpuScope]:
    """This scope and those whose block it shares: out to the nearest that is no branch."""
    if scope.parent is not None and isinstance(scope.frames[0], Branch):
        return [scope, *enclosing(scope.parent)]
    return [scope]


def branch_scope(scope: GpuScope, frame: Branch, condition: Term) -> GpuScope:
    tile = scope.lanes
    if frame not in tile.branches:
        tile.branches[frame] = Scope(Tile(tile.axes, tile.room, [condition]), scope, (frame,), scope.body)
    return tile.branches[frame]

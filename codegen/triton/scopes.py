"""The nested scopes of a kernel. A loop adds an axis to the tile; a branch only narrows the mask."""

from __future__ import annotations

from dataclasses import dataclass, field

from latebind.codegen.triton.tiling import TILE
from latebind.lowering.expr import Expr, Var
from latebind.lowering.placement import Branch, Context


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    frames: Context = ()
    lines: list[str] = field(default_factory=list)
    tile: tuple[str, ...] = ()
    # How many more lanes the loops inside may take.
    room: int = TILE
    # What a lane must satisfy besides the parent's mask. A check adds to it as the scope is printed.
    conditions: list[str] = field(default_factory=list)
    masks: dict[tuple[str, ...], str] = field(default_factory=dict)
    # Names of expressions: in their own dtype, and as positions in the type `INDEX`.
    values: dict[Expr, str] = field(default_factory=dict)
    positions: dict[Expr, str] = field(default_factory=dict)
    branches: dict[Branch, Scope] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return (*self.parent.context, *self.frames) if self.parent else self.frames

    @property
    def enclosing(self) -> list[Scope]:
        """This scope and those that its lines belong to: out to the nearest that is no branch."""
        is_branch = bool(self.frames) and isinstance(self.frames[0], Branch)
        return [self, *self.parent.enclosing] if self.parent and is_branch else [self]

    def home_of(self, free: frozenset[Var]) -> Scope:
        if self.parent is None or any(frame.holds(free) for frame in self.frames):
            return self
        return self.parent.home_of(free)

    def variable(self, var: Var) -> str:
        if var in self.positions:
            return self.positions[var]
        assert self.parent is not None
        return self.parent.variable(var)

    def loop(self, frames: Context, lanes: int, axis: str) -> Scope:
        """A scope for a loop's body. An empty `axis` makes it take one step at a time."""
        return Scope(
            self, frames, tile=(axis, *self.tile) if axis else self.tile, room=max(self.room // lanes, 1)
        )

    def branch(self, frame: Branch, condition: str) -> Scope:
        if frame not in self.branches:
            self.branches[frame] = Scope(self, (frame,), self.lines, self.tile, self.room, [condition])
        return self.branches[frame]

"""Nested blocks of C++ statements, each knowing which expressions it has computed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from latebind.lowering import placement
from latebind.lowering.expr import Expr, Var
from latebind.lowering.placement import Context, Frame, Loop


@dataclass(frozen=True)
class Row:
    """An array that holds an expression for each value of a loop variable, from `first` on."""

    name: str
    var: Var
    first: str = "0"


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    context: Context = ()
    # The variable that steps a vector at a time here, and the name of the lanes that are active.
    vector: Var | None = None
    lanes: str = ""
    lines: list[str] = field(default_factory=list)
    values: dict[Expr, str] = field(default_factory=dict)
    rows: dict[Expr, Row] = field(default_factory=dict)

    def is_vector(self, expr: Expr) -> bool:
        return self.vector in expr.free

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def lookup(self, expr: Expr) -> str | None:
        for scope in self.outwards():
            if expr in scope.values:
                return scope.values[expr]
            frame = scope.context[-1] if scope.parent and scope.context != scope.parent.context else None
            if isinstance(frame, Loop) and frame.var in expr.free:
                break  # Beyond this loop, the same variable means another.
        return None

    def home_of(self, expr: Expr) -> Scope:
        depth = len(placement.home(expr.free, self.context))
        return [scope for scope in self.outwards() if len(scope.context) == depth][-1]

    def child(self, frame: Frame | None = None, vector: Var | None = None, lanes: str = "") -> Scope:
        context = self.context if frame is None else (*self.context, frame)
        shadowed = isinstance(frame, Loop) and frame.var is self.vector
        inherited = None if shadowed else self.vector
        return Scope(self, context, inherited if vector is None else vector, lanes or self.lanes)

    def add_block(self, opening: str, inner: Scope, closing: str = "}") -> None:
        self.lines += [opening, *(f"  {line}" for line in inner.lines), closing]

    @contextlib.contextmanager
    def block(self, opening: str, inner: Scope | None = None, closing: str = "}") -> Iterator[Scope]:
        """The block is added when it ends, so whatever is hoisted out of it comes first."""
        inner = inner or self.child()
        yield inner
        self.add_block(opening, inner, closing)

"""The blocks of a kernel while it is scheduled, each knowing which expressions it has computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from latebind.codegen.loops.statements import Block, Let
from latebind.codegen.loops.terms import Local, Term
from latebind.lowering.analysis.placement import Context, Loop
from latebind.lowering.tensor_ir.expr import Expr, walk
from latebind.lowering.tensor_ir.sizes import Size, Symbol

Lanes = TypeVar("Lanes")


@dataclass(eq=False)
class Scope(Generic[Lanes]):
    # What the target knows of the lanes that run here.
    lanes: Lanes
    parent: Scope[Lanes] | None = None
    # The loops or the branch that it adds to its parent's.
    frames: Context = ()
    body: Block = field(default_factory=list)
    values: dict[Expr, Local] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.context: Context = (*self.parent.context, *self.frames) if self.parent else self.frames
        self._vars = frozenset(frame.var for frame in self.frames if isinstance(frame, Loop))

    def outwards(self) -> Iterator[Scope[Lanes]]:
        scope: Scope[Lanes] | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def lookup(self, expr: Expr) -> Local | None:
        scope: Scope[Lanes] | None = self
        while scope is not None:
            known = scope.values.get(expr)
            if known is not None or not scope._vars.isdisjoint(expr.free):
                return known  # Beyond its loop, the same variable means another.
            scope = scope.parent
        return None

    def home_of(self, expr: Expr) -> Scope[Lanes]:
        """The outermost scope that `expr` can be computed in, as `placement.home` has it."""
        scope = self
        while scope.parent is not None and not any(frame.holds(expr.free) for frame in scope.frames):
            scope = scope.parent
        return scope

    def let(self, name: str, term: Term, may_inline: bool = False) -> Local:
        """A local that holds `term`, which is `term` itself if it is one."""
        if isinstance(term, Local):
            term.may_inline &= may_inline
            return term
        local = Local(name, term.dtype, term.is_vector, may_inline)
        self.body.append(Let(local, term))
        return local

    def let_unnumbered(self, name: str, term: Term) -> Local:
        local = Local(name, term.dtype, term.is_vector, is_numbered=False)
        self.body.append(Let(local, term))
        return local


def count_uses(roots: Sequence[Expr]) -> Counter[Expr]:
    return Counter([*roots, *(child for expr in walk(roots) for child in expr.children)])


def symbols_of(size: Size) -> list[Symbol]:
    """From left to right, which unlike `free_symbols` is the same order in every run."""
    return (
        [size] if isinstance(size, Symbol) else [symbol for part in size.args for symbol in symbols_of(part)]
    )

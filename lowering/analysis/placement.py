"""Where each expression of a kernel is evaluated: in the outermost loop that its variables allow.

Fusion reads this to see whether inlining would repeat work, and the printers follow it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from latebind.lowering.tensor_ir import ir, positions, sizes
from latebind.lowering.tensor_ir.expr import (
    ORIGIN,
    TRUE,
    Affine,
    Apply,
    Const,
    Division,
    Expr,
    Guard,
    Load,
    Reduce,
    Var,
    vars_of,
    walk,
)
from latebind.lowering.tensor_ir.functions import FUNCTIONS
from latebind.lowering.tensor_ir.sizes import Size


@dataclass(frozen=True)
class Loop:
    var: Var
    start: Expr
    stop: Expr

    @staticmethod
    def over(var: Var) -> Loop:
        return Loop(var, ORIGIN, positions.from_size(var.extent))

    @staticmethod
    def of(reduction: Reduce) -> Loop:
        return Loop(reduction.var, reduction.start, reduction.stop)

    @property
    def is_whole(self) -> bool:
        return self == Loop.over(self.var)

    def holds(self, free: frozenset[Var]) -> bool:
        return self.var in free


@dataclass(frozen=True)
class Branch:
    condition: Expr
    taken: bool = True

    def holds(self, free: frozenset[Var]) -> bool:
        """Whether the condition may be what makes an expression with these variables safe."""
        parts = _conjuncts(self.condition) if self.taken else [self.condition]
        return any(not part.free or part.free & free for part in parts)


def _conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.function == "and":
        return [part for side in condition.arguments for part in _conjuncts(side)]
    return [condition]


Frame: TypeAlias = Loop | Branch
Context: TypeAlias = tuple[Frame, ...]
Placements: TypeAlias = dict[Expr, list[Context]]


def home(free: frozenset[Var], context: Context) -> Context:
    """The part of `context` that an expression with these variables cannot be moved out of."""
    depth = len(context)
    while depth and not context[depth - 1].holds(free):
        depth -= 1
    return context[:depth]


def under(context: Context, condition: Expr) -> Context:
    return context if condition is TRUE else (*context, Branch(condition))


def loops_over(variables: Iterable[Var]) -> Context:
    return tuple(map(Loop.over, variables))


def _children_in(expr: Expr, context: Context) -> Iterator[tuple[Expr, Context]]:
    if isinstance(expr, Guard):
        yield expr.condition, context
        yield expr.then, (*context, Branch(expr.condition))
        yield expr.otherwise, (*context, Branch(expr.condition, False))
    elif isinstance(expr, Reduce):
        inside = (*context, Loop.of(expr))
        yield from ((expr.start, context), (expr.stop, context), (expr.where, inside))
        yield expr.body, under(inside, expr.where)
    else:
        yield from ((child, context) for child in expr.children)


def place(roots: Iterable[tuple[Expr, Context]]) -> Placements:
    found: Placements = defaultdict(list)
    pending = list(roots)[::-1]
    while pending:
        expr, context = pending.pop()
        context = home(expr.free, context)
        if context not in found[expr]:
            found[expr].append(context)
            pending.extend(_children_in(expr, context))
    return found


def place_kernel(op: ir.Kernel) -> Placements:
    context = loops_over(op.vars)
    if isinstance(op, ir.Map):
        return place(
            (body, loops_over(vars_of(r.shape))) for r, body in zip(op.results, op.bodies, strict=True)
        )
    if isinstance(op, ir.Scatter):
        return place(
            [(op.where, context), *((e, under(context, op.where)) for e in (*op.indices, op.update))]
        )
    return place((expr, context) for expr in op.expressions)


def independent_loops(context: Context) -> list[Var]:
    """The loops whose extents multiply to the context's trip count.

    A loop over part of a range, such as a segment's rows, covers that range once together with the
    loop that picks the part, which is therefore left out.
    """
    loops = [frame for frame in context if isinstance(frame, Loop)]
    pickers = frozenset().union(*(loop.start.free for loop in loops))
    return [loop.var for loop in loops if loop.var not in pickers]


def trip_count(context: Context) -> Size:
    return sizes.product(var.extent for var in independent_loops(context))


def own_cost(expr: Expr) -> int:
    """The work for one node, in simple operations. Addresses are counted as free."""
    match expr:
        case Const() | Var() | Affine():
            return 0
        case Apply(function):
            return FUNCTIONS[function].cost
        case Division():
            return 2
    return 1


def cost(roots: Sequence[Expr]) -> int:
    return sum(map(own_cost, walk(roots)))


def address(load: Load) -> Expr:
    """The position of a load in memory, once its tensor has strides."""
    assert load.value.strides is not None
    return positions.address(load.indices, load.value.strides)

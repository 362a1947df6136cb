"""Schedules loops over tiles, and the reductions that are made of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.terms import INDEX, ZERO, Accumulator, Call, Intrinsic, Local, Operation, Term
from latebind.codegen.schedule.gpu import tiling
from latebind.codegen.schedule.gpu.expressions import ExpressionScheduler
from latebind.codegen.schedule.gpu.parameters import Parameters
from latebind.codegen.schedule.gpu.scopes import GpuScope, Tile
from latebind.codegen.schedule.grouping import ReductionGroups
from latebind.codegen.schedule.scope import Scope
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Context, Loop, Placements
from latebind.lowering.tensor_ir import positions, sizes
from latebind.lowering.tensor_ir.expr import Expr, Reduce

Steps: TypeAlias = tuple[Term, Term, Term]  # start, stop and stride


def position_sum(*parts: Term) -> Term:
    nonzero = [part for part in parts if not terms.is_zero(part)]
    return Call("add", nonzero, INDEX) if len(nonzero) > 1 else nonzero[0]


def axis_of(lanes: int) -> Term | None:
    """A loop with one lane adds no axis to the tile."""
    return terms.integer(lanes) if lanes > 1 else None


class ReductionScheduler(ExpressionScheduler):
    def __init__(self, parameters: Parameters, roots: Sequence[Expr], placements: Placements) -> None:
        super().__init__(parameters, roots)
        self.groups = ReductionGroups(roots, placements, masks=True)

    @contextlib.contextmanager
    def tile_loop(
        self, scope: GpuScope, frames: Context, lanes: int, axis: Term | None, steps: Steps | None
    ) -> Iterator[tuple[GpuScope, list[Term]]]:
        """The body of a loop, and the terms that add up to each lane's step.

        With no `steps`, one tile covers the loop. It is added when it ends, after all that was hoisted.
        """
        outer = scope.lanes
        axes = (axis, *outer.axes) if axis else outer.axes
        inner = Scope(Tile(axes, max(outer.room // lanes, 1)), scope, frames)
        first = Local("step", INDEX) if steps else None
        if axis:
            yield inner, [first or ZERO, terms.LaneNumber(axis, len(outer.axes))]
        else:
            yield inner, [Intrinsic(Operation.AS_INDEX, [first or ZERO], INDEX)]
        scope.body.append(statements.TileLoop(inner.body, axis or terms.ONE, first, steps))

    @contextlib.contextmanager
    def reduction_loop(self, loop: Loop, lanes: int, scope: GpuScope) -> Iterator[GpuScope]:
        """If the range differs between the outer lanes, it takes as many steps as the longest needs."""
        self.parameters.reaches.append(loop.var.extent)
        ends = [self.position(loop.start, scope), self.position(loop.stop, scope)]
        start, stop = (end if isinstance(end, terms.Extent) else scope.let("p", end) for end in ends)
        length = positions.as_size(loop.stop - loop.start)
        if length is not None:
            count = self.narrow_size(length)
        else:
            lengths = terms.difference(stop, start)
            count = scope.let("steps", Intrinsic(Operation.LONGEST, [lengths, self.mask(scope)], INDEX))
        steps = None if sizes.at_most(loop.var.extent, lanes) else (ZERO, count, terms.integer(lanes))
        with self.tile_loop(scope, (loop,), lanes, axis_of(lanes), steps) as (inner, offsets):
            index = inner.lanes.positions[loop.var] = inner.let("k", position_sum(start, *offsets))
            inner.lanes.conditions.append(terms.predicate("lt", index, stop))
            yield inner

    def reduction(self, expr: Reduce, scope: GpuScope) -> Term:
        partners = self.groups.partners(expr, placement.home(expr.free, scope.context))
        group = [expr, *(partner for partner in partners if partner not in scope.values)]
        roots = [part for each in group for part in (each.where, each.body)]
        needed = tiling.needed_inside(roots, [expr.var])
        lanes = tiling.width(max(map(tiling.wanted_by_reduction, group)), needed, scope.lanes.room)
        with self.reduction_loop(Loop.of(expr), lanes, scope) as inner:
            totals = {
                each: accumulator("total", each.combine, each.dtype, inner.lanes.axes) for each in group
            }
            for each, total in totals.items():
                running = self.branch(each.where, inner)
                term = self.value(each.body, running)
                inner.body.append(statements.Accumulate(total, term, self.mask(running)))
            scope.body += map(statements.Start, totals.values())
        for each, total in totals.items():
            result: Term = terms.Total(total)
            if lanes > 1:
                result = terms.Fold(each.combine, result, is_vector=bool(scope.lanes.axes))
            scope.values[each] = scope.let("v", result)
        return scope.values[expr]


def accumulator(name: str, combine: str, dtype: torch.dtype, tile: tuple[Term, ...]) -> Accumulator:
    return Accumulator(name, combine, dtype, is_vector=bool(tile), tile=tile)

"""Schedules the loops of reductions, sharing loops between them and rows between their passes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.statements import Accumulate, Block, Start
from latebind.codegen.loops.terms import (
    Accumulator,
    Buffer,
    Call,
    Local,
    Memory,
    Method,
    Operation,
    Term,
    Total,
)
from latebind.codegen.schedule.cpu.compressing import operands_to_compress
from latebind.codegen.schedule.cpu.expressions import (
    CpuScope,
    ExpressionScheduler,
    Operands,
    Span,
    inside,
    varies,
)
from latebind.codegen.schedule.cpu.prefetching import (
    STREAM_DISTANCE,
    GatheredRow,
    masked_streams,
    summed_rows,
)
from latebind.codegen.schedule.cpu.vectorising import (
    SHORT_REDUCTION,
    reductions_over,
    should_vectorise,
    varying_with,
)
from latebind.codegen.schedule.grouping import Group, ReductionGroups
from latebind.codegen.schedule.nests import Nest
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Context, Loop
from latebind.lowering.tensor_ir import scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr, Guard, Reduce, Var, walk

# Up to this many terms, a plain float sum is as accurate as a cascaded one.
_SHORT_SUM = 512
# Up to this many terms, a second sum to take turns with saves less than it costs.
_FEW_TERMS = 32
# Below this cost, computing an element again beats keeping it in a row.
_WORTH_KEEPING = 10
_TILE, _COMPRESSED_TILE = 512, 1024


@dataclass(frozen=True)
class Row:
    """A buffer that holds an expression for each value of a loop variable, from `first` on."""

    buffer: Buffer
    var: Var
    first: Term = terms.ZERO


def _accumulator(reduction: Reduce, is_vector: bool, own_lanes: bool = False) -> Accumulator:
    """With `own_lanes`, the reduction's own loop steps a vector at a time."""
    is_sum, length, method = reduction.combine == "add", reduction.var.extent, Method.PLAIN
    if is_sum and own_lanes and reduction.body is scalar.lift(1):
        method = Method.COUNTING
    elif is_sum and reduction.dtype == torch.float32:
        if not sizes.at_most(length, _SHORT_SUM):
            method = Method.CASCADED
        elif own_lanes and not sizes.at_most(length, _FEW_TERMS):
            method = Method.INTERLEAVED
    return Accumulator("acc", reduction.combine, reduction.dtype, is_vector, method)


class ReductionScheduler(ExpressionScheduler):
    def __init__(self, operands: Operands, nest: Nest) -> None:
        super().__init__(operands, nest.expressions)
        self.nest, self.placements = nest, nest.placements
        self.groups = ReductionGroups(nest.expressions, self.placements, masks=False)
        self.kept = self._worth_keeping() if self.groups.contexts else set()
        self.streams = masked_streams(self.placements)
        # Rows that a thread needs, to be allocated before the threads start.
        self.scratch: list[tuple[Buffer, sizes.Size]] = []
        # The rows that each scope can read, and those that its loop is still writing.
        self._rows: dict[CpuScope, dict[Expr, Row]] = defaultdict(dict)
        self._filling: dict[CpuScope, dict[Expr, Row]] = defaultdict(dict)

    # Rows kept between passes

    def _worth_keeping(self) -> set[tuple[Context, Expr]]:
        """The costly expressions that several passes over one row need, such as softmax's exponential."""
        passes: dict[Context, list[list[Expr]]] = defaultdict(list)
        for context in self.groups.contexts:
            for group in self.groups.placed_in(context):
                if context and Loop.of(group[0]).is_whole and group[0].where is TRUE:
                    passes[(*context, Loop.of(group[0]))].append([reduction.body for reduction in group])
        nest, innermost = self.nest, placement.loops_over(self.nest.vars)
        passes[innermost].append([e for write in nest.writes_at(len(nest.vars)) for e in write.expressions])
        kept: set[tuple[Context, Expr]] = set()
        for context, bodies in passes.items():
            computed: set[Expr] = set()
            for roots in bodies:
                pending, seen = list(roots), set()
                while pending:
                    expr = pending.pop()
                    if expr in seen or context not in self.placements[expr]:
                        continue
                    seen.add(expr)
                    if expr in computed and self._cost_in(expr, context) >= _WORTH_KEEPING:
                        kept.add((context, expr))
                    elif not isinstance(expr, Reduce):
                        pending += expr.children[:1] if isinstance(expr, Guard) else expr.children
                computed |= seen
        return kept

    def _cost_in(self, expr: Expr, context: Context) -> int:
        within = [
            part for part in walk([expr]) if any(c[: len(context)] == context for c in self.placements[part])
        ]
        return sum(
            _WORTH_KEEPING if isinstance(part, Reduce) else placement.own_cost(part) for part in within
        )

    def _row_of(self, expr: Expr, scope: CpuScope) -> Row | None:
        for outer in scope.outwards() if self._rows else ():
            if (row := self._rows[outer].get(expr)) is not None:
                return row if all(outer.lookup(v) is scope.lookup(v) for v in expr.free - {row.var}) else None
        return None

    def _element(self, row: Row, scope: CpuScope, is_vector: bool) -> terms.Read:
        """A row is padded to whole vectors, so it needs no mask."""
        position = terms.difference(self.index(row.var, scope), row.first)
        return terms.Read(row.buffer, position, terms.ALL_LANES if is_vector else None)

    def _keep(self, row: Row, term: Term, scope: CpuScope) -> None:
        place = self._element(row, scope, term.is_vector)
        scope.body.append(statements.Store(row.buffer, place.position, term, place.mask))

    def compute(self, expr: Expr, scope: CpuScope) -> Term:
        if (row := self._row_of(expr, scope)) is not None:
            return self._element(row, scope, varies(expr, scope))
        term = super().compute(expr, scope)
        if (
            expr in self.streams
            and isinstance(term, terms.Read)
            and term.mask
            and not term.position.is_vector
        ):
            later = terms.Linear([(term.position, terms.ONE)], terms.integer(STREAM_DISTANCE))
            scope.body.append(statements.Prefetch(term.buffer, later, terms.ONE))
        if not self.kept or (scope.context, expr) not in self.kept:
            return term
        frame = scope.context[-1] if scope.context else None
        if isinstance(frame, Loop) and scope.lanes.var in (None, frame.var):
            term = scope.let("v", term)
            row = self._filling[scope][expr] = Row(Buffer("row", expr.dtype, True, Memory.SCRATCH), frame.var)
            self.scratch.append((row.buffer, frame.var.extent))
            self._keep(row, term, scope)
        return term

    # Reductions along rows

    def _groups_in(self, context: Context, roots: Sequence[Expr]) -> list[Group]:
        """The groups that one loop needs. Other loops over the same range have the same context."""
        groups = self.groups.placed_in(context)
        if groups and context:
            frame = context[-1]
            needed = set(reductions_over(frame.var, roots) if isinstance(frame, Loop) else walk(roots))
            groups = [[reduction for reduction in group if reduction in needed] for group in groups]
        return [group for group in groups if group]

    def reductions_of(self, scope: CpuScope, roots: Sequence[Expr]) -> None:
        """Schedules all of a scope's reductions now, so that the passes over a row come in order."""
        for group in self._groups_in(scope.context, roots):
            if pending := [r for r in group if scope.lookup(r) is None and self._row_of(r, scope) is None]:
                self._reduce_together(pending, scope)

    def reduction(self, expr: Reduce, scope: CpuScope) -> Term:
        self._reduce_together([expr], scope)
        return scope.values[expr]

    def _reduce_together(self, group: Group, scope: CpuScope) -> None:
        first = group[0]
        in_lanes = varies(first, scope)
        roots = [first.where, *(reduction.body for reduction in group)]
        own_lanes = not in_lanes and should_vectorise(first.var, roots)
        accumulators = {r: _accumulator(r, in_lanes or own_lanes, own_lanes) for r in group}
        if own_lanes and (operands := operands_to_compress(group, lambda e: bool(self._row_of(e, scope)))):
            step = self._reduce_compressed(accumulators, operands, scope)
        else:
            with self.loop(Loop.of(first), scope, own_lanes) as step:
                self.reductions_of(step, roots)
                with self.branch(first.where, step) as kept:
                    self._accumulate(
                        accumulators, kept, own_lanes or (in_lanes and varies(first.where, step))
                    )
                scope.body += map(Start, accumulators.values())
        if step in self._filling:
            self._rows[scope].update(self._filling.pop(step))
        for reduction, accumulator in accumulators.items():
            total = terms.Fold(reduction.combine, Total(accumulator)) if own_lanes else Total(accumulator)
            scope.values[reduction] = scope.let("v", total)

    def _accumulate(
        self, accumulators: Mapping[Reduce, Accumulator], scope: CpuScope, is_masked: bool
    ) -> None:
        self.reductions_of(
            scope, [e for reduction in accumulators for e in (reduction.where, reduction.body)]
        )
        for reduction, accumulator in accumulators.items():
            term = self.shaped(reduction.body, scope, accumulator.is_vector)
            scope.body.append(Accumulate(accumulator, term, scope.lanes.mask if is_masked else None))

    def _reduce_compressed(
        self, accumulators: Mapping[Reduce, Accumulator], operands: Sequence[Expr], scope: CpuScope
    ) -> CpuScope:
        """For each tile, one loop keeps the operands that pass the mask, and another computes their terms.

        Returns the scope of the first.
        """
        first = next(iter(accumulators))
        loop, tile, start, count = Loop.of(first), inside(scope), Local("tile"), Local("count")
        span = self.position(loop.start, scope), self.position(loop.stop, scope)
        room = terms.Linear(
            [(terms.Intrinsic(Operation.VECTOR_WIDTH), terms.ONE)], terms.integer(_COMPRESSED_TILE)
        )
        rows = {each: Buffer("kept", each.dtype, True, Memory.STACK, room) for each in operands}
        stop = _tile_end(tile, start, _COMPRESSED_TILE, span[1])
        tile.body += [*map(statements.Allocate, rows.values()), statements.Variable(count, terms.ZERO)]
        with self.loop(loop, tile, True, (start, stop)) as step:
            self.reductions_of(step, [first.where, *operands])
            with self.branch(first.where, step) as kept:
                for operand, row in rows.items():
                    kept.body.append(
                        statements.Compress(row, count, self.vector(operand, kept), kept.lanes.mask)
                    )
                added = terms.Intrinsic(Operation.COUNT_LANES, [kept.lanes.mask])
                kept.body.append(statements.Assign(count, Call("add", [count, added], torch.int64)))
        with self.loop(loop, tile, True, (terms.ZERO, count)) as later:
            dense = inside(later, placement.Branch(first.where))
            for operand, row in rows.items():
                dense.values[operand] = dense.let(
                    "v", terms.Read(row, later.values[loop.var], later.lanes.mask)
                )
            self._accumulate(accumulators, dense, is_masked=True)
            later.body += dense.body
        scope.body += map(Start, accumulators.values())
        scope.body.append(statements.SerialLoop(tile.body, start, *span, step=_COMPRESSED_TILE))
        return step

    # Reductions down columns. Rather than walk each vector of columns down all the rows, these take
    # a row at a time into an array of accumulators: memory streams, and per-row work is done once.

    def _column_groups(self, columns: Var, scope: CpuScope) -> list[Group]:
        groups = self._groups_in((*scope.context, Loop.over(columns)), self.nest.expressions)
        if any(columns in group[0].where.free for group in groups):
            return []
        return [] if all(sizes.at_most(group[0].var.extent, SHORT_REDUCTION) for group in groups) else groups

    @contextlib.contextmanager
    def column_tiles(self, columns: Var, scope: CpuScope, span: Span) -> Iterator[tuple[CpuScope, Span]]:
        """Computes the reductions for a tile of columns, and yields the scope and span that can use them."""
        groups, width = self._column_groups(columns, scope), sizes.static(columns.extent)
        if not groups or (width is not None and width <= _TILE):
            for group in groups:
                self._reduce_columns(group, columns, scope, span, width or 1)
            yield scope, span
            return
        tile, first = inside(scope), Local("tile")
        last = _tile_end(tile, first, _TILE, span[1])
        for group in groups:
            self._reduce_columns(group, columns, tile, (first, last), _TILE)
        yield tile, (first, last)
        scope.body.append(statements.SerialLoop(tile.body, first, *span, step=_TILE))

    def _reduce_columns(self, group: Group, columns: Var, scope: CpuScope, span: Span, width: int) -> None:
        first = group[0]
        invariant = _outermost_without(first.var, [reduction.body for reduction in group], columns)
        ready = [
            e
            for e in invariant
            if e not in self._rows[scope] and placement.cost([e]) > 2 and self._is_unguarded(e, scope)
        ]
        self._fill_rows(dict.fromkeys(ready), columns, scope, span, width)
        accumulators = {reduction: _accumulator(reduction, is_vector=True) for reduction in group}
        for accumulator in accumulators.values():
            accumulator.columns = width
            scope.body.append(Start(accumulator, columns=span))
        with self.loop(Loop.of(first), scope, False) as row, self.branch(first.where, row) as kept:
            ahead = Local("ahead", is_numbered=False)
            if prefetches := self.prefetches(summed_rows(group, self.placements), first.var, ahead, scope):
                last = self.size(first.var.extent - 1)
                kept.body += [look_ahead(ahead, row.values[first.var], last), *prefetches]
            with self.loop(Loop.over(columns), kept, True, span) as step:
                for reduction, accumulator in accumulators.items():
                    term = self.vector(reduction.body, step)
                    step.body.append(Accumulate(accumulator, term, column=step.values[columns]))
            kept.body += map(statements.EndRow, accumulators.values())
        self._fill_rows(accumulators, columns, scope, span, width)

    def prefetches(self, rows: Sequence[GatheredRow], var: Var, ahead: Local, scope: CpuScope) -> Block:
        """Statements for a loop over `var`, in `scope`, that ask for the rows of its step `ahead`."""
        later = inside(scope, Loop.over(var))
        later.values[var] = ahead
        for row in rows:
            start = self.position(row.start, later)
            later.body.append(statements.Prefetch(self.buffer(row.value), start, self.size(row.length)))
        return later.body

    def _is_unguarded(self, expr: Expr, scope: CpuScope) -> bool:
        return any(len(context) == len(scope.context) + 1 for context in self.placements[expr])

    def _fill_rows(
        self, sources: Mapping[Any, Accumulator | None], columns: Var, scope: CpuScope, span: Span, width: int
    ) -> None:
        """Keeps expressions, or the totals of their accumulators, in rows over a tile's columns."""
        if not sources:
            return
        length = terms.integer(width)
        rows = {e: Row(Buffer("row", e.dtype, True, Memory.STACK, length), columns, span[0]) for e in sources}
        scope.body += [statements.Allocate(row.buffer) for row in rows.values()]
        with self.loop(Loop.over(columns), scope, True, span) as step:
            for expr, accumulator in sources.items():
                term = Total(accumulator, step.values[columns]) if accumulator else self.vector(expr, step)
                self._keep(rows[expr], term, step)
        self._rows[scope].update(rows)


def _tile_end(tile: CpuScope, start: Local, length: int, stop: Term) -> Local:
    whole = terms.Linear([(start, terms.ONE)], terms.integer(length))
    return tile.let("tile_end", Call("lesser", [stop, whole], torch.int64))


def look_ahead(ahead: Local, index: Local, last: Term) -> statements.Let:
    """Defines `ahead` as a step some way after `index`, but not after `last`."""
    later = Call("add", [index, terms.Intrinsic(terms.Operation.PREFETCH_DISTANCE)], torch.int64)
    return statements.Let(ahead, Call("lesser", [later, last], torch.int64))


def _outermost_without(var: Var, roots: Sequence[Expr], columns: Var) -> list[Expr]:
    """The largest subexpressions that vary with the columns but not with `var`."""
    parts = varying_with(columns, roots, lambda expr: var not in expr.free or isinstance(expr, Reduce))
    return [expr for expr in parts if var not in expr.free]

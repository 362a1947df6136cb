"""Schedules a loop nest as a kernel: shared among threads, and vectorised where that pays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

import torch

from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.host import Argument
from latebind.codegen.loops.statements import Block, Kernel, Partition
from latebind.codegen.loops.terms import ONE, ZERO, Accumulator, Buffer, Local, Term
from latebind.codegen.schedule.cpu.expressions import CpuScope, Span, Vector, inside, varies
from latebind.codegen.schedule.cpu.parameters import Parameters
from latebind.codegen.schedule.cpu.prefetching import gathered_rows
from latebind.codegen.schedule.cpu.reductions import ReductionScheduler, look_ahead
from latebind.codegen.schedule.cpu.vectorising import reductions_over, should_vectorise
from latebind.codegen.schedule.nests import Nest, Write
from latebind.codegen.schedule.scope import Scope
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.tensor_ir import dtypes, ir, positions, sizes
from latebind.lowering.tensor_ir.expr import Expr, Reduce, Var, loads, walk
from latebind.lowering.tensor_ir.values import Value

# A scatter of rows at least this wide is worth every thread reading all of its indices.
_WIDE_ROW = 16
# With fewer rows than this, threads could get uneven shares of them.
_MANY_ROWS = 64
# A row no longer than this is not worth sharing between two threads.
_SHORT_ROW = 1024


def loops_over_rows(nest: Nest, rows: Value) -> bool:
    """Whether the nest reads a filter's rows only in step with its outermost loop."""
    if not nest.vars or nest.vars[0].extent != rows.numel or isinstance(nest.op, ir.Filter | ir.Scan):
        return False
    shadowed = any(isinstance(expr, Reduce) and expr.var is nest.vars[0] for expr in walk(nest.expressions))
    return not shadowed and all(
        load.indices[0] is nest.vars[0] for load in loads(nest.expressions) if load.value is rows
    )


def schedule_kernel(kind: str, nest: Nest, kept_rows: Value | None) -> tuple[Kernel, list[Argument]]:
    """The kernel and its arguments. `kept_rows` is a filter's result that it loops over, from the bits."""
    parameters = Parameters(nest.op.tensors, nest.op.result if isinstance(nest.op, ir.Filter) else kept_rows)
    body = _KernelScheduler(parameters, nest, kept_rows is not None).body()
    arguments = parameters.arguments()
    return Kernel(kind, list(arguments), body), list(arguments.values())


def _vector_var(nest: Nest) -> Var | None:
    candidates = nest.vars[:-1] if isinstance(nest.op, ir.Scan) else nest.vars
    if not candidates or candidates[-1] in nest.ordered:
        return None
    var, writes = candidates[-1], nest.writes_at(len(nest.vars))
    if isinstance(nest.op, ir.Scan) and any(positions.stride_along(w.address, var) != 1 for w in writes):
        return None
    roots = [expr for write in writes for expr in write.expressions]
    # A filter stores a vector's bits at once, but must merge a single bit into its word.
    marks = isinstance(nest.op, ir.Filter) and not reductions_over(var, roots)
    return var if marks or should_vectorise(var, roots, [write.address for write in writes]) else None


def _unnumbered(name: str) -> Local:
    return Local(name, is_numbered=False)


class _KernelScheduler(ReductionScheduler):
    running: Accumulator  # of a scan

    def __init__(self, parameters: Parameters, nest: Nest, over_kept_rows: bool) -> None:
        super().__init__(parameters, nest)
        self.parameters, self.over_kept_rows = parameters, over_kept_rows
        self.vector_var = _vector_var(nest)

    def body(self) -> Block:
        nest, root = self.nest, Scope(Vector())
        if not nest.vars:
            self.loops_from(0, root)
            return [*map(statements.Allocate, self.scratch_rows()), *root.body]
        begin, end = _unnumbered("begin"), _unnumbered("end")
        partition = self.outer_loops(root, (begin, end))
        exits = self.exit_if_empty()
        is_serial = nest.vars[0] in nest.ordered and not self.shares_rows()
        work = None if is_serial else self.size(nest.work())
        return [*exits, statements.ParallelLoop(root.body, begin, end, partition, work, self.scratch_rows())]

    def exit_if_empty(self) -> Block:
        nest = self.nest
        # A map with results in its outer loops has work to do even when an inner loop is empty.
        outer = nest.vars[: min(map(nest.depth_of, nest.writes))]
        extents = [self.size(var.extent) for var in outer[1:] if not sizes.at_most(1, var.extent)]
        if not extents or isinstance(nest.op, ir.Filter):  # A filter must still count.
            return []
        return [statements.ReturnIf([terms.predicate("eq", extent, ZERO) for extent in extents])]

    def scratch_rows(self) -> list[Buffer]:
        for buffer, length in self.scratch:
            buffer.length = self.size(length)
        return [buffer for buffer, _ in self.scratch]

    # Sharing among threads

    def shares_rows(self) -> bool:
        """Whether each thread takes the updates of a scatter that fall in its own rows of the result."""
        nest = self.nest
        # Every thread would repeat a reduction that finds the row, or that is outside the loops.
        if nest.row is None or reductions_over(nest.vars[0], [nest.row[0]]) or self.groups.placed_in(()):
            return False
        return sizes.estimate(sizes.product(var.extent for var in nest.vars[1:])) >= _WIDE_ROW

    def segment_offsets(self) -> Value | None:
        """The offsets of the segments that the outermost loop runs over, if it does."""
        first = self.nest.vars[0]
        if first in self.nest.ordered or self.over_kept_rows or not self.groups.contexts:
            return None
        starts = loads(expr.start for expr in walk(self.nest.expressions) if isinstance(expr, Reduce))
        return next(
            (s.value for s in starts if s.indices == (first,) and s.value.numel == first.extent + 1), None
        )

    def splits_rows(self, by_segments: bool) -> bool:
        """Whether a thread may start or stop in the middle of the second loop."""
        nest = self.nest
        if len(nest.vars) < 2:
            return False
        if isinstance(nest.op, ir.Filter):  # Its threads take whole blocks of bits, wherever rows end.
            return True
        if self.over_kept_rows or nest.ordered & set(nest.vars[:2]):
            return False
        has_own_work = self.groups.placed_in(placement.loops_over(nest.vars[:1]))
        if has_own_work or any(nest.depth_of(write) <= 1 for write in nest.writes):
            return False
        if by_segments:
            return True
        has_short_rows = len(nest.vars) == 2 and sizes.at_most(nest.vars[1].extent, _SHORT_ROW)
        return not (has_short_rows or sizes.at_most(_MANY_ROWS, nest.vars[0].extent))

    def outer_loops(self, root: CpuScope, piece: Span) -> Partition:
        """Schedules the loops for a thread's piece, and returns how the pieces are cut."""
        nest, first = self.nest, self.nest.vars[0]
        count = self.size(first.extent)
        if nest.row is not None and self.shares_rows():
            with self.kept_runs(root, (ZERO, count)) as (scope, span):
                self.owned_steps(nest.row[0], scope, span, piece)
            # With no rows, every index is out of bounds, and one thread must run to say so.
            return statements.Shares(self.size(sizes.maximum(nest.row[1], 1)))
        offsets = self.segment_offsets()
        shared = nest.vars[: 2 if self.splits_rows(offsets is not None) else 1]
        width = self.size(shared[1].extent) if len(shared) == 2 else ONE
        if len(shared) == 2:
            self.split_rows(root, piece, width)
        else:
            with self.kept_runs(root, piece) as (scope, span):
                self.loops_from(0, scope, span)
        if isinstance(nest.op, ir.Filter):
            return statements.SelectionBlocks(self.parameters.selection)
        if offsets is not None:
            return statements.Segments(self.buffer(offsets), count, width)
        alignment = terms.Intrinsic(terms.Operation.VECTOR_WIDTH) if shared[-1] is self.vector_var else ONE
        return statements.Pieces(self.size(sizes.product(var.extent for var in shared)), alignment)

    def split_rows(self, scope: CpuScope, span: Span, width: Term) -> None:
        self.reductions_of(scope, self.nest.expressions)
        var, first, last = self.nest.vars[0], _unnumbered("first"), _unnumbered("last")
        row = inside(scope, Loop.over(var))
        index = row.values[var] = Local("i")
        self.loops_from(1, row, (first, last))
        scope.body.append(statements.RowLoop(row.body, index, first, last, *span, width))

    @contextlib.contextmanager
    def kept_runs(self, scope: CpuScope, span: Span) -> Iterator[tuple[CpuScope, Span]]:
        if not self.over_kept_rows:
            yield scope, span
            return
        run, first, last = inside(scope), _unnumbered("first"), _unnumbered("last")
        yield run, (first, last)
        rows, selection = self.parameters.rows, self.parameters.selection
        scope.body.append(statements.KeptRowsLoop(run.body, first, last, rows, selection, *span))

    def owned_steps(self, row: Expr, scope: CpuScope, span: Span, owned: Span) -> None:
        var, index, ahead = self.nest.vars[0], Local("i"), _unnumbered("ahead")
        finding, step = inside(scope, Loop.over(var)), inside(scope, Loop.over(var))
        finding.values[var] = step.values[var] = index
        finding.body.append(statements.Yield(self.value(row, finding)))
        step.body += self.outer_prefetches(ahead, scope)
        self.loops_from(1, step)
        scope.body.append(statements.OwnedLoop(step.body, index, ahead, *span, owned, finding.body))

    def outer_prefetches(self, ahead: Local, scope: CpuScope) -> Block:
        return self.prefetches(gathered_rows(self.nest, self.placements), self.nest.vars[0], ahead, scope)

    # Loops and writes

    def loops_from(self, level: int, scope: CpuScope, span: Span | None = None) -> None:
        nest = self.nest
        self.reductions_of(scope, nest.expressions)
        for where, group in itertools.groupby(nest.writes_at(level), key=lambda write: write.where):
            writes = list(group)
            with self.branch(where, scope) as inner:
                self.share_branches([write.value for write in writes], inner)
                for write in writes:
                    self.write(write, inner)
        if level == len(nest.vars):
            return
        var = nest.vars[level]
        span = span or (ZERO, self.size(var.extent))
        if isinstance(nest.op, ir.Scan) and var is nest.vars[-1]:
            dtype, is_vector = nest.writes[0].value.dtype, self.vector_var is not None
            self.running = Accumulator("running", nest.op.combine, dtype, is_vector, is_numbered=False)
            scope.body.append(statements.Start(self.running))
        if var is self.vector_var:
            with (
                self.column_tiles(var, scope, span) as (tile, columns),
                self.loop(Loop.over(var), tile, True, columns) as step,
            ):
                self.loops_from(level + 1, step)
            return
        with self.loop(Loop.over(var), scope, False, span) as step:
            ahead = _unnumbered("ahead")
            if level == 0 and (prefetches := self.outer_prefetches(ahead, scope)):
                last = terms.Linear([(span[1], ONE)], terms.integer(-1))
                step.body += [look_ahead(ahead, step.values[var], last), *prefetches]
            self.loops_from(level + 1, step)

    def write(self, write: Write, scope: CpuScope) -> None:
        op, is_vector = self.nest.op, varies(write.address, scope)
        term = self.shaped(write.value, scope, is_vector)
        if isinstance(op, ir.Filter):
            keep = terms.predicate("and", scope.lanes.mask, term) if is_vector else term
            is_aligned = not is_vector or len(self.nest.vars) == 1
            position = self.position(write.address, scope)
            scope.body.append(statements.Mark(self.parameters.selection, position, keep, is_aligned))
            return
        if combine := write.combine:
            if write.value.dtype == torch.bool:
                combine = "maximum" if terms.acts_as_or(combine) else "minimum"
            term = terms.Call(combine, [self.read(write.target, write.address, scope), term], term.dtype)
        if isinstance(op, ir.Scan):
            scope.body.append(statements.Accumulate(self.running, term))
            term = terms.Cast(terms.Total(self.running), dtypes.computed(write.target.dtype))
        self.store(write.target, write.address, term, scope)

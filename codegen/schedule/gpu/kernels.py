"""Schedules a loop nest as the body of a GPU kernel.

No kernel depends on the order of its blocks. A filter or a long scan is cut into parts: one launch
totals each part, and the next starts each part from the totals before it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from latebind.codegen.loops import statements, terms
from latebind.codegen.loops.statements import BLOCK, PART_LENGTH, Accumulate, Block, Start, Store
from latebind.codegen.loops.terms import (
    INDEX,
    ONE,
    ZERO,
    Accumulator,
    Call,
    Cast,
    Fold,
    Intrinsic,
    Local,
    Operation,
    Term,
    Total,
)
from latebind.codegen.schedule.gpu import tiling
from latebind.codegen.schedule.gpu.parameters import Host, Parameters
from latebind.codegen.schedule.gpu.reductions import (
    ReductionScheduler,
    Steps,
    accumulator,
    axis_of,
    position_sum,
)
from latebind.codegen.schedule.gpu.scopes import GpuScope
from latebind.codegen.schedule.gpu.tiling import TILE, Group
from latebind.codegen.schedule.nests import Nest, Write
from latebind.lowering.analysis import placement
from latebind.lowering.analysis.accesses import with_addresses
from latebind.lowering.tensor_ir import dtypes, ir, sizes
from latebind.lowering.tensor_ir.expr import Expr, Index, Load, Reduce, Require, Var, walk
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Storage

# The host cuts a scan or a filter into no more parts than one tile has lanes.
_PARTS = TILE
_VECTOR = 8  # elements of half precision in the widest load


@dataclass(frozen=True)
class KernelBody:
    parameters: Parameters
    statements: Block
    block: int = 1
    # It is launched with a lane for each row. Blocks along the grid's second axis share the columns.
    rows: Size = sizes.ONE
    columns: Size | None = None


@dataclass(frozen=True)
class Posting:
    """Puts a number on the board: an integer as it is, a float as its bits."""

    value: Expr
    slot: int
    symbol: sizes.Symbol | None = None


def schedule_scalars(host: Host, steps: Sequence[Posting | ir.Check]) -> KernelBody:
    """One kernel for the definitions and checks that the host cannot evaluate itself."""
    scheduler = ReductionScheduler(Parameters(host), [], {})
    root = scheduler.root
    for step in steps:
        if isinstance(step, ir.Check):
            holds, *shown = (scheduler.value(with_addresses(e), root) for e in (step.condition, *step.shown))
            scheduler.require(holds, step.failure, shown, root)
            continue
        number = scheduler.named(with_addresses(step.value), root)
        if step.symbol is not None:
            scheduler.symbols[step.symbol] = number
        stored: Term = number
        if step.value.dtype.is_floating_point:
            stored = Intrinsic(Operation.BITCAST, [Cast(number, torch.float64)], torch.int64)
        board, slot = scheduler.parameters.board(), scheduler.slot(step.slot)
        root.body.append(Store(board, slot, stored, scheduler.mask(root)))
    return KernelBody(scheduler.parameters, root.body)


def scan_accumulator(op: ir.Scan) -> torch.dtype:
    """Sums run in double precision, so that where the parts are cut barely shows."""
    dtype = op.body.dtype
    return torch.float64 if dtype == torch.float32 and op.combine == "add" else dtype


def _block_number(axis: int = 0) -> Term:
    return Intrinsic(Operation.BLOCK_NUMBER, [terms.integer(axis)], torch.int32)


def _times(first: Term, second: Term) -> Term:
    return Call("mul", [first, second], first.dtype)


def _as_type(term: Term, dtype: torch.dtype) -> Term:
    return term if term.dtype == dtype else Cast(term, dtype)


class KernelScheduler(ReductionScheduler):
    """Each of the public methods gives a whole kernel, and only one of them may be called."""

    def __init__(self, host: Host, nest: Nest) -> None:
        super().__init__(Parameters(host, nest.op.tensors), nest.expressions, nest.placements)
        self.nest = nest
        self.columns: Size | None = None

    # Maps and scatters

    def elementwise(self) -> KernelBody:
        groups = tiling.groups_of(self.nest, self.nest.vars)
        if not groups:
            self._writes(0, self.root)
            return KernelBody(self.parameters, self.root.body)
        block, rows = self._lanes(groups, TILE, self.root), tiling.length_of(groups[0])
        if len(groups) == 2 and tiling.checked_depth(self.nest) and not self.nest.writes_at(0):
            return self._checked_rows(*groups)
        has_totals = any(self.nest.depth_of(write) == 0 for write in self.nest.writes)
        if has_totals:
            self._writes(0, self.root)
        if self._streams(groups):
            self._whole_blocks_apart(groups[0], block)
        else:
            with self._rows(groups[0], block) as scope:
                self._loops(groups[1:], len(groups[0]), scope)
        rows = sizes.maximum(rows, 1) if has_totals else rows
        return KernelBody(self.parameters, self.root.body, block, rows, self.columns)

    def _checked_rows(self, rows: Group, columns: Group) -> KernelBody:
        """Tests the condition and checks the indices once for each row."""
        lanes = tiling.lanes_for(tiling.length_of(columns), tiling.UNKNOWN_CHECKED_WIDTH)
        height = max(tiling.CHECKED_ROWS, tiling.LEAST_TILE // lanes)
        block = min(tiling.lanes_for(tiling.length_of(rows), height), height, TILE // lanes)
        with self._rows(rows, block) as scope:
            steps = self._steps(tiling.length_of(columns), lanes, scope)
            kept = self.branch(
                self.nest.writes[0].where, scope
            )  # Only a scatter has one, and it has one write.
            frames = placement.loops_over(columns)
            with self.tile_loop(kept, frames, lanes, axis_of(lanes), steps) as (inner, offsets):
                self._enter(columns, position_sum(*offsets), inner)
                for write in self.nest.writes_at(len(self.nest.vars)):
                    self._write(write, inner)
            self._writes(len(rows), scope)
        return KernelBody(self.parameters, self.root.body, block, tiling.length_of(rows), self.columns)

    def _streams(self, groups: Sequence[Group]) -> bool:
        """Whether it is a plain map along one loop, whose length may end inside a vector."""
        if len(self.nest.vars) != 1 or not isinstance(self.nest.op, ir.Map):
            return False
        if any(isinstance(each, Reduce | Index | Require) for each in walk(self.nest.expressions)):
            return False
        return sizes.exact_quotient(tiling.length_of(groups[0]), sizes.size(_VECTOR)) is None

    def _whole_blocks_apart(self, group: Group, block: int) -> None:
        """Triton moves whole vectors only where no mask can divide one, so full blocks have none."""
        first_row, length = self._first_row(group), self.narrow_size(tiling.length_of(group))
        sides = []
        for is_whole in (True, False):
            with self.tile_loop(self.root, placement.loops_over(group), block, BLOCK, None) as (
                scope,
                offsets,
            ):
                self._enter(group, position_sum(first_row, *offsets), scope)
                if is_whole:
                    scope.lanes.conditions.clear()
                self._writes(len(group), scope)
            sides.append([self.root.body.pop()])
        self.root.body.append(
            statements.If(terms.predicate("le", position_sum(first_row, BLOCK), length), *sides)
        )

    def _lanes(self, groups: Sequence[Group], unknown: int, scope: GpuScope) -> int:
        """The width of the first group's loop, which leaves room for those inside it."""

        def needed(groups: Sequence[Group]) -> int:
            own = tiling.needed_inside(self.nest.expressions, groups[0])
            return max(own, tiling.wanted_by_group(groups[1]) * needed(groups[1:])) if groups[1:] else own

        wanted = tiling.lanes_for(tiling.length_of(groups[0]), unknown)
        return tiling.width(wanted, needed(groups), scope.lanes.room)

    @contextlib.contextmanager
    def _rows(self, group: Group, block: int) -> Iterator[GpuScope]:
        """The loop that the grid runs."""
        first_row = self._first_row(group)
        with self.tile_loop(self.root, placement.loops_over(group), block, BLOCK, None) as (scope, offsets):
            self._enter(group, position_sum(first_row, *offsets), scope)
            yield scope

    def _first_row(self, group: Group) -> Local:
        """The grid is launched for a bound, and the blocks beyond the size exit."""
        root, length = self.root, tiling.length_of(group)
        first_row = root.let_unnumbered("first_row", _times(Cast(_block_number(), INDEX), BLOCK))
        if not length.free_symbols.isdisjoint(self.parameters.host.slots):
            is_beyond = terms.predicate("le", self.narrow_size(length), first_row)
            root.body.append(statements.ReturnIf([is_beyond]))
        return first_row

    def _enter(self, group: Group, flat: Term, scope: GpuScope) -> None:
        """Gives the variables of a group their values, from the flat position of each lane."""
        length, tile = tiling.length_of(group), scope.lanes
        self.parameters.reaches.append(length)
        rest = scope.let("i" if len(group) == 1 else "flat", flat)
        tile.conditions.append(terms.predicate("lt", rest, self.narrow_size(length)))
        for var in reversed(group[1:]):
            extent = self.narrow_size(sizes.maximum(var.extent, 1))
            tile.positions[var] = scope.let("i", Call("modulo", [rest, extent], INDEX))
            rest = scope.let("i" if var is group[1] else "flat", Call("quotient", [rest, extent], INDEX))
        tile.positions[group[0]] = rest

    def _loops(self, groups: Sequence[Group], depth: int, scope: GpuScope) -> None:
        if groups:
            group, frames = groups[0], placement.loops_over(groups[0])
            lanes = self._lanes(groups, tiling.wanted_by_group(group), scope)
            steps = self._steps(tiling.length_of(group), lanes, scope)
            with self.tile_loop(scope, frames, lanes, axis_of(lanes), steps) as (inner, offsets):
                self._enter(group, position_sum(*offsets), inner)
                self._loops(groups[1:], depth + len(group), inner)
        self._writes(depth, scope)

    def _steps(self, length: Size, lanes: int, scope: GpuScope) -> Steps | None:
        """The blocks along the grid's second axis take turns in the loop just inside the rows'."""
        if sizes.at_most(length, lanes):
            return None
        stop, width = self.narrow_size(length), terms.integer(lanes)
        if scope.parent is not self.root:
            return ZERO, stop, width
        self.columns = length
        blocks = Intrinsic(Operation.BLOCK_COUNT, [ONE], torch.int32)
        return _times(_block_number(1), width), stop, _times(blocks, width)

    def _writes(self, depth: int, scope: GpuScope) -> None:
        for write in self.nest.writes_at(depth):
            self._write(write, self.branch(write.where, scope))

    def _write(self, write: Write, scope: GpuScope) -> None:
        term, atomic = self.value(write.value, scope), write.combine if self.nest.ordered else None
        if write.combine and not atomic:
            term = terms.combined(
                write.combine, self.value(Load(write.target, (write.address,)), scope), term
            )
        self._store(write, term, scope, atomic)

    def _store(self, write: Write, term: Term, scope: GpuScope, atomic: str | None = None) -> None:
        buffer, position = self.place(write.target, write.address, scope)
        scope.body.append(Store(buffer, position, term, self.mask(scope), atomic=atomic))

    # Parts

    @contextlib.contextmanager
    def _own_part(self, var: Var, block: int) -> Iterator[tuple[GpuScope, Local]]:
        """The loop over this block's part of the only variable, and where that part ends."""
        root, extent, length = self.root, self.narrow_size(var.extent), Cast(PART_LENGTH, INDEX)
        self.parameters.reaches.append(var.extent)
        start = root.let_unnumbered("start", _times(Cast(_block_number(), INDEX), length))
        stop = root.let_unnumbered("stop", Call("lesser", [position_sum(start, length), extent], INDEX))
        frames = placement.loops_over([var])
        with self.tile_loop(root, frames, block, BLOCK, (start, stop, BLOCK)) as (scope, offsets):
            index = scope.lanes.positions[var] = scope.let("i", position_sum(*offsets))
            scope.lanes.conditions.append(terms.predicate("lt", index, stop))
            yield scope, stop

    def marks(self, marks: Storage, tallies: Storage) -> KernelBody:
        """Stores a filter's predicate, and each part's count and end."""
        root, (var,) = self.root, self.nest.vars
        block = self._lanes([(var,)], TILE, root)
        kept = accumulator("kept", "add", torch.int64, (BLOCK,))
        root.body.append(Start(kept))
        with self._own_part(var, block) as (scope, stop):
            keep, mask = self.named(self.nest.writes[0].value, scope), self.mask(scope)
            buffer = self.parameters.scratch("marks", marks, is_written=True)
            scope.body.append(Store(buffer, scope.lanes.positions[var], keep, mask))
            scope.body.append(Accumulate(kept, Cast(terms.predicate("and", mask, keep), torch.int64)))
        buffer = self.parameters.scratch("tallies", tallies, is_written=True)
        tally = _times(terms.integer(2), _block_number())
        root.body.append(Store(buffer, tally, Fold("add", Total(kept))))
        root.body.append(Store(buffer, position_sum(tally, ONE), stop))
        return KernelBody(self.parameters, root.body, block, var.extent)

    # Scans

    def _running(self, name: str, tile: tuple[Term, ...]) -> Accumulator:
        assert isinstance(self.nest.op, ir.Scan)
        return accumulator(name, self.nest.op.combine, scan_accumulator(self.nest.op), tile)

    def _terms(self, running: Accumulator, scope: GpuScope) -> Local:
        """The scan's terms, with the identity in the lanes that do not run."""
        term = _as_type(self.value(self.nest.writes[0].value, scope), running.dtype)
        return scope.let("terms", terms.select(self.mask(scope), term, running.identity))

    def _scan_step(self, carry: Accumulator, scope: GpuScope, has_axis: bool = True) -> None:
        write, step = self.nest.writes[0], self._terms(carry, scope)
        prefix = terms.Prefix(carry.combine, step) if has_axis else step
        result = terms.combined(carry.combine, Total(carry), prefix)
        self._store(write, _as_type(result, dtypes.computed(write.target.dtype)), scope)
        scope.body.append(Accumulate(carry, Fold(carry.combine, step, carry.is_vector) if has_axis else step))

    def scan_rows(self) -> KernelBody:
        """Each lane of the grid scans one row."""
        *rows, along = self.nest.vars
        groups = [tuple(rows), (along,)]
        block = self._lanes(groups, TILE, self.root)
        with self._rows(groups[0], block) as scope:
            lanes = self._lanes(groups[1:], tiling.wanted_by_group(groups[1]), scope)
            carry = self._running("carry", scope.lanes.axes)
            scope.body.append(Start(carry))
            with self.reduction_loop(placement.Loop.over(along), lanes, scope) as inner:
                self._scan_step(carry, inner, has_axis=lanes > 1)
        return KernelBody(self.parameters, self.root.body, block, tiling.length_of(groups[0]))

    def part_totals(self, totals: Storage) -> KernelBody:
        """Stores the total of each part of a scan."""
        root, (var,), total = self.root, self.nest.vars, self._running("total", (BLOCK,))
        block = self._lanes([(var,)], TILE, root)
        root.body.append(Start(total))
        with self._own_part(var, block) as (scope, _):
            scope.body.append(Accumulate(total, self._terms(total, scope)))
        buffer = self.parameters.scratch("totals", totals, is_written=True)
        root.body.append(Store(buffer, _block_number(), Fold(total.combine, Total(total)), self.mask(root)))
        return KernelBody(self.parameters, root.body, block, var.extent)

    def scan_parts(self, totals: Storage) -> KernelBody:
        """Scans each part, starting from the totals of those before it."""
        root, (var,), carry = self.root, self.nest.vars, self._running("carry", ())
        block = self._lanes([(var,)], TILE, root)
        parts = root.let_unnumbered("parts", terms.LaneNumber(terms.integer(_PARTS), dtype=torch.int32))
        is_before = root.let_unnumbered("is_before", terms.predicate("lt", parts, _block_number()))
        stored = terms.Read(self.parameters.scratch("totals", totals, is_written=False), parts, is_before)
        before = root.let_unnumbered("before", terms.select(is_before, stored, carry.identity))
        root.body.append(Start(carry, Fold(carry.combine, before)))
        with self._own_part(var, block) as (scope, _):
            self._scan_step(carry, scope)
        return KernelBody(self.parameters, root.body, block, var.extent)

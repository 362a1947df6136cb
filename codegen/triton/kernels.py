"""Prints a loop nest as the body of a Triton kernel.

No kernel depends on the order of its blocks. A filter or a long scan is cut into parts: one launch
totals each part, and the next starts each part from the totals before it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from latebind.codegen.schedule.nests import Nest, Write
from latebind.codegen.triton import syntax, tiling
from latebind.codegen.triton.expressions import converted
from latebind.codegen.triton.loops import LoopPrinter, combined, folded, identity
from latebind.codegen.triton.parameters import Host, Parameters
from latebind.codegen.triton.scopes import Scope
from latebind.codegen.triton.tiling import TILE, Group
from latebind.lowering import dtypes, ir, placement, sizes
from latebind.lowering.expr import Expr, Load, Var
from latebind.lowering.passes.reductions import with_addresses
from latebind.lowering.sizes import Size

# The host cuts a scan or a filter into no more parts than one tile has lanes.
_PARTS = TILE
_SCANS = {"add": "tl.cumsum({}, 0)", "mul": "tl.cumprod({}, 0)"}


@dataclass(frozen=True)
class KernelBody:
    parameters: Parameters
    lines: list[str]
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


def print_scalars(host: Host, steps: Sequence[Posting | ir.Check]) -> KernelBody:
    """One kernel for the definitions and checks that the host cannot evaluate itself."""
    printer = LoopPrinter(Parameters(host), [], {})
    root = printer.root
    for step in steps:
        if isinstance(step, ir.Check):
            holds, *shown = (printer.value(with_addresses(e), root) for e in (step.condition, *step.shown))
            printer.require(holds, step.failure, shown, root)
            continue
        text = printer.named(with_addresses(step.value), root)
        if step.symbol is not None:
            printer.symbols[step.symbol] = text
        if step.value.dtype.is_floating_point:
            text = f"{text}.to(tl.float64).to(tl.int64, bitcast=True)"
        root.lines.append(f"store({printer.slot(step.slot)}, {text}, {printer.mask(root)})")
    return KernelBody(printer.parameters, root.lines)


def scan_accumulator(op: ir.Scan) -> torch.dtype:
    """Sums run in double precision, so that where the parts are cut barely shows."""
    dtype = op.body.dtype
    return torch.float64 if dtype == torch.float32 and op.combine == "add" else dtype


class KernelPrinter(LoopPrinter):
    """Each of the public methods prints a whole kernel."""

    def __init__(self, host: Host, nest: Nest) -> None:
        super().__init__(Parameters(host, nest.op.tensors), nest.expressions, nest.placements)
        self.nest = nest
        self.columns: Size | None = None

    # Maps and scatters

    def elementwise(self) -> KernelBody:
        groups = tiling.groups_of(self.nest, self.nest.vars)
        if not groups:
            self._writes(0, self.root)
            return KernelBody(self.parameters, self.root.lines)
        block, rows = self._lanes(groups, TILE, self.root), tiling.length_of(groups[0])
        has_totals = any(self.nest.depth_of(write) == 0 for write in self.nest.writes)
        if has_totals:
            self._writes(0, self.root)
        with self._rows(groups[0], block) as scope:
            self._loops(groups[1:], len(groups[0]), scope)
        rows = sizes.maximum(rows, 1) if has_totals else rows
        return KernelBody(self.parameters, self.root.lines, block, rows, self.columns)

    def _lanes(self, groups: Sequence[Group], unknown: int, scope: Scope) -> int:
        """The width of the first group's loop, which leaves room for those inside it."""

        def needed(groups: Sequence[Group]) -> int:
            own = tiling.needed_inside(self.nest.expressions, groups[0])
            return max(own, tiling.wanted_by_group(groups[1]) * needed(groups[1:])) if groups[1:] else own

        return tiling.width(
            tiling.lanes_for(tiling.length_of(groups[0]), unknown), needed(groups), scope.room
        )

    @contextlib.contextmanager
    def _rows(self, group: Group, block: int) -> Iterator[Scope]:
        """The loop that the grid runs. It is launched for a bound, and the blocks beyond the size exit."""
        root, length = self.root, tiling.length_of(group)
        root.lines.append("first_row = tl.program_id(0).to(INDEX) * BLOCK")
        if not length.free_symbols.isdisjoint(self.parameters.host.slots):
            total = self.narrow_size(length)
            root.lines += [f"if first_row >= {total}:", "    return"]
        with self.steps(root, placement.loops_over(group), block, "BLOCK", None) as (scope, offsets):
            self.enter_group(group, f"first_row + {offsets}", scope)
            yield scope

    def _loops(self, groups: Sequence[Group], depth: int, scope: Scope) -> None:
        if groups:
            group, length = groups[0], tiling.length_of(groups[0])
            lanes = self._lanes(groups, tiling.wanted_by_group(group), scope)
            span = None if sizes.at_most(length, lanes) else ("0", self.narrow_size(length), str(lanes))
            if span and scope.parent is self.root:
                self.columns = length
                span = (f"tl.program_id(1) * {lanes}", span[1], f"tl.num_programs(1) * {lanes}")
            frames, axis = placement.loops_over(group), str(lanes) if lanes > 1 else ""
            with self.steps(scope, frames, lanes, axis, span) as (inner, offsets):
                self.enter_group(group, offsets, inner)
                self._loops(groups[1:], depth + len(group), inner)
        self._writes(depth, scope)

    def _writes(self, depth: int, scope: Scope) -> None:
        for write in self.nest.writes:
            if self.nest.depth_of(write) == depth:
                self._write(write, self.branch(write.where, scope))

    def _write(self, write: Write, scope: Scope) -> None:
        text, function = self.value(write.value, scope), "store"
        if write.combine and self.nest.ordered:
            function = f"atomic_{write.combine}"
        elif write.combine:
            old = self.value(Load(write.target, (write.address,)), scope)
            text = combined(write.combine, write.value.dtype, old, text)
        self._store(function, write, text, scope)

    def _store(self, function: str, write: Write, text: str, scope: Scope) -> None:
        pointer = self.pointer(write.target, write.address, scope)
        scope.lines += syntax.wrapped(f"{function}(", [pointer, text, self.mask(scope)])

    # Parts

    @contextlib.contextmanager
    def _own_part(self, var: Var, block: int) -> Iterator[Scope]:
        """The loop over this block's part of the only variable."""
        root, extent = self.root, self.narrow_size(var.extent)
        self.parameters.reaches.append(var.extent)
        root.lines.append("start = tl.program_id(0).to(INDEX) * each.to(INDEX)")
        root.lines.append(f"stop = tl.minimum(start + each.to(INDEX), {extent})")
        span = ("start", "stop", "BLOCK")
        with self.steps(root, placement.loops_over([var]), block, "BLOCK", span) as (scope, offsets):
            scope.positions[var] = name = self.declare(scope, "i", offsets)
            scope.conditions.append(f"{name} < stop")
            yield scope

    def marks(self, marks: str, tallies: str) -> KernelBody:
        """Stores a filter's predicate, and each part's count and end."""
        root, (var,) = self.root, self.nest.vars
        block = self._lanes([(var,)], TILE, root)
        root.lines.append("kept = tl.full((BLOCK,), 0, tl.int64)")
        with self._own_part(var, block) as scope:
            keep, mask = self.named(self.nest.writes[0].value, scope), self.mask(scope)
            place = f"{self.parameters.buffer('marks', marks, torch.bool)} + {scope.positions[var]}"
            scope.lines += [f"store({place}, {keep}, {mask})", f"kept += ({mask} & {keep}).to(tl.int64)"]
        tally = f"{self.parameters.buffer('tallies', tallies, torch.int64)} + 2 * tl.program_id(0)"
        root.lines += [f"tl.store({tally}, tl.sum(kept, 0))", f"tl.store({tally} + 1, stop)"]
        return KernelBody(self.parameters, root.lines, block, var.extent)

    # Scans

    @property
    def _scan(self) -> tuple[str, torch.dtype]:
        assert isinstance(self.nest.op, ir.Scan)
        return self.nest.op.combine, scan_accumulator(self.nest.op)

    def _terms(self, scope: Scope) -> str:
        (combine, dtype), term = self._scan, self.nest.writes[0].value
        text = self.value(term, scope)
        text = text if dtype == term.dtype else converted(text, dtype, dtype)
        return self.declare(
            scope, "terms", f"tl.where({self.mask(scope)}, {text}, {identity(combine, dtype)})"
        )

    def _scan_step(self, scope: Scope, is_tile: bool = True) -> None:
        (combine, dtype), write, terms = self._scan, self.nest.writes[0], self._terms(scope)
        running = total = terms
        if is_tile:
            total = folded(combine, dtype, terms)
            if dtype == torch.bool:
                counted, test = (terms, "!=") if combine in ("add", "maximum") else (f"(~{terms})", "==")
                running = f"tl.cumsum({counted}.to(tl.int32), 0) {test} 0"
            else:
                running = _SCANS.get(combine, f"tl.associative_scan({{}}, 0, {combine})").format(terms)
        text, wide = combined(combine, dtype, "carry", running), dtypes.computed(write.target.dtype)
        self._store("store", write, text if wide == dtype else converted(text, wide, wide), scope)
        scope.lines.append(f"carry = {combined(combine, dtype, 'carry', total)}")

    def scan_rows(self) -> KernelBody:
        """Each lane of the grid scans one row."""
        *rows, along = self.nest.vars
        groups = [tuple(rows), (along,)]
        block = self._lanes(groups, TILE, self.root)
        with self._rows(groups[0], block) as scope:
            lanes = self._lanes(groups[1:], tiling.wanted_by_group(groups[1]), scope)
            scope.lines.append(f"carry = {identity(*self._scan, scope.tile)}")
            with self.reduction_loop(placement.Loop.over(along), lanes, scope) as inner:
                self._scan_step(inner, lanes > 1)
        return KernelBody(self.parameters, self.root.lines, block, tiling.length_of(groups[0]))

    def part_totals(self, totals: str) -> KernelBody:
        root, (var,), (combine, dtype) = self.root, self.nest.vars, self._scan
        block = self._lanes([(var,)], TILE, root)
        root.lines.append(f"total = {identity(combine, dtype, ['BLOCK'])}")
        with self._own_part(var, block) as scope:
            scope.lines.append(f"total = {combined(combine, dtype, 'total', self._terms(scope))}")
        place = f"{self.parameters.buffer('totals', totals, dtype)} + tl.program_id(0)"
        root.lines.append(f"store({place}, {folded(combine, dtype, 'total')}, {self.mask(root)})")
        return KernelBody(self.parameters, root.lines, block, var.extent)

    def scan_parts(self, totals: str) -> KernelBody:
        root, (var,), (combine, dtype) = self.root, self.nest.vars, self._scan
        block = self._lanes([(var,)], TILE, root)
        before = f"load({self.parameters.buffer('totals', totals, dtype)} + parts, is_before)"
        root.lines += [
            f"parts = tl.arange(0, {_PARTS})",
            "is_before = parts < tl.program_id(0)",
            f"before = tl.where(is_before, {before}, {identity(combine, dtype)})",
            f"carry = {folded(combine, dtype, 'before')}",
        ]
        with self._own_part(var, block) as scope:
            self._scan_step(scope)
        return KernelBody(self.parameters, root.lines, block, var.extent)

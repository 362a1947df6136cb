"""Fusion through filters: where every reader can run under the predicate, nothing is compacted.

A loop over the kept rows that uses its variable only to look up the row becomes a loop over all
rows, under the predicate. If some reader needs the compacted position, the filter stays, and the
CPU printer feeds its readers a block of rows at a time.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.passes.inlining import inline
from latebind.lowering.passes.reductions import nested
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    ORIGIN,
    TRUE,
    Apply,
    Expr,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    can_fail,
    indices_of,
    loads,
    walk,
)
from latebind.lowering.tensor_ir.values import Value

# A vector does the work of all its lanes, so beyond this cost compacting first is faster.
_COSTLY = 150
_WORTH_A_BRANCH = 24


def fuse_filters(program: ir.Program, mask_scatters: bool) -> bool:
    changed = False
    for block in list(ir.all_blocks(program.body)):
        for op in reversed(list(block.ops)):  # A later filter may be all that needs an earlier one.
            if isinstance(op, ir.Filter) and _Masking(op, mask_scatters).apply(block):
                program.fused_sizes.append(op.count)
                changed = True
        for position, op in enumerate(block.ops):
            if isinstance(op, ir.Scatter) and (whole := _as_map(op)) is not None:
                block.ops[position], changed = whole, True
    return changed


def short_circuit_filters(program: ir.Program) -> None:
    """In `costly & cheap`, evaluates the costly side only where the cheap one holds."""
    for op in ir.all_ops(program.body):
        if isinstance(op, ir.Filter) and isinstance(op.predicate, Apply) and op.predicate.function == "and":
            cheap, costly = sorted(op.predicate.arguments, key=lambda side: placement.cost([side]))
            saved = placement.cost([cheap, costly]) - placement.cost([cheap])
            if saved >= _WORTH_A_BRANCH and not can_fail(costly):
                op.predicate = scalar.guard(cheap, costly, False)


@dataclass
class _Masking:
    filter: ir.Filter
    mask_scatters: bool

    def apply(self, block: ir.Block) -> bool:
        rows = self.filter.result
        ops: list[ir.Op] = []
        # Vectors with an element for each kept row. Their readers compute them, and may then be merged.
        compacted: dict[Value, Expr] = {}
        for op in block.ops:
            read = ir.tensors_read(op)
            if rows in read or not compacted.keys().isdisjoint(read):
                if not isinstance(op, ir.Kernel) or any(each in compacted for each in op.operands):
                    return False
                op = copy.copy(op)
                for value in filter(compacted.__contains__, read):
                    inline(value, compacted[value], op)
                if isinstance(op, ir.Map) and self.is_compacted_vector(op):
                    compacted.update(zip(op.results, op.bodies, strict=True))
                    continue
                new = self.masked(op)
                if new is None or rows in ir.tensors_read(new):
                    return False
                op = new
            ops += self.counting() if op is self.filter else [op]
        block.ops = ops
        return True

    def is_compacted_vector(self, op: ir.Map) -> bool:
        is_plain = not any(isinstance(part, Reduce | Index | Require) for part in walk(op.bodies))
        is_vector = all(each.shape == (self.filter.count,) and each.strides is None for each in op.results)
        return is_vector and is_plain and placement.cost(op.bodies) <= _COSTLY

    def counting(self) -> list[ir.Op]:
        """What is left of the filter: its count, for whatever still reads it."""
        op = self.filter
        count = Value(torch.int64, (), op.result.device)
        ones = scalar.bind("add", op.var, ORIGIN, scalar.lift(op.var.extent), op.predicate, scalar.lift(1))
        return [
            ir.Map([count], [ones], location=op.location),
            ir.Define([op.count], count[()], location=op.location),
        ]

    def over_all_rows(self, var: Var, where: Expr, parts: list[Expr]) -> tuple[Var, Expr, list[Expr]] | None:
        """A loop's variable, condition and expressions, for all rows in place of the kept ones."""
        row = Var(var.level, self.filter.var.extent)
        where, *parts = (scalar.replace(e, {Load(self.filter.result, (var,)): row}) for e in (where, *parts))
        if any(var in expr.free for expr in (where, *parts)):
            return None
        kept = scalar.substitute(self.filter.predicate, {self.filter.var: row})
        return row, kept if where is TRUE else scalar.guard(kept, where, False), parts

    def masked_reduction(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Reduce) and Loop.of(expr).is_whole):
            return expr
        width = sizes.exact_quotient(expr.var.extent, self.filter.count)
        if width == 1:
            loops = any(isinstance(part, Reduce) for part in walk([expr.body]))
            moved = self.over_all_rows(expr.var, expr.where, [expr.body])
            if moved is None or (placement.cost([expr.body]) > _COSTLY and not loops):
                return expr
            row, where, (body,) = moved
            return scalar.bind(expr.combine, row, ORIGIN, scalar.lift(row.extent), where, body)
        # A reduction over several dimensions at once may have the kept rows first or last.
        for inner_extent in (width, self.filter.count) if width is not None else ():
            masked = scalar.rewriter(self.masked_rows)(nested(expr, inner_extent))
            if all(load.value is not self.filter.result for load in loads([masked])):
                return masked
        return expr

    def masked_rows(self, expr: Expr) -> Expr:
        over_rows = isinstance(expr, Reduce) and expr.var.extent == self.filter.count
        return self.masked_reduction(expr) if over_rows else expr

    def masked(self, op: ir.Kernel) -> ir.Op | None:
        new = copy.copy(op)
        new.replace_operands(scalar.rewriter(self.masked_reduction))
        kept = [var for var in op.vars if var.extent == self.filter.count]
        if not (isinstance(new, ir.Scatter) and len(kept) == 1):
            return new
        moved = self.over_all_rows(kept[0], new.where, [*new.indices, new.update])
        if moved is None or (len(op.vars) == 1 and placement.cost([new.update]) > _COSTLY):
            return None
        row, new.where, (*indices, new.update) = moved
        new.indices, new.domain = tuple(indices), tuple(row if var is kept[0] else var for var in op.vars)
        # On a CPU, a branch for each row costs more than listing the kept ones.
        return _as_map(new) or (new if self.mask_scatters else None)


def _as_map(op: ir.Scatter) -> ir.Map | None:
    """A scatter that visits each element once, in order, is a map that chooses between old and new."""
    shape, extents = op.base.shape, [var.extent for var in op.domain]
    if sizes.product(extents) != op.base.numel:
        return None
    if positions.ravel(op.indices, shape) is not positions.ravel(op.domain, extents):
        return None
    indices = indices_of(shape)
    point = dict(zip(op.domain, positions.unravel(positions.ravel(indices, shape), extents), strict=True))
    where, update = (scalar.substitute(expr, point) for expr in (op.where, op.update))
    old = op.base[indices]
    new = scalar.cast(scalar.apply(op.combine, old, update), op.base.dtype) if op.combine else update
    return ir.Map([op.result], [scalar.guard(where, new, old)], location=op.location)

"""Gives reductions loops that run well: nested as memory is, unrolled if tiny, split if long."""

from __future__ import annotations

import functools
from collections import defaultdict

import torch

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.accesses import divisor_of, jumps, with_addresses
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr, Reduce, Var, indices_of, loads, walk
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value, dense_strides

_MOST_UNROLLED = 4
# A reduction with no more results than this cannot keep many threads busy unless it is split.
_FEW_RESULTS = 16
_LEAST_ROWS = 64


def shape_reductions(program: ir.Program, chunk: int, splits_rows: bool) -> None:
    """Without `splits_rows`, it splits only those that run down columns or give one number."""
    for block in list(ir.all_blocks(program.body)):
        ops: list[ir.Op] = []
        for op in block.ops:
            if isinstance(op, ir.Kernel):
                op.replace_operands(scalar.rewriter(_reshaped))
                parts: set[Value] = set()
                while partials := _split_innermost(op, chunk, splits_rows, parts):
                    ops += partials
                    parts.update(value for partial in partials for value in partial.tensors)
            ops.append(op)
        block.ops = ops


def nested(reduction: Reduce, inner_extent: Size) -> Expr:
    """A reduction over a whole range as two, the inner one over runs of `inner_extent`."""

    def at(outer: Expr, inner: Expr, expr: Expr) -> Expr:
        return scalar.substitute(expr, {reduction.var: outer * inner_extent + inner})

    def run(outer: Expr) -> Expr:
        body, only = (functools.partial(at, outer, expr=expr) for expr in (reduction.body, reduction.where))
        return scalar.reduce(reduction.combine, inner_extent, body, only=only)

    return scalar.reduce(reduction.combine, sizes.floor_div(reduction.var.extent, inner_extent), run)


def _reshaped(expr: Expr) -> Expr:
    if not (isinstance(expr, Reduce) and Loop.of(expr).is_whole):
        return expr
    extent = sizes.static(expr.var.extent)
    if extent is not None and extent <= _MOST_UNROLLED and placement.cost([expr.body]) <= 40:
        one = functools.partial(scalar.bind, expr.combine, expr.var, scalar.lift(0), scalar.lift(1))
        terms = [
            one(*(scalar.substitute(e, {expr.var: scalar.lift(k)}) for e in (expr.where, expr.body)))
            for k in range(extent)
        ]
        return functools.reduce(functools.partial(scalar.apply, expr.combine), terms)
    divisor = divisor_of(expr.var, [with_addresses(expr.where), with_addresses(expr.body)])
    return expr if divisor is None else scalar.rewriter(_reshaped)(nested(expr, divisor))


def runs_down_columns(reduction: Reduce, outer: list[Var]) -> bool:
    addresses = [placement.address(load) for load in loads([reduction.body]) if reduction.var in load.free]
    return jumps(addresses, outer[-1]) < jumps(addresses, reduction.var)


def _chunk_for(reduction: Reduce, outer: list[Var], chunk: int) -> int | None:
    """How many steps each part should take, or None if the reduction is best left whole."""
    results = sizes.product(var.extent for var in outer)
    inside = [
        e.var.extent for e in walk([reduction.body]) if isinstance(e, Reduce) and reduction.var in e.free
    ]
    steps = max(chunk // max([1, *map(sizes.estimate, inside)]), 1)
    if outer:
        by_columns = runs_down_columns(reduction, outer)
        if by_columns and sizes.estimate(sizes.product(var.extent for var in outer[:-1])) <= _FEW_RESULTS:
            steps = max(steps // max(sizes.estimate(results), 1), _LEAST_ROWS)
        elif sizes.estimate(results) > _FEW_RESULTS:
            return None
    return None if sizes.at_most(reduction.var.extent, 2 * steps) else steps


def _split_innermost(op: ir.Kernel, chunk: int, splits_rows: bool, earlier_parts: set[Value]) -> list[ir.Op]:
    """Moves the reductions that need no other into maps of partial results, and returns those."""
    splittable: dict[Reduce, tuple[tuple[Var, ...], Size, int]] = {}
    whole = set(placement.loops_over(op.vars))
    for expr, contexts in placement.place_kernel(op).items():
        if isinstance(expr, Reduce) and Loop.of(expr).is_whole and not _combines(expr, earlier_parts):
            outer = [var for var in op.vars if var in expr.free]
            if outer and not (splits_rows or runs_down_columns(expr, outer)):
                continue
            if any(whole.issuperset(c) for c in contexts) and (steps := _chunk_for(expr, outer, chunk)):
                splittable[expr] = (tuple(outer), expr.var.extent, steps)
    groups: dict[tuple[tuple[Var, ...], Size, int], list[Reduce]] = defaultdict(list)
    for reduction, key in splittable.items():
        if not any(inner in splittable for inner in walk(reduction.children)):
            groups[key].append(reduction)
    totals: dict[Expr, Expr] = {}
    partials: list[ir.Op] = []
    for (outer_vars, extent, steps), reductions in groups.items():
        shape = (sizes.ceil_div(extent, steps), *(var.extent for var in outer_vars))
        results = [Value(r.dtype, shape, op.result.device, dense_strides(shape)) for r in reductions]
        bodies = [_part(reduction, outer_vars, shape, steps) for reduction in reductions]
        partials.append(ir.Map(results, bodies, location=op.location))
        for reduction, parts in zip(reductions, results, strict=True):
            totals[reduction] = _total(reduction.combine, parts, outer_vars)
    op.replace_operands(scalar.rewriter(lambda expr: totals.get(expr, expr)))
    return partials


def _combines(reduction: Reduce, parts: set[Value]) -> bool:
    return any(load.value in parts and reduction.var in load.free for load in loads([reduction.body]))


def _part(reduction: Reduce, outer: tuple[Var, ...], shape: tuple[Size, ...], steps: int) -> Expr:
    number, *shifted = indices_of(shape)
    span = number * steps, scalar.minimum(number * steps + steps, reduction.var.extent)

    def at(k: Expr, expr: Expr) -> Expr:
        return scalar.substitute(expr, {**dict(zip(outer, shifted, strict=True)), reduction.var: k})

    only = (lambda k: at(k, reduction.where)) if reduction.where is not TRUE else None
    return scalar.reduce(reduction.combine, reduction.var.extent, lambda k: at(k, reduction.body), span, only)


def _total(combine: str, parts: Value, outer: tuple[Var, ...]) -> Expr:
    wide = torch.float64 if parts.dtype == torch.float32 and combine == "add" else parts.dtype
    total = scalar.reduce(combine, parts.shape[0], lambda k: scalar.cast(parts[(k, *outer)], wide))
    return scalar.cast(total, parts.dtype)

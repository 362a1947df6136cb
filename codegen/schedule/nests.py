"""Kernels as loop nests over flat memory, which is the form that every target schedules.

In a nest, a load has one index: its position in the tensor's memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.accesses import divisor_of, ordered_vars, with_addresses
from latebind.lowering.analysis.placement import Context, Placements
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    TRUE,
    Convert,
    Division,
    Expr,
    Load,
    Reduce,
    Var,
    indices_of,
    loads,
    walk,
)
from latebind.lowering.tensor_ir.values import Value


@dataclass(frozen=True)
class Write:
    """Stores `value` at `address`, or combines it with what is there, wherever `where` holds."""

    target: Value
    address: Expr
    value: Expr
    where: Expr = TRUE
    combine: str | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.where, self.address, self.value)


@dataclass(frozen=True)
class Nest:
    """Loops, outermost first. A scan runs along the last one; a filter's one write is its predicate."""

    op: ir.Kernel
    vars: tuple[Var, ...]
    writes: tuple[Write, ...]
    # The loops in which two steps may write one element, so that their order matters.
    ordered: frozenset[Var] = frozenset()
    # For such a scatter: an index that depends on the first loop alone, and its dimension's size.
    row: tuple[Expr, sizes.Size] | None = None

    @cached_property
    def expressions(self) -> list[Expr]:
        return [expr for write in self.writes for expr in write.expressions]

    @property
    def is_empty(self) -> bool:
        return not self.writes or any(var.extent == 0 for var in self.vars)

    def depth_of(self, write: Write) -> int:
        """How many loops enclose a write. A map's shorter results are written in its outer loops."""
        if not isinstance(self.op, ir.Map):
            return len(self.vars)
        return max((n + 1 for n, var in enumerate(self.vars) if var in write.address.free), default=0)

    def writes_at(self, depth: int) -> list[Write]:
        return [write for write in self.writes if self.depth_of(write) == depth]

    @cached_property
    def placements(self) -> Placements:
        roots: list[tuple[Expr, Context]] = []
        for write in self.writes:
            context = placement.loops_over(self.vars[: self.depth_of(write)])
            guarded = placement.under(context, write.where)
            roots += [(write.where, context), (write.address, guarded), (write.value, guarded)]
        return placement.place(roots)

    def work(self) -> sizes.Size:
        """Roughly how many simple operations it takes."""
        costs: dict[Context, int] = {placement.loops_over(self.vars): len(self.writes)}
        for expr, contexts in self.placements.items():
            for context in contexts:
                costs[context] = costs.get(context, 0) + placement.own_cost(expr)
        return sizes.size(sum(cost * placement.trip_count(c) for c, cost in costs.items() if c))

    def with_loops(self, variables: Sequence[Var], old: Mapping[Var, Expr]) -> Nest:
        """The same work over other loops, given the old variables in terms of the new."""
        numbered = {var: Var(level, var.extent) for level, var in enumerate(variables)}
        mapping = {var: scalar.substitute(old.get(var, var), numbered) for var in self.vars}

        def moved(expr: Expr) -> Expr:
            return scalar.substitute(expr, mapping)

        writes = tuple(
            replace(w, address=moved(w.address), value=moved(w.value), where=moved(w.where))
            for w in self.writes
        )
        ordered = frozenset().union(*(mapping[var].free for var in self.ordered))
        row = self.row and (moved(self.row[0]), self.row[1])
        return Nest(self.op, tuple(numbered.values()), writes, ordered, row)


def nest_of(op: ir.Kernel) -> Nest:
    match op:
        case ir.Map():
            pairs = zip(op.results, op.bodies, strict=True)
            writes = tuple(_write(r, indices_of(r.shape), body) for r, body in pairs if 0 not in r.shape)
            nest = Nest(op, op.vars, writes)
            nest = replace(nest, vars=op.vars[: max(map(nest.depth_of, writes), default=0)])
            return _simplified(_in_memory_order(nest))
        case ir.Scan():
            nest = Nest(
                op, op.vars, (_write(op.result, indices_of(op.result.shape), op.body),), frozenset([op.along])
            )
            return _simplified(nest.with_loops(sorted(op.vars, key=lambda var: var is op.along), {}))
        case ir.Scatter():
            return _simplified(_scatter_nest(op))
        case ir.Filter():
            return Nest(op, op.vars, (Write(op.result, op.var, with_addresses(op.predicate)),))
    raise TypeError(f"{type(op).__name__} is not a kernel")


def _write(target: Value, indices: Sequence[Expr], value: Expr) -> Write:
    if isinstance(value, Convert) and value.target == target.dtype and value.operand.dtype == value.dtype:
        value = value.operand  # Storing rounds it.
    return Write(target, with_addresses(Load(target, tuple(indices))).children[0], with_addresses(value))


def _scatter_nest(op: ir.Scatter) -> Nest:
    write = _write(op.result, op.indices, op.update)
    if op.combine:
        write = replace(write, value=with_addresses(op.update))
    write = replace(write, where=with_addresses(op.where), combine=op.combine)
    ordered = frozenset(ordered_vars(op))
    first, row = set(op.vars[:1]), None
    for index, extent in zip(op.indices, op.base.shape, strict=True):
        if row is None and ordered & first and index.free == first and op.where.free <= first:
            row = with_addresses(scalar.guard(op.where, index, -1)), extent
    return Nest(op, op.vars, (write,), ordered, row)


def _in_memory_order(nest: Nest) -> Nest:
    """Orders the loops as the result lies in memory, unless the outer ones have work of their own."""
    if not nest.writes or any(nest.depth_of(write) < len(nest.vars) for write in nest.writes):
        return nest
    if any(
        isinstance(expr, Reduce) and expr.free and expr.free < set(nest.vars)
        for expr in walk(nest.expressions)
    ):
        return nest
    strides = positions.split(nest.writes[0].address)[0]
    return nest.with_loops(sorted(nest.vars, key=lambda var: -sizes.estimate(strides[var])), {})


def _simplified(nest: Nest) -> Nest:
    """Splits the loops whose variable is divided, then joins neighbours that walk memory as one."""
    level = 0
    while level < len(nest.vars):
        var = nest.vars[level]
        divisor = None if var in nest.ordered else divisor_of(var, nest.expressions)
        if divisor is None:
            level += 1
            continue
        outer, inner = Var(-1, sizes.floor_div(var.extent, divisor)), Var(-2, divisor)
        loops = (*nest.vars[:level], outer, inner, *nest.vars[level + 1 :])
        nest = nest.with_loops(loops, {var: outer * divisor + inner})
    for level in reversed(range(len(nest.vars) - 1)):
        outer, inner = nest.vars[level : level + 2]
        if outer in nest.ordered or inner in nest.ordered:
            continue
        both = Var(-1, sizes.size(outer.extent * inner.extent))
        parts = {
            outer: positions.quotient(both, inner.extent),
            inner: positions.remainder(both, inner.extent),
        }
        if all(isinstance(part, Division) for part in parts.values()) and _has_gaps(nest, outer, inner):
            continue
        joined = nest.with_loops((*nest.vars[:level], both, *nest.vars[level + 2 :]), parts)
        new = joined.vars[level]
        if not any(isinstance(e, Division) and new in e.free for e in walk(joined.expressions)):
            nest = joined
    return nest


def _has_gaps(nest: Nest, outer: Var, inner: Var) -> bool:
    """Whether some address plainly does not walk two loops as one, which spares trying to join them."""
    addresses = [*(write.address for write in nest.writes), *(x.indices[0] for x in loads(nest.expressions))]
    strides = (
        positions.split(address)[0] for address in addresses if outer in address.free or inner in address.free
    )
    return any(each.get(outer, 0) != sizes.size(each.get(inner, 0) * inner.extent) for each in strides)


def with_last_loop_unrolled(nest: Nest) -> Nest:
    *outer, last = nest.vars
    inner = tuple(nest.writes_at(len(nest.vars)))
    steps = [
        replace(nest, writes=inner).with_loops(outer, {last: scalar.lift(k)}) for k in range(int(last.extent))
    ]
    kept = (write for write in nest.writes if write not in inner)
    ordered = nest.ordered - {last}
    return Nest(
        nest.op, tuple(outer), (*kept, *(w for step in steps for w in step.writes)), ordered, nest.row
    )

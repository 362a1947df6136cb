"""Rewrites scatters that may write an element twice, for a target that runs their points in any order.

Afterwards a scatter either writes one value to each element, or combines by an atomic operation
whose result does not depend on the order, rounding aside.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from latebind.lowering.analysis.accesses import ordered_vars
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.tensor_ir import dtypes, ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr, Var, indices_of
from latebind.lowering.tensor_ir.values import Value


def resolve_conflicts(program: ir.Program, deterministic: bool) -> None:
    """If `deterministic`, sums of floats are rounded the same way in every run."""
    for block in list(ir.all_blocks(program.body)):
        ops: list[ir.Op] = []
        for op in block.ops:
            if isinstance(op, ir.Scatter) and ordered_vars(op):
                b = Builder()
                b.location, b.device = op.location, op.result.device
                _resolve(b, op, deterministic)
                ops += b.block.ops
            else:
                ops.append(op)
        block.ops = ops


def _resolve(b: Builder, op: ir.Scatter, deterministic: bool) -> None:
    dtype = op.base.dtype
    if op.combine is None:
        if not op.update.free.isdisjoint(ordered_vars(op)):
            _keep_last(b, op)
        b.add(op)
    elif op.combine == "mul" or (deterministic and op.combine == "add" and dtype.is_floating_point):
        _combine_sorted(b, op)
    elif dtype.itemsize < 4:
        _combine_widened(b, op)
    else:
        b.add(op)


class _Rivalry:
    """The part of a scatter that decides which points meet: all of it but the plain copying of rows."""

    def __init__(self, op: ir.Scatter) -> None:
        def is_plain(dim: int) -> bool:
            others = (op.where, *op.indices[:dim], *op.indices[dim + 1 :])
            return op.indices[dim] in op.vars and all(op.indices[dim] not in other.free for other in others)

        self.op = op
        self.dims = [dim for dim in range(op.base.rank) if not is_plain(dim)]
        self.plain = [var for var in op.vars if var in (i for d, i in enumerate(op.indices) if is_plain(d))]
        self.vars = [var for var in op.vars if var not in self.plain]
        self.extents = [var.extent for var in self.vars]
        self.shape = [op.base.shape[dim] for dim in self.dims]
        self.target = positions.ravel([op.indices[dim] for dim in self.dims], self.shape)

    def at(self, expr: Expr, point: Sequence[Expr], plain: Sequence[Expr] = ()) -> Expr:
        return scalar.substitute(expr, dict(zip([*self.vars, *self.plain], [*point, *plain], strict=False)))


def _keep_last(b: Builder, op: ir.Scatter) -> None:
    """Finds the last point that writes each element, and lets only that one write."""
    rivals = _Rivalry(op)
    winners = b.scatter(
        b.full([sizes.product(rivals.shape)], torch.int64, -1),
        rivals.extents,
        lambda point: ([rivals.at(rivals.target, point)], positions.ravel(point, rivals.extents)),
        "maximum",
        only=lambda point: rivals.at(op.where, point),
    )
    is_last = scalar.eq(winners[rivals.target], positions.ravel(rivals.vars, rivals.extents))
    op.where, op.unique = is_last if op.where is TRUE else scalar.guard(op.where, is_last, False), True


def _combine_sorted(b: Builder, op: ir.Scatter) -> None:
    """Sorts the points by their element. The first of each run then combines the whole run."""
    rivals, combine = _Rivalry(op), op.combine or ""
    count = sizes.product(rivals.extents)
    target = scalar.guard(op.where, rivals.target, -1)
    keys = b.map(
        [1, count], torch.int64, lambda i: rivals.at(target, positions.unravel(i[1], rivals.extents))
    )
    results = [b.value([1, count], torch.int64) for _ in range(3)]
    results[1].limit = count
    keys, order = b.call("sort", results[:2], rows=b.dense(keys), descending=False)
    (ends,) = b.call("search", results[2:], edges=keys, needles=keys, right=True)
    first, *plain = point = indices_of([count, *(var.extent for var in rivals.plain)])

    def update(k: Expr) -> Expr:
        return rivals.at(op.update, positions.unravel(order[0, k], rivals.extents), plain)

    key = keys[0, first]
    place = dict(zip(rivals.dims, positions.unravel(key, rivals.shape), strict=True))
    moved: dict[Expr, Expr] = dict(zip(rivals.plain, plain, strict=True))
    op.indices = tuple(place[dim] if dim in place else moved[i] for dim, i in enumerate(op.indices))
    op.update = scalar.reduce(combine, count, update, (first, ends[0, first]))
    op.where = (key >= 0) & scalar.guard(first > 0, scalar.ne(keys[0, first - 1], key), True)
    op.domain, op.unique = tuple(var for var in point if isinstance(var, Var)), True
    b.add(op)


def _combine_widened(b: Builder, op: ir.Scatter) -> None:
    """Atomic operations need 32 bits."""
    base, result = op.base, op.result
    wide = torch.int32 if base.dtype == torch.bool else dtypes.computed(base.dtype)
    op.base = b.map(base.shape, wide, lambda i: base[i])
    op.results, op.update = [Value(wide, base.shape, base.device)], scalar.cast(op.update, wide)
    b.add(op)
    b.add(ir.Map([result], [scalar.cast(op.result[indices_of(base.shape)], base.dtype)]))

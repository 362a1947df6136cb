"""Merges maps that run over the same loops and share data into one map with several results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from latebind.lowering.passes.inlining import MOST_NODES, inline, repeats_no_work, size_of, uses_of
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.expr import Load, Reduce, indices_of, is_plain_load, loads, vars_of, walk
from latebind.lowering.tensor_ir.values import dense_order

_MOST_RESULTS = 8
# How many operations back to look for a partner.
_WINDOW = 40


@dataclass
class _Entry:
    op: ir.Op
    reads: set[Any]
    loads: set[Load]

    @staticmethod
    def of(op: ir.Op) -> _Entry:
        streamed = {load for load in loads(op.expressions) if load.free}
        return _Entry(op, {*ir.tensors_read(op), *ir.symbols_read(op)}, streamed)


def merge_maps(program: ir.Program) -> bool:
    changed = False
    for block in list(ir.all_blocks(program.body)):
        done: list[_Entry] = []
        for op in block.ops:
            entry = _Entry.of(op)
            if _is_candidate(op) and _merge_with_earlier(entry, done):
                changed = True
            else:
                done.append(entry)
        block.ops = [entry.op for entry in done]
    return changed


def _is_candidate(op: ir.Op) -> bool:
    # A plain copy or view may yet cost nothing.
    return isinstance(op, ir.Map) and not is_plain_load(op.bodies[0])


def _merge_with_earlier(later: _Entry, done: list[_Entry]) -> bool:
    for position in reversed(range(max(len(done) - _WINDOW, 0), len(done))):
        earlier, between = done[position], done[position + 1 :]
        if not _is_candidate(earlier.op):
            continue
        if earlier.loads.isdisjoint(later.loads) and later.reads.isdisjoint(earlier.op.results):
            continue
        can_sink = all(other.reads.isdisjoint(earlier.op.results) for other in between)
        # A check in between may be what makes the later map safe.
        can_rise = all(
            later.reads.isdisjoint(other.op.results) and not other.op.has_effects for other in between
        )
        if (can_sink or can_rise) and _merge(earlier.op, later.op):
            del done[position]
            done.insert(len(done) if can_sink else position, _Entry.of(later.op))
            return True
    return False


def _memory_order(op: ir.Map) -> set[tuple[int, ...]]:
    """The orders, other than the plain one, that the results' fixed strides give the loops."""
    orders = set()
    for result in op.results:
        order = dense_order(result.shape, result.strides) if result.strides is not None else None
        moving = [dim for dim in order or () if result.shape[dim] != 1]
        if moving != sorted(moving):
            orders.add(tuple(sorted(moving).index(dim) for dim in moving))
    return orders


def _merge(first: Any, second: Any) -> bool:
    """Makes `second` compute the results of `first` too, if that pays."""
    short, long = sorted((first, second), key=lambda op: len(op.vars))
    if short.vars != long.vars[: len(short.vars)] or first.result.device != second.result.device:
        return False
    # In the outer loops, a map is not vectorised unless it is a reduction.
    reduces_rows = short.vars and any(isinstance(expr, Reduce) for expr in walk(short.bodies))
    if len(short.vars) < len(long.vars) and not reduces_rows:
        return False
    if len(first.results) + len(second.results) > _MOST_RESULTS:
        return False
    if _memory_order(first) != _memory_order(second):
        return False
    if size_of([*first.bodies, *second.bodies]) > MOST_NODES:
        return False
    for value in first.results:
        for load, context in uses_of(value, second):
            own = vars_of(value.shape)
            if load.indices != indices_of(value.shape) or not repeats_no_work(value, [(load, context)]):
                return False
            if own[:1] != second.vars[:1]:  # The reader's own reduction would compute it again.
                return False
    for value, body in zip(first.results, first.bodies, strict=True):
        inline(value, body, second)
    second.results, second.bodies = [*first.results, *second.results], [*first.bodies, *second.bodies]
    return True

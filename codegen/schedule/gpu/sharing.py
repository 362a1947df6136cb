"""Finds the neighbouring operations that can run side by side, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from latebind.lowering.analysis.accesses import ordered_vars
from latebind.lowering.tensor_ir import expr, ir
from latebind.lowering.tensor_ir.values import Storage, storage_of

BOOKKEEPING = ir.Allocate | ir.Free | ir.View


def run_from(
    ops: Sequence[ir.Op], start: int, kind_of: Callable[[ir.Op], Hashable | None]
) -> Sequence[ir.Op]:
    """The operation at `start` and the like ones after it, with the bookkeeping between them."""
    kind, members, stop = kind_of(ops[start]), [ops[start]], start + 1
    for position in range(stop, len(ops)) if kind is not None else ():
        if isinstance(op := ops[position], BOOKKEEPING):
            continue
        if kind_of(op) != kind or not all(_are_independent(op, other) for other in members):
            break
        members.append(op)
        stop = position + 1
    return ops[start:stop]


def _are_independent(later: ir.Op, earlier: ir.Op) -> bool:
    if not ir.own_symbols_read(later).isdisjoint(earlier.results):
        return False
    first, second = set(map(storage_of, earlier.tensors)), set(map(storage_of, later.tensors))
    if not first.isdisjoint(second) and not (_adds_atomically(later) and _adds_atomically(earlier)):
        return False
    return first.isdisjoint(_read(later)) and second.isdisjoint(_read(earlier))


def _adds_atomically(op: ir.Op) -> bool:
    return isinstance(op, ir.Scatter) and op.combine == "add" and bool(ordered_vars(op))


def _read(op: ir.Op) -> Iterator[Storage]:
    """A scatter's base is its result, and so counts as written."""
    is_kernel = isinstance(op, ir.Kernel)
    return map(
        storage_of, (x.value for x in expr.loads(op.expressions)) if is_kernel else ir.tensors_read(op)
    )

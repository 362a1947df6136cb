"""Interleaves the work on several filters' rows, so that like steps are neighbours and can share a launch."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from latebind.lowering.analysis.likeness import kind_of
from latebind.lowering.passes.hoisting import is_unrelated_check, needs_of
from latebind.lowering.tensor_ir import ir
from latebind.lowering.tensor_ir.sizes import Symbol


def interleave_experts(program: ir.Program) -> None:
    for block in ir.all_blocks(program.body):
        for filters in _like_filters(block.ops):
            counts = {each.count for each in filters}
            start = max(map(block.ops.index, filters)) + 1
            stop = start + _span(block.ops[start:-1], counts)
            block.ops[start:stop] = _by_depth(block.ops[start:stop], counts)


def _like_filters(ops: Sequence[ir.Op]) -> list[list[Any]]:
    """`hoisting` has made neighbours of those that do not depend on each other."""
    runs = itertools.groupby(ops, lambda op: kind_of(op, set()))
    return [run for kind, group in runs if kind is not None and len(run := list(group)) > 1]


def _span(ops: Sequence[ir.Op], counts: set[Symbol]) -> int:
    """How many operations there are up to the last that uses a count, with no region or effect among them."""
    plain = itertools.takewhile(lambda op: isinstance(op, ir.Check) or not (op.blocks or op.has_effects), ops)
    return max((n + 1 for n, op in enumerate(plain) if not counts.isdisjoint(needs_of(op))), default=0)


def _by_depth(ops: Sequence[ir.Op], counts: set[Symbol]) -> list[ir.Op]:
    """Each as early as it can run. Like steps have chains of one length before them."""
    depths: dict[Any, int] = {}
    checks: list[ir.Op] = []
    first_of_kind: dict[Hashable, int] = {}
    places = {}
    for position, op in enumerate(ops):
        needs = needs_of(op)
        earlier = [*needs, *(check for check in checks if not is_unrelated_check(check, needs))]
        depth = 1 + max((depths.get(each, 0) for each in earlier), default=0)
        depths.update(dict.fromkeys([op, *op.results], depth))
        checks += [op] if isinstance(op, ir.Check) else []
        places[op] = depth, first_of_kind.setdefault(kind_of(op, counts), position)
    return sorted(ops, key=places.__getitem__)

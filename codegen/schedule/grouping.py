"""Decides which reductions share a loop: those over one range, in one place, that need none of each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from latebind.lowering.analysis.placement import Context, Loop, Placements
from latebind.lowering.tensor_ir.expr import Expr, Reduce, walk

Group = list[Reduce]


class ReductionGroups:
    """`masks` is whether the target masks each reduction apart, where another branches around the group."""

    def __init__(self, roots: Sequence[Expr], placements: Placements, masks: bool) -> None:
        self._masks = masks
        # The length of the longest chain of reductions that ends in each expression.
        self._rank: dict[Expr, int] = {}
        self._groups: dict[Context, dict[Hashable, Group]] = defaultdict(dict)
        reductions = [expr for expr in placements if isinstance(expr, Reduce)]
        if reductions and not masks:
            for expr in walk(roots):
                below = max((self._rank[child] for child in expr.children), default=0)
                self._rank[expr] = below + isinstance(expr, Reduce)
            reductions = sorted((e for e in self._rank if isinstance(e, Reduce)), key=self._rank.__getitem__)
        for reduction in reductions:
            for context in placements[reduction]:
                self._groups[context].setdefault(self._key(reduction), []).append(reduction)

    def _key(self, reduction: Reduce) -> Hashable:
        if self._masks:
            inner = (expr for expr in walk(reduction.children) if isinstance(expr, Reduce))
            return Loop.of(reduction), frozenset(expr for expr in inner if reduction.var not in expr.free)
        return Loop.of(reduction), self._rank[reduction], reduction.where, reduction.free

    @property
    def contexts(self) -> list[Context]:
        return list(self._groups)

    def placed_in(self, context: Context) -> list[Group]:
        """Without `masks`, each group comes after those that it needs."""
        return list(self._groups.get(context, {}).values())

    def partners(self, reduction: Reduce, context: Context) -> Group:
        group = self._groups.get(context, {}).get(self._key(reduction), [])
        return [other for other in group if other is not reduction]

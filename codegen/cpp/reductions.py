"""Prints the loops of reductions, sharing loops between them and rows between their passes."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from latebind.codegen.cpp import syntax
from latebind.codegen.cpp.expressions import ExpressionPrinter, Names
from latebind.codegen.cpp.prefetching import GatheredRow, summed_rows
from latebind.codegen.cpp.scopes import Row, Scope
from latebind.codegen.cpp.vectorising import SHORT_REDUCTION, reductions_over, should_vectorise, varying_with
from latebind.codegen.nests import Nest
from latebind.lowering import dtypes, placement, scalar, sizes
from latebind.lowering.expr import TRUE, Expr, Guard, Reduce, Var, walk
from latebind.lowering.placement import Context, Loop

_ACCUMULATORS = {"add": "Sum", "mul": "Product", "maximum": "Maximum", "minimum": "Minimum"}
# Up to this many terms, a plain float sum is as accurate as a cascaded one.
_SHORT_SUM = 512
# Below this cost, computing an element again beats keeping it in a row.
_WORTH_KEEPING = 10
_TILE = 512


def accumulator(combine: str, dtype: torch.dtype, is_vector: bool, terms: sizes.Size = sizes.ONE) -> str:
    is_long = combine == "add" and dtype == torch.float32 and not sizes.at_most(terms, _SHORT_SUM)
    return f"{'Long' * is_long}{_ACCUMULATORS[combine]}<{syntax.value_type(dtype, is_vector)}>"


def _for_lanes(kind: str, reduction: Reduce) -> str:
    """A faster accumulator than `kind` for a reduction that steps a vector at a time, if there is one."""
    if reduction.combine == "add" and reduction.body is scalar.lift(1):
        return "Count"
    is_plain_sum = kind == "Sum<Vec<f32>>" and not sizes.at_most(reduction.var.extent, 32)
    return f"Interleaved{kind}" if is_plain_sum else kind


class LoopPrinter(ExpressionPrinter):
    def __init__(self, names: Names, nest: Nest) -> None:
        super().__init__(names, nest.expressions)
        self.nest, self.placements = nest, nest.placements()
        self.groups = self._independent_groups()
        self.kept = self._worth_keeping()
        # Rows that a thread needs, to be allocated before the threads start.
        self.scratch: list[tuple[str, torch.dtype, sizes.Size]] = []
        self._filling: dict[Scope, dict[Expr, Row]] = defaultdict(dict)

    def _independent_groups(self) -> dict[Context, list[list[Reduce]]]:
        """For each context, the reductions that can share a loop, in an order that respects their needs."""
        rank: dict[Expr, int] = {}
        keyed: dict[tuple[int, Context, Loop, Expr, frozenset[Var]], list[Reduce]] = defaultdict(list)
        for expr in walk(self.nest.expressions):
            rank[expr] = max((rank[child] for child in expr.children), default=0) + isinstance(expr, Reduce)
            if isinstance(expr, Reduce):
                for context in self.placements[expr]:
                    keyed[rank[expr], context, Loop.of(expr), expr.where, expr.free].append(expr)
        groups: dict[Context, list[list[Reduce]]] = defaultdict(list)
        for key in sorted(keyed, key=lambda key: key[0]):
            groups[key[1]].append(keyed[key])
        return groups

    def _worth_keeping(self) -> set[tuple[Context, Expr]]:
        """The costly expressions that several passes over one row need, such as softmax's exponential."""
        passes: dict[Context, list[list[Expr]]] = defaultdict(list)
        for context, groups in self.groups.items():
            for group in groups:
                if context and Loop.of(group[0]).is_whole and group[0].where is TRUE:
                    passes[(*context, Loop.of(group[0]))].append([reduction.body for reduction in group])
        nest, innermost = self.nest, placement.loops_over(self.nest.vars)
        passes[innermost].append(
            [e for w in nest.writes if nest.depth_of(w) == len(nest.vars) for e in w.expressions]
        )
        kept: set[tuple[Context, Expr]] = set()
        for context, bodies in passes.items():
            computed: set[Expr] = set()
            for roots in bodies:
                pending, seen = list(roots), set()
                while pending:
                    expr = pending.pop()
                    if expr in seen or context not in self.placements[expr]:
                        continue
                    seen.add(expr)
                    if expr in computed and self._cost_in(expr, context) >= _WORTH_KEEPING:
                        kept.add((context, expr))
                    elif not isinstance(expr, Reduce):
                        pending += expr.children[:1] if isinstance(expr, Guard) else expr.children
                computed |= seen
        return kept

    def _cost_in(self, expr: Expr, context: Context) -> int:
        inside = [
            part for part in walk([expr]) if any(c[: len(context)] == context for c in self.placements[part])
        ]
        return sum(
            _WORTH_KEEPING if isinstance(part, Reduce) else placement.own_cost(part) for part in inside
        )

    def row_of(self, expr: Expr, scope: Scope) -> Row | None:
        for outer in scope.outwards():
            if expr in outer.rows:
                row = outer.rows[expr]
                return row if all(outer.lookup(v) == scope.lookup(v) for v in expr.free - {row.var}) else None
        return None

    def compute(self, expr: Expr, scope: Scope) -> str:
        whole_vector = ", AllLanes{}" if scope.is_vector(expr) else ""
        if (row := self.row_of(expr, scope)) is not None:
            return f"load({self.row_address(row, scope)}{whole_vector})"
        text = super().compute(expr, scope)
        frame = scope.context[-1] if scope.context else None
        if (
            (scope.context, expr) in self.kept
            and isinstance(frame, Loop)
            and scope.vector in (None, frame.var)
        ):
            text = text if text.isidentifier() else self.declare(scope, expr, text)
            row = self._filling[scope][expr] = Row(self.fresh("row"), frame.var)
            self.scratch.append((row.name, expr.dtype, frame.var.extent))
            scope.lines.append(f"store({self.row_address(row, scope)}, {text}{whole_vector});")
        return text

    def groups_in(self, context: Context, roots: Sequence[Expr]) -> list[list[Reduce]]:
        """The groups that one loop needs. Other loops over the same range have the same context."""
        groups = self.groups.get(context, [])
        if groups and context:
            frame = context[-1]
            needed = set(reductions_over(frame.var, roots) if isinstance(frame, Loop) else walk(roots))
            groups = [[reduction for reduction in group if reduction in needed] for group in groups]
        return [group for group in groups if group]

    def reductions_of(self, scope: Scope, roots: Sequence[Expr]) -> None:
        """Prints all of a scope's reductions now, so that the passes over a row come in order."""
        for group in self.groups_in(scope.context, roots):
            if pending := [r for r in group if scope.lookup(r) is None and self.row_of(r, scope) is None]:
                self.reduce_together(pending, scope)

    def reduction(self, expr: Reduce, scope: Scope) -> str:
        self.reduce_together([expr], scope)
        return scope.values[expr]

    def reduce_together(self, group: Sequence[Reduce], scope: Scope) -> None:
        expr = group[0]
        in_lanes = scope.is_vector(expr)
        roots = [expr.where, *(reduction.body for reduction in group)]
        own_lanes = not in_lanes and should_vectorise(expr.var, roots)
        sums = {r: self.fresh("acc") for r in group}
        with self.loop(Loop.of(expr), scope, own_lanes) as inside:
            self.reductions_of(inside, roots)
            with self.branch(expr.where, inside) as kept:
                self.reductions_of(kept, roots)
                for reduction, name in sums.items():
                    term = self.shaped(reduction.body, kept, in_lanes or own_lanes)
                    masked = own_lanes or (in_lanes and inside.is_vector(expr.where))
                    kept.lines.append(f"{name}.add({term}{f', {kept.lanes}' if masked else ''});")
            for reduction, name in sums.items():
                kind = accumulator(reduction.combine, reduction.dtype, in_lanes or own_lanes, expr.var.extent)
                scope.lines.append(f"{_for_lanes(kind, reduction) if own_lanes else kind} {name};")
        scope.rows.update(self._filling.pop(inside, {}))
        for reduction, name in sums.items():
            self.declare(scope, reduction, f"{name}.{'across' if own_lanes else 'total'}()")

    # Reductions down columns. Rather than walk each vector of columns down all the rows, these take
    # a row at a time into an array of accumulators: memory streams, and per-row work is done once.

    def column_groups(self, columns: Var, scope: Scope) -> list[list[Reduce]]:
        groups = self.groups_in((*scope.context, Loop.over(columns)), self.nest.expressions)
        if any(columns in group[0].where.free for group in groups):
            return []
        return [] if all(sizes.at_most(group[0].var.extent, SHORT_REDUCTION) for group in groups) else groups

    @contextlib.contextmanager
    def column_tiles(
        self, columns: Var, scope: Scope, span: tuple[str, str]
    ) -> Iterator[tuple[Scope, tuple[str, str]]]:
        """Computes the reductions for a tile of columns, and yields the scope and span that can use them."""
        groups, width = self.column_groups(columns, scope), sizes.static(columns.extent)
        with contextlib.ExitStack() as stack:
            if groups and (width is None or width > _TILE):
                tile, width = self.fresh("tile"), _TILE
                opening = f"for (i64 {tile} = {span[0]}; {tile} < {span[1]}; {tile} += {_TILE}) {{"
                scope = stack.enter_context(scope.block(opening))
                scope.lines.append(f"const i64 {tile}_end = lesser({span[1]}, {tile} + {_TILE});")
                span = tile, f"{tile}_end"
            for group in groups:
                self._reduce_columns(group, columns, scope, span, width or 1)
            yield scope, span

    def _reduce_columns(
        self, group: Sequence[Reduce], columns: Var, scope: Scope, span: tuple[str, str], width: int
    ) -> None:
        first = group[0]
        invariant = _outermost_without(first.var, [reduction.body for reduction in group], columns)
        ready = [
            e
            for e in invariant
            if e not in scope.rows and placement.cost([e]) > 2 and self._is_unguarded(e, scope)
        ]
        self._fill_rows(dict.fromkeys(ready), columns, scope, span, width)
        sums = {reduction: self.fresh("acc") for reduction in group}
        for reduction, name in sums.items():
            kind = accumulator(reduction.combine, reduction.dtype, True, first.var.extent)
            scope.lines.append(f"Columns<{kind}, {width}> {name}({span[0]}, {span[1]});")
        with self.loop(Loop.of(first), scope, False) as row, self.branch(first.where, row) as kept:
            if prefetches := self.prefetches(summed_rows(group, self.placements), first.var, scope):
                last = self.size(first.var.extent - 1)
                kept.lines += [
                    f"const i64 ahead = lesser({row.values[first.var]} + kAhead, {last});",
                    *prefetches,
                ]
            with self.loop(Loop.over(columns), kept, True, span) as inside:
                for reduction, name in sums.items():
                    term = self.vector(reduction.body, inside)
                    inside.lines.append(f"{name}.add({inside.values[columns]}, {term});")
            kept.lines += [f"{name}.end_row();" for name in sums.values()]
        self._fill_rows(sums, columns, scope, span, width)

    def prefetches(self, rows: Sequence[GatheredRow], var: Var, scope: Scope) -> list[str]:
        """Statements for a loop over `var`, in `scope`, that ask for the rows of its step `ahead`."""
        later = scope.child(Loop.over(var))
        later.values[var] = "ahead"
        for row in rows:
            start = self.position(row.start, later)
            later.lines.append(
                f"prefetch({self.names.pointer(row.value)}, {start}, {self.size(row.length)});"
            )
        return later.lines

    def _is_unguarded(self, expr: Expr, scope: Scope) -> bool:
        return any(len(context) == len(scope.context) + 1 for context in self.placements[expr])

    def _fill_rows(
        self, sources: Mapping[Any, str | None], columns: Var, scope: Scope, span: tuple[str, str], width: int
    ) -> None:
        """Keeps expressions, or the totals of their accumulators, in arrays over a tile's columns."""
        if not sources:
            return
        rows = {expr: Row(self.fresh("row"), columns, span[0]) for expr in sources}
        scope.lines += [
            f"{dtypes.NAMES[expr.dtype]} {row.name}[padded({width})];" for expr, row in rows.items()
        ]
        with self.loop(Loop.over(columns), scope, True, span) as inside:
            for expr, sums in sources.items():
                text = f"{sums}.total({inside.values[columns]})" if sums else self.vector(expr, inside)
                inside.lines.append(f"store({self.row_address(rows[expr], inside)}, {text}, AllLanes{{}});")
        scope.rows.update(rows)


def _outermost_without(var: Var, roots: Sequence[Expr], columns: Var) -> list[Expr]:
    """The largest subexpressions that vary with the columns but not with `var`."""
    parts = varying_with(columns, roots, lambda expr: var not in expr.free or isinstance(expr, Reduce))
    return [expr for expr in parts if var not in expr.free]

"""Prints loops over tiles, and the reductions that are made of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from latebind.codegen.triton import syntax, tiling
from latebind.codegen.triton.expressions import ExpressionPrinter
from latebind.codegen.triton.parameters import Parameters
from latebind.codegen.triton.scopes import Scope
from latebind.codegen.triton.tiling import Group
from latebind.lowering import dtypes, placement, positions, sizes
from latebind.lowering.expr import Expr, Reduce, walk
from latebind.lowering.placement import Context, Loop, Placements
from latebind.lowering.printer import bracketed

_FOLDS = {"add": "tl.sum({}, 0)", "mul": "product({})", "maximum": "greatest({})", "minimum": "least({})"}


def _acts_as_or(combine: str) -> bool:
    return combine in ("add", "maximum")


def combined(combine: str, dtype: torch.dtype, first: str, second: str) -> str:
    if dtype == torch.bool:
        return f"{first} {'|' if _acts_as_or(combine) else '&'} {bracketed(second)}"
    if combine in ("add", "mul"):
        return f"{first} {'+' if combine == 'add' else '*'} {bracketed(second)}"
    return f"{combine}({first}, {second})"


def folded(combine: str, dtype: torch.dtype, tile: str) -> str:
    """A tile combined along its first axis."""
    if dtype == torch.bool:
        return f"{'any_of' if _acts_as_or(combine) else 'all_of'}({tile})"
    return _FOLDS[combine].format(tile)


def identity(combine: str, dtype: torch.dtype, tile: Sequence[str] = ()) -> str:
    value = dtypes.identity(combine, dtype)
    return syntax.constant(bool(value) if dtype == torch.bool else value, dtype, tile)


class LoopPrinter(ExpressionPrinter):
    def __init__(self, parameters: Parameters, roots: Sequence[Expr], placements: Placements) -> None:
        super().__init__(parameters, roots)
        self.placements = placements

    @contextlib.contextmanager
    def steps(
        self, scope: Scope, frames: Context, lanes: int, axis: str, span: tuple[str, str, str] | None
    ) -> Iterator[tuple[Scope, str]]:
        """The body of a loop over a range, and each lane's step. Without a span, one tile covers it."""
        inner = scope.loop(frames, lanes, axis)
        first = self.fresh("step") if span else "0"
        if axis:
            new_axes = f"[:{', None' * len(scope.tile)}]" if scope.tile else ""
            offsets = f"{first} + tl.arange(0, {axis}).to(INDEX){new_axes}".removeprefix("0 + ")
        else:
            offsets = f"tl.cast({first}, INDEX)"
        yield inner, offsets
        if span:
            scope.lines += [f"for {first} in range({', '.join(span)}):", *syntax.indented(inner.lines)]
        else:
            scope.lines += inner.lines

    def enter_group(self, group: Group, flat: str, scope: Scope) -> None:
        """Gives the variables of a group their values, from the flat position of each lane."""
        length = tiling.length_of(group)
        self.parameters.reaches.append(length)
        rest = self.declare(scope, "i" if len(group) == 1 else "flat", flat)
        scope.conditions.append(f"{rest} < {self.narrow_size(length)}")
        for var in reversed(group[1:]):
            extent = self.narrow_size(sizes.maximum(var.extent, 1))
            scope.positions[var] = self.declare(scope, "i", f"{rest} % {extent}")
            rest = self.declare(scope, "i" if var is group[1] else "flat", f"{rest} // {extent}")
        scope.positions[group[0]] = rest

    @contextlib.contextmanager
    def reduction_loop(self, loop: Loop, lanes: int, scope: Scope) -> Iterator[Scope]:
        self.parameters.reaches.append(loop.var.extent)
        start, stop = (self.position(end, scope) for end in (loop.start, loop.stop))
        start, stop = (end if end.isdigit() else self.declare(scope, "p", end) for end in (start, stop))
        length = positions.as_size(loop.stop - loop.start)
        if length is not None:
            count = self.narrow_size(length)
        else:
            lengths = f"{stop} - {start}".removesuffix(" - 0")
            count = self.declare(scope, "steps", f"longest({lengths}, {self.mask(scope)})")
        span = None if sizes.at_most(loop.var.extent, lanes) else ("0", count, str(lanes))
        with self.steps(scope, (loop,), lanes, str(lanes) if lanes > 1 else "", span) as (inner, offsets):
            name = self.declare(inner, "k", f"{start} + {offsets}".removeprefix("0 + "))
            inner.positions[loop.var] = name
            inner.conditions.append(f"{name} < {stop}")
            yield inner

    def _partners(self, reduction: Reduce, scope: Scope) -> list[Reduce]:
        """The reductions that can share this one's loop: none of them needs another's result."""

        def prerequisites(expr: Reduce) -> set[Expr]:
            return {e for e in walk(expr.children) if isinstance(e, Reduce) and expr.var not in e.free}

        context, own = placement.home(reduction.free, scope.context), prerequisites(reduction)
        return [
            other
            for other, contexts in self.placements.items()
            if isinstance(other, Reduce)
            and other is not reduction
            and other not in scope.values
            and context in contexts
            and Loop.of(other) == Loop.of(reduction)
            and prerequisites(other) == own
        ]

    def reduction(self, expr: Reduce, scope: Scope) -> str:
        group = [expr, *self._partners(expr, scope)]
        needed = tiling.needed_inside(
            [part for each in group for part in (each.where, each.body)], [expr.var]
        )
        lanes = tiling.width(max(map(tiling.wanted_by_reduction, group)), needed, scope.room)
        tile = (str(lanes), *scope.tile) if lanes > 1 else scope.tile
        totals = [self.fresh("total") for _ in group]
        with self.reduction_loop(Loop.of(expr), lanes, scope) as inner:
            for each, total in zip(group, totals, strict=True):
                running = self.branch(each.where, inner)
                update = combined(each.combine, each.dtype, total, self.value(each.body, running))
                inner.lines.append(f"{total} = tl.where({self.mask(running)}, {update}, {total})")
            for each, total in zip(group, totals, strict=True):
                scope.lines.append(f"{total} = {identity(each.combine, each.dtype, tile)}")
        for each, total in zip(group, totals, strict=True):
            result = folded(each.combine, each.dtype, total) if lanes > 1 else total
            scope.values[each] = self.declare(scope, "v", result)
        return scope.values[expr]

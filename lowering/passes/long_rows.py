"""Splits reductions along rows for a GPU, where a few long rows would leave most of it idle.

A map totals whole chunks of each row. The reader combines those with the elements that no chunk holds.
The number of chunks follows from the sizes of each call. Where it is 0 the map is not launched, and the
reader does all the work, as if nothing had been split.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.frontend.builder import Builder
from latebind.lowering.passes.reductions import runs_down_columns
from latebind.lowering.tensor_ir import ir, scalar, sizes
from latebind.lowering.tensor_ir.expr import TRUE, Expr, Load, Reduce, Var, indices_of, loads, walk
from latebind.lowering.tensor_ir.values import Value, dense_strides

_ROW_CHUNK, _LEAST_CHUNKS = 4096, 4
# This many rows fill a GPU without being split.
_ENOUGH_ROWS = 1024
# In rows of a jagged tensor, each of which has many elements.
_SEGMENT_CHUNK = 1024


def split_long_rows(program: ir.Program) -> None:
    ops = list(ir.all_ops(program.body))
    offsets = {op.result for op in ops if isinstance(op, ir.Call) and op.routine == "checked_offsets"}
    for block in list(ir.all_blocks(program.body)):
        b = Builder()
        for op in block.ops:
            if isinstance(op, ir.Kernel):
                b.location, b.device = op.location, op.result.device
                _Splitter(b, op, offsets, set(ir.input_symbols(program))).run()
            b.block.ops.append(op)
        block.ops = b.block.ops


class _Splitter:
    def __init__(self, b: Builder, op: ir.Kernel, offsets: set[Value], known: set[sizes.Symbol]) -> None:
        self.b, self.op, self.offsets, self.known = b, op, offsets, known
        self._last_map: ir.Map | None = None

    def run(self) -> None:
        if not (reductions := [each for each in walk(self.op.expressions) if isinstance(each, Reduce)]):
            return
        contexts, own = placement.place_kernel(self.op), set(placement.loops_over(self.op.vars))
        totals: dict[Expr, Expr] = {}
        for original in reductions:
            if original.free and any(map(own.issuperset, contexts.get(original, ()))):
                current = scalar.rewriter(lambda expr: totals.get(expr, expr))(original)
                if isinstance(current, Reduce):
                    outer = [var for var in self.op.vars if var in current.free]
                    split = self._row if Loop.of(current).is_whole else self._segment
                    totals[current] = split(current, outer)
        self.op.replace_operands(scalar.rewriter(lambda expr: totals.get(expr, expr)))

    def _row(self, reduction: Reduce, outer: list[Var]) -> Expr:
        length, rows = reduction.var.extent, sizes.product(var.extent for var in outer)
        if not rows.free_symbols <= self.known or runs_down_columns(reduction, outer):
            return reduction
        are_few = sizes.minimum(sizes.floor_div(_ENOUGH_ROWS - 1, sizes.maximum(rows, 1)), 1)
        are_long = sizes.minimum(sizes.floor_div(length, _LEAST_CHUNKS * _ROW_CHUNK), 1)
        if are_few == 0 or sizes.at_most(length, _LEAST_CHUNKS * _ROW_CHUNK - 1):
            return reduction
        count = sizes.size(sizes.floor_div(length, _ROW_CHUNK) * are_few * are_long)
        shape = (count, *(var.extent for var in outer))  # So no loop has a row's totals to itself.
        number, *row = indices_of(shape)
        moved = dict(zip(outer, row, strict=True))
        part = _over(reduction, _ROW_CHUNK, lambda k: k + number * _ROW_CHUNK, moved)
        parts = self._stored(shape, part, order=[*range(1, len(shape)), 0])
        covered = count * _ROW_CHUNK
        rest = _over(reduction, sizes.maximum(length - covered, 0), lambda k: k + scalar.lift(covered))
        total = scalar.reduce(reduction.combine, count, lambda k: parts[(k, *outer)])
        return total if covered == length else scalar.apply(reduction.combine, total, rest)

    def _segment(self, reduction: Reduce, outer: list[Var]) -> Expr:
        """Chunks are cut from all the rows together. One counts only if it lies inside one segment."""
        start, stop = reduction.start, reduction.stop
        if not (isinstance(start, Load) and start.value in self.offsets):
            return reduction
        offsets, (segment,), length = start.value, start.indices, reduction.var.extent
        count = sizes.size(sizes.floor_div(length, _SEGMENT_CHUNK) * sizes.minimum(offsets.numel - 1, 1))
        if segment not in outer or stop is not offsets[segment + 1] or count == 0:
            return reduction
        if not count.free_symbols <= self.known:  # The host would have to wait for it.
            return reduction
        columns = [var for var in outer if var is not segment]
        shape = (count, *(var.extent for var in columns))
        number, *column = indices_of(shape)
        first = number * _SEGMENT_CHUNK
        following = self.b.once((offsets, count), lambda: self._following(offsets, count))[0, number]
        is_between = (following > 0) & (following < offsets.numel)
        is_inside = scalar.guard(is_between, offsets[following] >= first + _SEGMENT_CHUNK, False)
        moved = {segment: following - 1, **dict(zip(columns, column, strict=True))}
        part = _over(reduction, length, lambda k: k, moved, (first, first + _SEGMENT_CHUNK))
        parts = self._stored(shape, scalar.guard(is_inside, part, 0))

        low = scalar.apply("floor_div", start + (_SEGMENT_CHUNK - 1), _SEGMENT_CHUNK)
        high = scalar.apply("maximum", scalar.apply("floor_div", stop, _SEGMENT_CHUNK), low)
        covered = (high - low) * _SEGMENT_CHUNK

        def beside_the_chunks(k: Expr) -> Expr:
            return scalar.where(k < low * _SEGMENT_CHUNK, k, k + covered)

        rest = _over(reduction, length, beside_the_chunks, span=(start, stop - covered))
        total = scalar.reduce(reduction.combine, count, lambda k: parts[(k, *columns)], (low, high))
        return scalar.apply(reduction.combine, total, rest)

    def _following(self, offsets: Value, count: sizes.Size) -> Value:
        """For each chunk, the position of the first offset beyond its first row."""
        b = self.b
        edges = b.view(offsets, [sizes.ONE, offsets.numel], [offsets.numel, sizes.ONE], sizes.ZERO)
        firsts = b.map([1, count], torch.int64, lambda i: i[1] * _SEGMENT_CHUNK)
        firsts.strides = dense_strides(firsts.shape)
        return b.call("search", [b.value([1, count], torch.int64)], edges=edges, needles=firsts, right=True)[
            0
        ]

    def _stored(self, shape: Sequence[sizes.Size], body: Expr, order: Sequence[int] | None = None) -> Value:
        """Totals that need no other share a map."""
        parts, last = self.b.value(shape, body.dtype, order), self._last_map
        is_ready = last is not None and last is self.b.block.ops[-1] and last.result.shape == parts.shape
        if last is not None and is_ready and not any(load.value in last.results for load in loads([body])):
            last.results.append(parts)
            last.bodies.append(body)
        else:
            self._last_map = ir.Map([parts], [body])
            self.b.add(self._last_map)
        return parts


def _over(
    reduction: Reduce,
    extent: sizes.SizeLike,
    step: Callable[[Expr], Expr],
    moved: dict[Var, Expr] | None = None,
    span: tuple[Expr, Expr] | None = None,
) -> Expr:
    """The same terms, at the steps that `step` gives, and with other values for the outer variables."""

    def at(expr: Expr) -> Callable[[Expr], Expr]:
        return lambda k: scalar.substitute(expr, {**(moved or {}), reduction.var: step(k)})

    only = None if reduction.where is TRUE else at(reduction.where)
    return scalar.reduce(reduction.combine, extent, at(reduction.body), span, only)

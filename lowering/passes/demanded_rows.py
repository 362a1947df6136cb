"""Computes only the rows that a result depends on, where that spares a matmul or an attention some work.

A tensor with a demand becomes a compact one, with a row for each selected point. Its operation waits until
something needs it, since the mask or the index may be computed later than the layers that it applies to.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from latebind.lowering.analysis.demand import Demands, find_demands, row_wise_operand
from latebind.lowering.analysis.masks import HIDING_BIAS
from latebind.lowering.analysis.selections import Demand, Kept, Reached, Reason, Selection, Visible
from latebind.lowering.frontend.builder import Builder, Indices
from latebind.lowering.frontend.tensor_operations import broadcast_element
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import ORIGIN, Expr, Index, Load, can_fail, walk
from latebind.lowering.tensor_ir.sizes import Size
from latebind.lowering.tensor_ir.values import Value

# A matmul with fewer columns takes little longer than gathering its rows would.
_LEAST_COLUMNS = 16


def compute_demanded_rows(program: ir.Program, by_masks: bool) -> None:
    """Runs before fusion, while each map is one operator, and with no dead code to read other rows."""
    b = Builder.continuing(program)
    for block in list(ir.all_blocks(program.body)):
        if not any(map(_is_costly, block.ops)):
            continue
        demands = find_demands(block, by_masks)
        if chosen := _worth_compacting(block, demands):
            with b.region() as rewritten:
                _Compaction(b, demands).run(block.ops, chosen)
            block.ops = rewritten.ops


def _is_costly(op: ir.Op) -> bool:
    if not isinstance(op, ir.Call):
        return False
    if (layer := row_wise_operand(op)) is None:
        return op.routine == "attention"
    return sizes.estimate(op.result.shape[layer[1]]) >= _LEAST_COLUMNS


def _worth_compacting(block: ir.Block, demands: Demands) -> set[Value]:
    """The costly operations with a demand, all that follow them, and the maps that only they read."""
    candidates = [op for op in block.ops if op.tensors and op.tensors[0] in demands.of]
    chosen: set[Value] = set()
    for op in candidates:
        if _is_costly(op) or not chosen.isdisjoint(ir.own_tensors_read(op)):
            chosen.add(op.result)
    readers: dict[Value, list[ir.Op]] = defaultdict(list)
    for op in block.ops if chosen else ():
        for value in ir.tensors_read(op):
            readers[value].append(op)
    for op in reversed(candidates if chosen else []):
        is_private = all(reader.tensors and reader.tensors[0] in chosen for reader in readers[op.result])
        if isinstance(op, ir.Map) and is_private and not can_fail(op.bodies[0]):
            chosen.add(op.result)
    return chosen


@dataclass(frozen=True)
class _Points:
    """A selection at run time. `listed` has its points in order, unless they are all of its range."""

    selection: Selection
    listed: Value | None

    @property
    def count(self) -> Size:
        return self.selection.extent if self.listed is None else self.listed.shape[0]

    def __getitem__(self, number: Expr) -> Expr:
        return number if self.listed is None else self.listed[number]

    def evaluate(self, expr: Expr, number: Expr) -> Expr:
        return scalar.substitute(expr, {self.selection.point: self[number]})


class _Compaction:
    def __init__(self, b: Builder, demands: Demands) -> None:
        self.b, self.demands = b, demands
        self.compact: dict[Value, Value] = {}  # each is [points, *columns]

    def run(self, ops: Sequence[ir.Op], chosen: set[Value]) -> None:
        waiting: list[ir.Op] = []
        for op in ops:
            if op.tensors and op.tensors[0] in chosen:
                waiting.append(op)
                continue
            if wanted := chosen.intersection(ir.tensors_read(op)):
                for each in reversed(waiting):
                    if each.result in wanted:
                        wanted.update(ir.own_tensors_read(each))
                for each in waiting:
                    if each.result in wanted:
                        self.add_compact(each)
                waiting = [each for each in waiting if each.result not in wanted]
            self.add_whole(op)

    # Selections

    def points(self, selection: Selection) -> _Points:
        def build() -> _Points:
            reasons = [reason for reason in self.demands.ready if reason in selection.reasons]

            def is_selected(point: Expr) -> Expr:
                return functools.reduce(
                    operator.or_, (self.holds(each, selection, point) for each in reasons)
                )

            return _Points(selection, self.b.filter(selection.extent, is_selected) if reasons else None)

        return self.b.once(selection, build)

    def holds(self, reason: Reason, selection: Selection, point: Expr) -> Expr:
        if isinstance(reason, Kept):
            return scalar.substitute(reason.predicate, {selection.point: point})
        if isinstance(reason, Reached):
            return self.b.once((reason, selection.extent), lambda: self.marks(reason, selection.extent))[
                point
            ]
        shape = reason.batch, reason.keys
        return broadcast_element(self.visible_keys(reason), positions.unravel(point, shape), shape)

    def marks(self, reason: Reached, extent: Size) -> Value:
        origin, unmarked = self.points(reason.origin), self.b.full([extent], torch.bool, False)
        return self.b.scatter(
            unmarked, [origin.count], lambda i: ([origin.evaluate(reason.position, i[0])], True)
        )

    def visible_keys(self, reason: Visible) -> Value:
        """[batch, keys], either of which may be 1, as in the bias."""
        b, bias = self.b, reason.bias
        batch, heads, queries, keys = bias.shape

        def highest(i: Indices) -> Expr:
            return scalar.reduce("maximum", keys, lambda key: bias[(*i, key)])

        def is_seen(i: Indices) -> Expr:
            hidden = scalar.eq(bias[i], -math.inf)
            # A query that has only the lowest finite biases attends to all of their keys.
            if not reason.causal:
                hidden |= bias[i] - b.map(bias.shape[:3], bias.dtype, highest)[i[:3]] < HIDING_BIAS
            return ~hidden

        def by_any(i: Indices) -> Expr:
            def in_head(head: Expr) -> Expr:
                return scalar.reduce("maximum", queries, lambda query: is_seen((i[0], head, query, i[1])))

            return scalar.reduce("maximum", heads, in_head)

        return b.map([batch, keys], torch.bool, by_any)

    def number_of(self, point: Expr, points: _Points) -> Expr:
        """Where a point is in the list, or -1."""
        b, listed = self.b, points.listed
        if listed is None:
            return point
        if isinstance(point, Load) and point.value is listed:
            return point.indices[0]

        def build() -> Value:
            absent = b.full([points.selection.extent], torch.int64, -1)
            return b.scatter(absent, listed.shape, lambda i: ([listed[i]], i[0]), unique=True)

        return b.once(("numbers", listed), build)[point]

    # Reading

    def place_of(self, load: Load, point: Expr) -> tuple[Expr, ...]:
        """The indices in the compact tensor, for a reader that is at `point` of its own selection."""
        demand = self.demands.of[load.value]
        if demand.numbers_rows(load.value):
            point = demand.row_number(load.value, load.indices)
        number = self.number_of(point, self.points(demand.selection))
        return number, *(load.indices[dim] for dim in demand.column_dims)

    def gathered(self, value: Value, demand: Demand, element: Expr | None = None) -> Value:
        """The demanded rows as [points, *columns]. They are read, unless `element` computes them."""
        points = self.points(demand.selection)

        def at_point(i: Indices) -> Expr:
            number, columns = i[0], iter(i[1:])
            indices = tuple(next(columns) if at is None else points.evaluate(at, number) for at in demand.at)

            def redirected(expr: Expr) -> Expr:
                if isinstance(expr, Load) and expr.value in self.compact:
                    return self.compact[expr.value][self.place_of(expr, points[number])]
                return expr

            whole = Load(value, indices) if element is None else scalar.element(element, value.shape, indices)
            return scalar.rewriter(redirected)(whole)

        shape = [points.count, *(value.shape[dim] for dim in demand.column_dims)]
        return self.b.map(shape, value.dtype, at_point)

    # Operations

    def add_whole(self, op: ir.Op) -> None:
        def redirected(expr: Expr) -> Expr:
            if not (isinstance(expr, Load) and expr.value in self.compact):
                return expr
            read = self.demands.reads[op, expr]
            place = self.place_of(expr, read.point)
            element = self.compact[expr.value][place]
            if not read.is_masked:
                return element
            is_kept = place[0] >= 0
            element = scalar.guard(is_kept, element, 0)
            for check in (part for part in walk(expr.indices) if isinstance(part, Index)):
                element = scalar.require_in_range(check, element, unless=is_kept)
            return element

        if not self.compact.keys().isdisjoint(ir.own_tensors_read(op)):
            self.b.location, self.b.device = op.location, op.result.device
            op.replace_operands(scalar.rewriter(redirected))
            op.result.formula = None
        self.b.block.ops.append(op)

    def add_compact(self, op: ir.Op) -> None:
        self.b.location, self.b.device = op.location, op.result.device
        demand = self.demands.of[op.result]
        if isinstance(op, ir.Call):
            build = self.attention if op.routine == "attention" else self.product
            self.compact[op.result] = build(op, demand)
        elif can_fail(op.expressions[0]):
            self.add_whole(op)  # Eager checks every row.
        else:
            self.compact[op.result] = self.gathered(op.result, demand, op.expressions[0])

    def product(self, op: ir.Call, demand: Demand) -> Value:
        b, given = self.b, op.arguments
        rows = self.gathered(given["left" if op.routine == "matmul" else "images"], demand)
        (count, terms), columns = rows.shape, op.result.shape[demand.column_dims[0]]

        def weight(i: Indices) -> Expr:
            if op.routine == "matmul":
                return given["right"][ORIGIN, i[1], i[2]]
            return given["weight"][i[2], i[1], ORIGIN, ORIGIN, ORIGIN]

        (result,) = b.call(
            "matmul",
            [b.value([1, count, columns], op.result.dtype)],
            left=self.as_batch(rows),
            right=b.map([1, terms, columns], rows.dtype, weight),
            bias=given["bias"],
            frozen=given["frozen"],
        )
        return self.from_batch(result)

    def attention(self, op: ir.Call, demand: Demand) -> Value:
        b, given, keys = self.b, op.arguments, self.demands.keys.get(op)
        q, k, v = (given[name] for name in "qkv")
        extents = tuple(map(scalar.lift, (q.shape[0], q.shape[1], k.shape[1])))
        q, key_rows = self.as_batch(self.gathered(q, demand)), None
        # Keys that are computed in full anyway, as those of a cache are, stay where they lie.
        if keys is not None and (k in self.compact or v in self.compact):
            k, v = (self.as_batch(self.gathered(each, keys)) for each in (k, v))
            key_rows = self.points(keys.selection).listed
        (result,) = b.call(
            "selected_attention",
            [b.value([*q.shape[:3], v.shape[3]], op.result.dtype)],
            **given | {"q": q, "k": k, "v": v},
            query_rows=self.points(demand.selection).listed,
            key_rows=key_rows,
            extents=extents,
        )
        return self.from_batch(result)

    def as_batch(self, rows: Value) -> Value:
        return self.b.map([1, *rows.shape], rows.dtype, lambda i: rows[i[1:]])

    def from_batch(self, batch: Value) -> Value:
        return self.b.map(batch.shape[1:], batch.dtype, lambda i: batch[(ORIGIN, *i)])

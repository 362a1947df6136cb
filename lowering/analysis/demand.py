"""Finds the rows of each tensor that the results of a block depend on, by walking it backward.

A demand starts where a map reads only some rows: by a slice or an index, or under a mask. It passes through
whatever works row by row. Any other reader needs all of a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from latebind.lowering.analysis import masks, selections
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.analysis.selections import Demand, Kept, Reached, Reason, Selection, Visible
from latebind.lowering.tensor_ir import ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import (
    ORIGIN,
    TRUE,
    Expr,
    Guard,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    can_fail,
    indices_of,
    loads,
    vars_of,
    walk,
)
from latebind.lowering.tensor_ir.values import Value

# Indices that fail to simplify would grow with each layer.
_DEEPEST_INDEX = 12
# A slice that keeps more than this share of the rows does not repay copying them.
_LARGEST_SLICE = 0.75


@dataclass(frozen=True)
class Read:
    """How a map that runs over all its elements reads a tensor of which only some rows are needed."""

    point: Expr  # in the map's variables
    is_masked: bool  # whether it also reads at points outside the selection, to no effect


@dataclass
class Demands:
    of: dict[Value, Demand] = field(default_factory=dict)
    reads: dict[tuple[ir.Op, Load], Read] = field(default_factory=dict)
    # The keys and values that each attention needs, if not all.
    keys: dict[ir.Op, Demand] = field(default_factory=dict)
    # The position in the block from which each reason can be evaluated.
    ready: dict[Reason, int] = field(default_factory=dict)


def find_demands(block: ir.Block, by_masks: bool) -> Demands:
    """Without `by_masks`, no selection has a count that the block does not compute already."""
    found = _Walk(block, by_masks, lambda _: True).run()
    # A product with zero lets NaN through. That is given up only for the padding of an attention.
    padding = set().union(*(found.of[op.tensors[0]].selection.all_reasons() for op in found.keys))
    if all(reason in padding for reason in found.ready if isinstance(reason, Kept) and reason.by_product):
        return found
    return _Walk(block, by_masks, padding.__contains__).run()


class _Walk:
    def __init__(self, block: ir.Block, by_masks: bool, accepts_product: Callable[[Kept], bool]) -> None:
        self.block, self.by_masks, self.accepts_product = block, by_masks, accepts_product
        self.maps = {
            op.result: op.bodies[0] for op in block.ops if _is_single_map(op) and isinstance(op, ir.Map)
        }
        self.defined = {value for op in block.ops for value in op.tensors}
        self.pending: dict[Value, Demand | None] = {}  # None for every row
        self.found = Demands()

    def run(self) -> Demands:
        for position, op in reversed(list(enumerate(self.block.ops))):
            demand = self.pending.get(op.result) if len(op.tensors) == 1 else None
            if isinstance(op, ir.Map) and _is_single_map(op):
                needs = list(self.of_map(op, demand, position))
            elif isinstance(op, ir.Call) and demand is not None:
                needs = self.of_call(op, demand, position)
            else:
                needs = [(value, None) for value in ir.tensors_read(op)]
            for value, need in needs:
                self.add(value, need)
        return self.found

    def add(self, value: Value, need: Demand | None) -> None:
        if need is not None and not (value.dtype.is_floating_point and need.saves_work(value)):
            need = None
        if need is not None and value in self.pending:
            earlier = self.pending[value]
            need = earlier and self.merged(value, earlier, need)
        self.pending[value] = need

    def merged(self, value: Value, first: Demand, second: Demand) -> Demand | None:
        both = selections.shared(value, first, second)
        if both is None and self.by_masks:
            dims = [dim for dim in first.row_dims if dim in second.row_dims]
            if sizes.product(value.shape[dim] for dim in dims) != 1:
                first, second = (self.by_row_number(value, each.only_in(dims)) for each in (first, second))
                both = selections.shared(value, first, second)
        if both is None or any(self.found.ready[each] > both.deadline for each in both.selection.reasons):
            return None
        return both

    def by_row_number(self, value: Value, demand: Demand) -> Demand:
        numbered = demand.by_row_number(value)
        for reason in numbered.selection.reasons:
            if isinstance(reason, Reached) and reason.origin is demand.selection:
                self.note(reason, demand.deadline)
        return numbered

    def note(self, reason: Reason, position: int) -> frozenset[Reason]:
        self.found.ready[reason] = min(position, self.found.ready.get(reason, position))
        return frozenset([reason])

    # Maps

    def of_map(
        self, op: ir.Map, demand: Demand | None, position: int
    ) -> Iterator[tuple[Value, Demand | None]]:
        result, body = op.result, op.bodies[0]
        # A map that can fail must still visit every row, so it has to know the point of each.
        if demand is not None and can_fail(body) and not demand.numbers_rows(result):
            demand = None
        if demand is not None:
            self.found.of[result] = demand
        deciding = _deciding_loads(body)
        masked = masks.masked_loads(body, self.maps, self.defined) if self.by_masks and not demand else {}
        for load in loads([body]):
            if load in deciding or load.value not in self.defined or not load.value.dtype.is_floating_point:
                yield load.value, None
            elif demand is not None:
                yield load.value, self.passed_on(op, load, demand)
            elif load in masked:
                yield load.value, self.under_mask(op, load, masked[load], position)
            else:
                yield load.value, self.picked(op, load, position)

    def passed_on(self, op: ir.Map, load: Load, demand: Demand) -> Demand | None:
        indices = indices_of(op.result.shape)
        pairs = zip(indices, demand.at, strict=True)
        row = {var: index for var, index in pairs if isinstance(var, Var) and index is not None}
        self.found.reads[op, load] = Read(demand.row_number(op.result, indices), is_masked=True)
        return _through(op, load, row, demand.selection, demand.deadline)

    def under_mask(self, op: ir.Map, load: Load, mask: Kept, position: int) -> Demand | None:
        extent, row, point = _flattened([var for var in op.vars if var in mask.predicate.free])
        kept = replace(mask, predicate=scalar.substitute(mask.predicate, row))
        if kept.by_product and not self.accepts_product(kept):
            return None
        self.found.reads[op, load] = Read(point, is_masked=True)
        return _through(op, load, row, Selection(extent, self.note(kept, position)), position)

    def picked(self, op: ir.Map, load: Load, position: int) -> Demand | None:
        """The rows that a slice or an index takes."""
        value = load.value
        dims = _picked_dims(load)
        free = frozenset().union(*(load.indices[dim].free for dim in dims))
        if not dims or not free <= set(op.vars):
            return None
        extent, row, point = _flattened([var for var in op.vars if var in free])
        demand = _through(op, load, row, Selection(extent), position)
        if demand is None:
            return None
        demand = demand.only_in([*dims, *(dim for dim in range(value.rank) if value.shape[dim] == 1)])
        rows = demand.rows_in(value)
        if not loads(load.indices[dim] for dim in dims):
            if sizes.estimate(extent) > _LARGEST_SLICE * sizes.estimate(rows):
                return None
        elif not sizes.at_most(extent, rows):
            # An index may name more rows than there are. Then each row is computed once, as written.
            point = scalar.guard(scalar.lift(extent) < rows, point, demand.row_number(value, load.indices))
            demand = _at_most_every_row(value, demand)
        self.found.reads[op, load] = Read(point, is_masked=False)
        return demand

    # Library routines

    def of_call(self, op: ir.Call, demand: Demand, position: int) -> list[tuple[Value, Demand | None]]:
        needs: dict[str, Demand] = {}
        if op.routine == "attention" and self.by_masks:
            needs = self.of_attention(op, demand, position)
        elif (layer := row_wise_operand(op)) is not None:
            name, columns = layer
            rows = [dim for dim in range(op.result.rank) if dim != columns]
            if set(rows) <= set(demand.row_dims) and demand.only_in(rows).saves_work(op.result):
                needs[name] = self.found.of[op.result] = demand.only_in(rows)
        return [
            (value, needs.get(name))
            for name, argument in op.arguments.items()
            for value in ir.own_tensors_read(ir.Call([], op.routine, {name: argument}))
        ]

    def of_attention(self, op: ir.Call, demand: Demand, position: int) -> dict[str, Demand]:
        q, k, bias = (op.arguments[name] for name in ("q", "k", "bias"))
        if not {0, 1} <= set(demand.row_dims) or not demand.only_in([0, 1]).saves_work(op.result):
            return {}
        queries = self.found.of[op.result] = self.by_row_number(op.result, demand.only_in([0, 1]))
        if bias is None or not masks.may_hide_keys(bias, self.maps, self.defined):
            return {"q": queries}
        reasons = self.note(Visible(bias, k.shape[0], k.shape[1], op.arguments["causal"]), position)
        if q.shape[:2] == k.shape[:2]:  # All three then share their rows, as the layers before them will.
            reasons |= queries.selection.reasons
        keys = self.found.keys[op] = selections.numbered(k, [0, 1], reasons, demand.deadline)
        return {"q": queries, "k": keys, "v": keys}


def row_wise_operand(op: ir.Call) -> tuple[str, int] | None:
    """For a routine that multiplies each row by one matrix: the operand with the rows, and its columns."""
    if op.routine == "matmul":
        right = op.arguments["right"]
        batch, *_ = indices = indices_of(right.shape)
        return None if batch in right[indices].free else ("left", 2)
    if op.routine == "convolution":
        how = {name: list(ir.leaves(op.arguments[name])) for name in ("stride", "groups", "padding")}
        is_plain = all(positions.as_size(each) == 1 for each in how["stride"] + how["groups"])
        is_pointwise = sizes.product(op.arguments["weight"].shape[2:]) == 1
        if is_plain and is_pointwise and set(how["padding"]) == {ORIGIN} and not op.arguments["transposed"]:
            return "images", 1
    return None


def _is_single_map(op: ir.Op) -> bool:
    return isinstance(op, ir.Map) and len(op.results) == 1


def _flattened(variables: list[Var]) -> tuple[sizes.Size, dict[Var, Expr], Expr]:
    """The number of points that these variables span, their values at a point, and the point from them."""
    extents = [var.extent for var in variables]
    extent = sizes.product(extents)
    values = positions.unravel(selections.point_in(extent), extents)
    return extent, dict(zip(variables, values, strict=True)), positions.ravel(variables, extents)


def _deciding_loads(body: Expr) -> set[Load]:
    """The loads that say where others read or whether the map fails. They must be right in every row."""
    roots: list[Expr] = []
    fails = can_fail(body)
    for part in walk([body]):
        if isinstance(part, Load | Index):
            roots += part.children
        elif isinstance(part, Require) or (fails and isinstance(part, Guard)):
            roots.append(part.condition)
        elif fails and isinstance(part, Reduce):
            roots += [part.start, part.stop, part.where]
    return set(loads(roots))


def _reads_in_every_row(op: ir.Map, row: frozenset[Var]) -> bool:
    """If not, a load may be in range only because some row skips it."""
    loops = [var for var in vars_of(op.result.shape) if var not in row]
    conditions = []
    for part in walk(op.bodies):
        if isinstance(part, Guard):
            conditions.append(part.condition)
        elif isinstance(part, Reduce):
            if part.var in op.vars or part.where is not TRUE or not Loop.of(part).is_whole:
                return False
            loops.append(part.var)
    by_column = all(condition.free and condition.free.isdisjoint(row) for condition in conditions)
    return by_column and all(sizes.at_most(1, var.extent) for var in loops)


def _through(
    op: ir.Map, load: Load, row: dict[Var, Expr], selection: Selection, deadline: int
) -> Demand | None:
    """What a load needs when the map's variables in `row` take these values."""
    at = [scalar.substitute(index, row) if index.free <= row.keys() else None for index in load.indices]
    given = [index for index in at if index is not None]
    moves = selection.extent == 1 or any(index.free for index in given)
    if not moves or any(index.depth > _DEEPEST_INDEX for index in given):
        return None
    return Demand(selection, tuple(at), deadline) if _reads_in_every_row(op, frozenset(row)) else None


def _picked_dims(load: Load) -> list[int]:
    """The dimensions that make up a row, if the load leaves out some rows. One is always left for columns."""

    def is_partial(dim: int) -> bool:
        index, extent = load.indices[dim], load.value.shape[dim]
        visited = sizes.product(var.extent for var in index.free)
        return bool(loads([index])) or (
            visited != extent and sizes.estimate(visited) < sizes.estimate(extent)
        )

    dims = [dim for dim in range(load.value.rank) if load.value.shape[dim] != 1]
    partial = list(filter(is_partial, dims))
    if partial[:1] in ([], dims[-1:]):
        return []
    rows = [dim for dim in dims if dim <= partial[0] or dim in partial]
    return rows[:-1] if rows == dims else rows


def _at_most_every_row(value: Value, demand: Demand) -> Demand:
    old, rows = demand.selection, demand.rows_in(value)
    selection = Selection(sizes.minimum(old.extent, rows))
    extents = [value.shape[dim] for dim in demand.row_dims]
    in_order = dict(zip(demand.row_dims, positions.unravel(selection.point, extents), strict=True))
    at = (
        None
        if index is None
        else scalar.guard(
            scalar.lift(old.extent) < rows,
            scalar.substitute(index, {old.point: selection.point}),
            in_order[dim],
        )
        for dim, index in enumerate(demand.at)
    )
    return Demand(selection, tuple(at), demand.deadline)

"""Copies an operand that every row reads with gaps, so that the rows read it a vector at a time.

In a table of all pairs, such as overlaps of boxes or distances of points, `b[j, k]` becomes `packed[k, j]`.
"""

from __future__ import annotations

from collections.abc import Sequence

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.accesses import jumps, row_widths
from latebind.lowering.analysis.placement import Loop
from latebind.lowering.tensor_ir import bounds, ir, positions, scalar, sizes
from latebind.lowering.tensor_ir.expr import Expr, Load, Var, can_fail, indices_of, loads
from latebind.lowering.tensor_ir.values import Value, dense_strides

# With fewer rows or columns than this, the copy is not repaid.
_LEAST_EXTENT = 32


def pack_operands(program: ir.Program) -> None:
    for block in ir.all_blocks(program.body):
        block.ops = [each for op in block.ops for each in (*_copies_for(op), op)]


def _copies_for(op: ir.Op) -> list[ir.Map]:
    """Changes `op` to read them."""
    if isinstance(op, ir.Map) and len(op.results) == 1 and op.result.rank > 1:
        if op.result.strides is None or op.result.strides[-1] != 1 or len(op.vars) < 2:
            return []
        op.bodies[0], copies = _packed(op, op.bodies[0], op.vars)
        return copies
    if (
        isinstance(op, ir.Filter)
        and (width := next(iter(row_widths(op.var, [op.predicate])), None)) is not None
    ):
        row, column = Var(-1, sizes.floor_div(op.var.extent, width)), Var(-2, width)
        by_rows = scalar.substitute(op.predicate, {op.var: row * width + column})
        predicate, copies = _packed(op, by_rows, (row, column))
        if copies:
            flat = {row: positions.quotient(op.var, width), column: positions.remainder(op.var, width)}
            op.predicate = scalar.substitute(predicate, flat)
        return copies
    return []


def _packed(op: ir.Op, body: Expr, loops: Sequence[Var]) -> tuple[Expr, list[ir.Map]]:
    column, copies = loops[-1], []
    packed: dict[Expr, Expr] = {}
    for load, contexts in placement.place([(body, placement.loops_over(loops))]).items():
        always_runs = all(isinstance(frame, Loop) and frame.is_whole for each in contexts for frame in each)
        if always_runs and isinstance(load, Load) and _repays_a_copy(load, loops) and _is_safe_alone(load):
            own = [*sorted(load.free - {column}, key=lambda var: var.level), column]
            shape = tuple(var.extent for var in own)
            copy = Value(load.value.dtype, shape, load.value.device, dense_strides(shape))
            element = scalar.substitute(load, dict(zip(own, indices_of(shape), strict=True)))
            copies.append(ir.Map([copy], [element], location=op.location))
            packed[load] = copy[tuple(own)]
    return (scalar.rewriter(lambda expr: packed.get(expr, expr))(body) if packed else body), copies


def _repays_a_copy(load: Load, loops: Sequence[Var]) -> bool:
    column = loops[-1]
    readings = sizes.product(var.extent for var in loops if var not in load.free)
    # Each variable must walk a dimension of its own, or the copy could be far larger than the operand.
    moving = [index for index in load.indices if index.free]
    is_compact = len(moving) == len(load.free) and all(len(index.free) == 1 for index in moving)
    return (
        column in load.free
        and is_compact
        and min(sizes.estimate(readings), sizes.estimate(column.extent)) >= _LEAST_EXTENT
        and jumps([placement.address(load)], column) > 0
    )


def _is_safe_alone(load: Load) -> bool:
    """The copy is made even if there is no row, and then `x[0]` may not exist."""
    return not can_fail(load) and all(
        index.free or bounds.within(index, extent)
        for each in loads([load])
        for index, extent in zip(each.indices, each.value.shape, strict=True)
    )

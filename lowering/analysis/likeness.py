"""Which operations do the same work on different data, as the steps of an unrolled loop over experts do."""

from __future__ import annotations

from collections.abc import Hashable, Set

from latebind.lowering.analysis import placement
from latebind.lowering.tensor_ir import ir, sizes
from latebind.lowering.tensor_ir.sizes import Symbol


def kind_of(op: ir.Op, late: Set[Symbol]) -> Hashable | None:
    """Equal for filters, or for work on a `late` number of rows, that one line gave more than once."""
    if isinstance(op, ir.Filter):
        return "filter", str(op.location), op.var.extent
    if isinstance(op, ir.Map | ir.Scatter):
        extents, work = op.own_sizes, placement.cost(op.expressions)
    elif isinstance(op, ir.Call) and op.routine == "matmul":
        extents, work = op.result.shape, 0
    else:
        return None
    if all(late.isdisjoint(extent.free_symbols) for extent in extents):
        return None
    return type(op).__name__, str(op.location), tuple(map(sizes.static, extents)), work

"""Reshapes a kernel's loops for the CPU, so that the innermost is worth vectorising."""

from __future__ import annotations

import torch

from latebind.codegen.schedule import nests
from latebind.codegen.schedule.cpu.vectorising import reductions_over, varying_with
from latebind.codegen.schedule.nests import Nest
from latebind.lowering.analysis.accesses import row_widths
from latebind.lowering.tensor_ir import ir, positions, sizes
from latebind.lowering.tensor_ir.expr import Apply, Load, Var, walk

_MOST_UNROLLED = 4


def cpu_nest(op: ir.Kernel) -> Nest:
    nest = nests.nest_of(op)
    if isinstance(op, ir.Filter):
        return _by_rows(nest)
    if len(nest.vars) < 2 or isinstance(op, ir.Scan):
        return nest
    if _stacks_columns(nest):
        return nests.with_last_loop_unrolled(nest.with_loops(nest.vars[::-1], {}))
    if _can_unroll(nest, nest.vars[-1]) and not _fills_a_short_vector(nest):
        return nests.with_last_loop_unrolled(nest)
    return nest


def _by_rows(nest: Nest) -> Nest:
    """A filter that needs its position's coordinates runs along each row, and divides only once for it."""
    (var,) = nest.vars
    for width in row_widths(var, nest.expressions):
        if not sizes.at_most(width, _MOST_UNROLLED):
            row, column = Var(-1, sizes.floor_div(var.extent, width)), Var(-2, width)
            return nest.with_loops((row, column), {var: row * width + column})
    return nest


def _can_unroll(nest: Nest, var: Var) -> bool:
    is_short = 0 < (sizes.static(var.extent) or 0) <= _MOST_UNROLLED
    return is_short and len(nest.writes) <= _MOST_UNROLLED and not reductions_over(var, nest.expressions)


def _stacks_columns(nest: Nest) -> bool:
    """Whether a short outer loop chooses among expressions, as it does among the coordinates of `nonzero`."""
    first = nest.vars[0]
    return (
        isinstance(nest.op, ir.Map)
        and len(nest.vars) == 2
        and all(nest.depth_of(write) == 2 for write in nest.writes)
        and _can_unroll(nest, first)
        and any(
            isinstance(e, Apply) and e.function == "eq" and first in e.arguments
            for e in walk(nest.expressions)
        )
    )


def _fills_a_short_vector(nest: Nest) -> bool:
    """Whether the innermost loop is plain arithmetic on rows of four floats, such as points or boxes."""
    var, writes = nest.vars[-1], nest.writes_at(len(nest.vars))
    parts = varying_with(var, [e for w in writes for e in (w.where, w.value)], lambda e: isinstance(e, Load))
    accesses = [*(Load(w.target, (w.address,)) for w in writes), *(p for p in parts if isinstance(p, Load))]
    return (
        var.extent == 4
        and var not in nest.ordered
        and all(isinstance(part, Apply | Load) for part in parts)
        and all(a.value.dtype == torch.float32 for a in accesses)
        and all(positions.stride_along(a.indices[0], var) == 1 for a in accesses)
    )

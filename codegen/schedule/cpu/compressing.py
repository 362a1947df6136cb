"""Decides which masked reductions first compress their operands, so that no lane computes a dropped term."""

from __future__ import annotations

from collections.abc import Callable

import torch

from latebind.codegen.schedule.cpu.vectorising import SHORT_REDUCTION, varying_with
from latebind.codegen.schedule.grouping import Group
from latebind.lowering.analysis import placement
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.expr import Apply, Convert, Expr, Load, walk

# The work on each term that repays compressing one operand: about one `exp` or `log`.
_COST_OF_AN_OPERAND = 16
_MOST_OPERANDS = 4


def operands_to_compress(group: Group, is_in_a_row: Callable[[Expr], bool]) -> list[Expr]:
    """What the terms are computed from, or nothing if they should be computed under the mask."""
    var, where = group[0].var, group[0].where
    if var not in where.free or sizes.at_most(var.extent, SHORT_REDUCTION):
        return []
    tested = set(walk([where]))

    def is_operand(expr: Expr) -> bool:
        return isinstance(expr, Load) or expr in tested or is_in_a_row(expr)

    parts = varying_with(var, [reduction.body for reduction in group], is_operand)
    operands = list(filter(is_operand, parts))
    arithmetic = [part for part in parts if part not in operands]
    if not all(isinstance(part, Apply | Convert) for part in arithmetic):
        return []
    if len(operands) > _MOST_OPERANDS or any(each.dtype != torch.float32 for each in operands):
        return []
    return operands if sum(map(placement.own_cost, arithmetic)) >= _COST_OF_AN_OPERAND * len(operands) else []

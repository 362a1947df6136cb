"""Recognises masks: the conditions of `where`, factors that are 0 or 1, and the biases of attention."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from latebind.lowering.analysis import placement
from latebind.lowering.analysis.selections import Kept
from latebind.lowering.tensor_ir import scalar
from latebind.lowering.tensor_ir.expr import Apply, Const, Convert, Expr, Load, Reduce, can_fail, loads, walk
from latebind.lowering.tensor_ir.values import Value

# A key whose bias is this far below the best one gets a weight of exactly 0. Libraries use -inf, or else
# the lowest finite number.
HIDING_BIAS = -1e30
_MOST_COST = 12

Bodies = Mapping[Value, Expr]


def masked_loads(body: Expr, maps: Bodies, defined: Collection[Value]) -> dict[Load, Kept]:
    """The loads of a map that matter only where a condition holds. `defined` has the block's own tensors."""
    while isinstance(body, Convert):
        body = body.operand
    sides: list[tuple[Expr, Kept, list[Expr]]] = []
    if isinstance(body, Apply) and body.function == "where":
        condition, then, otherwise = body.arguments
        test = _from_integers(condition, maps, defined)
        test = condition if test is None else test
        if loads([test]) and not can_fail(test) and not _has_loop(test):
            sides = [(then, Kept(test), [condition, otherwise]), (otherwise, Kept(~test), [condition, then])]
    elif isinstance(body, Apply) and body.function == "mul" and body.dtype.is_floating_point:
        for factor, other in (body.arguments, body.arguments[::-1]):
            mask = _from_integers(factor, maps, defined)
            if mask is not None and loads([mask]) and mask.free < other.free:
                sides.append((other, Kept(scalar.ne(mask, 0), by_product=True), [factor]))
    return {
        load: kept
        for side, kept, rest in sides
        for load in loads([side])
        if kept.predicate.free and load not in loads(rest)
    }


def _from_integers(element: Expr, maps: Bodies, defined: Collection[Value]) -> Expr | None:
    """`element` in terms of integer tensors and inputs, which shows the variables that it really has."""

    def expanded(expr: Expr) -> Expr:
        if isinstance(expr, Load) and (body := maps.get(expr.value)) is not None:
            sources = [load.value for load in loads([body])]
            is_step = len(sources) == 1 and (
                not sources[0].dtype.is_floating_point or expr.dtype.is_floating_point
            )
            if is_step and placement.cost([body]) <= 4 and not can_fail(body) and not _has_loop(body):
                return expand(scalar.element(body, expr.value.shape, expr.indices))
        return expr

    expand = scalar.rewriter(expanded)
    found = expand(element)
    floats = [load for load in loads([found]) if load.value.dtype.is_floating_point]
    if any(load.value in defined or load.value.frozen or len(load.free) < 2 for load in floats):
        return None
    return None if placement.cost([found]) > _MOST_COST or can_fail(found) or _has_loop(found) else found


def may_hide_keys(bias: Value, maps: Bodies, defined: Collection[Value]) -> bool:
    """Whether a bias is worth searching for hidden keys. A learned one is not."""
    source = bias.formula.value if isinstance(bias.formula, Load) else bias
    if source not in defined:
        return not source.frozen
    pending, seen = [bias], {bias}
    while pending:
        for part in walk([maps[value]] if (value := pending.pop()) in maps else []):
            if isinstance(part, Const) and part.value <= HIDING_BIAS:
                return True
            if isinstance(part, Load) and part.value.dtype.is_floating_point and part.value not in seen:
                seen.add(part.value)
                pending.append(part.value)
    return False


def _has_loop(body: Expr) -> bool:
    return any(isinstance(part, Reduce) for part in walk([body]))

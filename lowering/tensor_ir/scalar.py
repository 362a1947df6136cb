"""Constructors of scalar expressions, which simplify as they build, and rewriting on top of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from latebind.lowering.tensor_ir import bounds, dtypes, positions, sizes
from latebind.lowering.tensor_ir.dtypes import Number
from latebind.lowering.tensor_ir.expr import (
    FALSE,
    ORIGIN,
    TRUE,
    Affine,
    Apply,
    Const,
    Convert,
    Division,
    Expr,
    ExprLike,
    Failure,
    Guard,
    Index,
    Load,
    Reduce,
    Require,
    Var,
    indices_of,
    loads,
    walk,
)
from latebind.lowering.tensor_ir.functions import FUNCTIONS
from latebind.lowering.tensor_ir.nodes import CONSTRUCTORS
from latebind.lowering.tensor_ir.sizes import Size, SizeLike
from latebind.lowering.tensor_ir.values import Value
from latebind.lowering.torch_private import outside_tracing

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
# Levels below zero name variables that are still being built, so they clash with no other.
_unfinished_levels = itertools.count(-1, -1)


def const(value: Number, dtype: torch.dtype) -> Expr:
    """`value` as it is after being stored as `dtype`."""
    if dtype == torch.bool:
        return Const(bool(value), dtype)
    if dtype.is_floating_point:
        return Const(
            _compute(lambda x: x.to(dtype), [Const(float(value), torch.float64)]), dtypes.computed(dtype)
        )
    if isinstance(value, float):
        value = _compute(lambda x: x.to(dtype), [Const(value, torch.float64)])
    return Const(dtypes.wrap_integer(int(value), dtype), dtypes.computed(dtype))


def _compute(function: Callable[..., torch.Tensor], operands: Sequence[Const]) -> Number:
    with outside_tracing():
        return function(*(torch.tensor(c.value, dtype=c.dtype, device="cpu") for c in operands)).item()


def lift(value: ExprLike) -> Expr:
    """A number or a size as an expression: bool, int64 or float64, as in Python."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | float):
        return Const(value, torch.bool if isinstance(value, bool) else torch.float64)
    return positions.from_size(value)


def cast(value: ExprLike, dtype: torch.dtype) -> Expr:
    """`value` as it is after being stored as `dtype` and loaded again."""
    expr = lift(value)
    if isinstance(expr, Const):
        return const(expr.value, dtype)
    if isinstance(expr, Load) and expr.value.dtype == dtype:
        return expr
    if isinstance(expr, Convert) and expr.target == dtype:
        return expr
    wide = dtypes.computed(dtype)
    exact = expr.dtype == torch.bool
    if expr.dtype != wide:
        expr = Convert(expr, wide)
    return expr if dtype == wide or exact else Convert(expr, dtype)


def _unify(operands: Sequence[ExprLike]) -> list[Expr]:
    """Numbers and sizes take the dtype of the expressions beside them, which must agree."""
    given = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(given) > 1:
        raise TypeError(f"operands of different dtypes: {sorted(map(str, given))}")
    if not given:
        given = {lift(operand).dtype for operand in operands}
    dtype = next(d for d in (torch.float64, torch.int64, *given) if d in given)
    return [cast(operand, dtype) for operand in operands]


def apply(function: str, *operands: ExprLike) -> Expr:
    if function == "where":
        return where(*operands)
    arguments = _unify(operands)
    dtype = arguments[0].dtype
    if dtype == torch.bool:
        function = _ON_BOOLS.get(function, function)
        if function in ("lt", "le"):
            return apply("and" if function == "lt" else "or", ~arguments[0], arguments[1])
    result_type = torch.bool if FUNCTIONS[function].predicate else dtype
    if dtype == torch.int64 and (simple := _on_positions(function, arguments)) is not None:
        return simple
    constants = [argument for argument in arguments if isinstance(argument, Const)]
    if len(constants) == len(arguments):
        return Const(_compute(FUNCTIONS[function].reference, constants), result_type)
    if (simple := _without_neutral(function, arguments)) is not None:
        return simple
    return Apply(function, tuple(arguments), result_type)


def _on_positions(function: str, arguments: Sequence[Expr]) -> Expr | None:
    if function == "neg":
        return positions.affine([(arguments[0], -1)])
    if len(arguments) != 2:
        return None
    a, b = arguments
    first, second = positions.as_size(a), positions.as_size(b)
    if function in ("add", "sub"):
        return positions.affine([(a, 1), (b, 1 if function == "add" else -1)])
    if function == "mul" and (first is not None or second is not None):
        return positions.affine([(b, first) if first is not None else (a, second)])
    if function in ("floor_div", "trunc_div", "remainder", "fmod"):
        if second is not None and sizes.at_most(1, second) and bounds.is_nonnegative(a):
            return (positions.quotient if function.endswith("div") else positions.remainder)(a, second)
        return None
    if function in ("minimum", "maximum") and first is not None and second is not None:
        return positions.from_size(getattr(sizes, function)(first, second))
    return _by_order(function, a, b) if function in ("lt", "le", "eq", "ne", "minimum", "maximum") else None


def _by_order(function: str, a: Expr, b: Expr) -> Expr | None:
    """The result of a comparison, a minimum or a maximum, if the bounds of its arguments decide it."""
    decided: dict[str, Expr] = {}
    if _precedes(a, b, 1):
        decided = {"lt": TRUE, "le": TRUE, "eq": FALSE, "ne": TRUE, "minimum": a, "maximum": b}
    elif _precedes(b, a, 1):
        decided = {"lt": FALSE, "le": FALSE, "eq": FALSE, "ne": TRUE, "minimum": b, "maximum": a}
    elif a is b:
        decided = {"lt": FALSE, "le": TRUE, "eq": TRUE, "ne": FALSE, "minimum": a, "maximum": a}
    elif function != "lt" and _precedes(a, b, 0):
        decided = {"le": TRUE, "minimum": a, "maximum": b}
    elif _precedes(b, a, 0):
        decided = {"lt": FALSE, "minimum": b, "maximum": a}
    return decided.get(function)


def _precedes(a: Expr, b: Expr, gap: int) -> bool:
    high, low = bounds.of(a).high, bounds.of(b).low
    return high is not None and low is not None and sizes.at_most(high + gap, low)


def _without_neutral(function: str, arguments: Sequence[Expr]) -> Expr | None:
    first, last = arguments[0], arguments[-1]
    if function == "not" and isinstance(first, Apply) and first.function == "not":
        return first.arguments[0]
    for constant, other in ((last, first), (first, last)):
        if not isinstance(constant, Const):
            continue
        if function in ("and", "or") and constant.dtype == torch.bool:
            return other if constant.value == (function == "and") else constant
        if constant.value == 1 and (function == "mul" or (function == "div" and constant is last)):
            return other
    return None


def eq(a: ExprLike, b: ExprLike) -> Expr:
    return apply("eq", a, b)


def ne(a: ExprLike, b: ExprLike) -> Expr:
    return apply("ne", a, b)


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    return apply("minimum", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    return apply("maximum", a, b)


def where(condition: ExprLike, then: ExprLike, otherwise: ExprLike) -> Expr:
    """A choice between two values that are both safe to evaluate."""
    test, (a, b) = lift(condition), _unify([then, otherwise])
    if isinstance(test, Const):
        return a if test.value else b
    return a if a is b else Apply("where", (test, a, b), a.dtype)


def guard(condition: ExprLike, then: ExprLike, otherwise: ExprLike) -> Expr:
    """A choice whose sides may load out of range, or fail, when they are not taken."""
    test, (a, b) = lift(condition), _unify([then, otherwise])
    if isinstance(test, Const):
        return a if test.value else b
    return where(test, a, b) if not (a.children or b.children) else Guard(test, a, b)


def load(value: Value, indices: Sequence[ExprLike]) -> Expr:
    general = Load(value, indices_of(value.shape)) if value.formula is None else value.formula
    return element(general, value.shape, [lift(index) for index in indices])


def element(body: Expr, shape: Sequence[Size], indices: Sequence[Expr]) -> Expr:
    """`body`, which is written for `indices_of(shape)`, at other indices."""
    pairs = list(zip(indices_of(shape), indices, strict=True))
    result = substitute(body, {var: index for var, index in pairs if isinstance(var, Var)})
    # An index must be in range even where the element is the same for every index.
    for ignored in (index for var, index in pairs if var not in body.free):
        for check in (part for part in walk([ignored]) if isinstance(part, Index)):
            result = require_in_range(check, result)
    return result


def require_in_range(check: Index, operand: Expr, unless: Expr = FALSE) -> Expr:
    """`operand`, which fails as `check` would although it does not use that index."""
    lowest = -check.size if check.wrap_negative else sizes.ZERO
    inside = (check.position >= lowest) & (check.position < check.size)
    failure = Failure(check.failure.error, "an index is out of bounds", check.failure.location)
    return require(unless | inside, operand, failure)


def checked_index(position: Expr, size: Size, wrap_negative: bool, failure: Failure) -> Expr:
    position = cast(position, torch.int64)
    if bounds.within(position, size):
        return position
    return Index(position, size, wrap_negative and not bounds.is_nonnegative(position), failure)


def require(condition: Expr, operand: Expr, failure: Failure) -> Expr:
    return operand if condition is TRUE else Require(condition, operand, failure)


def reduce(
    combine: str,
    extent: SizeLike,
    body: Callable[[Expr], ExprLike],
    span: tuple[ExprLike, ExprLike] | None = None,
    only: Callable[[Expr], Expr] | None = None,
) -> Expr:
    """Combines `body(k)` over [0, extent), or over a span within it, where `only(k)` holds."""
    var = Var(next(_unfinished_levels), sizes.size(extent))
    start, stop = map(lift, span or (0, var.extent))
    return bind(combine, var, start, stop, only(var) if only else TRUE, lift(body(var)))


def bind(combine: str, var: Var, start: Expr, stop: Expr, only: Expr, body: Expr) -> Expr:
    """A reduction whose variable gets the first free level, so that equal reductions are one node."""
    nothing = const(dtypes.identity(combine, body.dtype), body.dtype)
    if var.extent == 0 or only is FALSE:
        return nothing
    if start is ORIGIN and positions.as_size(stop) == 1:
        return substitute(guard(only, body, nothing), {var: ORIGIN})
    if isinstance(start, Load) and start.indices:
        only, body = (_inside_segment(part, var, start) for part in (only, body))
    bound = _variable_after(start.free | stop.free | ((only.free | body.free) - {var}), var.extent)
    if bound is not var:
        only, body = (substitute(part, {var: bound}) for part in (only, body))
    return Reduce(combine, bound, start, stop, only, body)


def _variable_after(outer: frozenset[Var], extent: Size) -> Var:
    return Var(max([-1, *(var.level for var in outer)]) + 1, extent)


def _inside_segment(expr: Expr, row: Var, start: Load) -> Expr:
    """In a loop over the rows of one segment, every row's segment is that one."""
    lookups = [
        found for found in loads([expr]) if found.value.segments_of is start.value and found.indices == (row,)
    ]
    if not lookups or row in start.free:
        return expr
    return replace(expr, dict.fromkeys(lookups, start.indices[0]))


def rebuild(expr: Expr, children: Sequence[Expr]) -> Expr:
    """`expr` with other children, simplified again."""
    if all(new is old for new, old in zip(children, expr.children, strict=True)):
        return expr
    match expr:
        case Affine(terms, constant):
            return positions.affine(zip(children, (scale for _, scale in terms), strict=True), constant)
        case Division(_, divisor, wants_remainder):
            return (positions.remainder if wants_remainder else positions.quotient)(children[0], divisor)
        case Load(value):
            return Load(value, tuple(children))
        case Apply(function):
            return apply(function, *children)
        case Convert(_, target):
            return cast(children[0], target)
        case Guard():
            return guard(*children)
        case Index(_, size, wrap_negative, failure):
            return checked_index(children[0], size, wrap_negative, failure)
        case Require(_, _, failure):
            return require(children[0], children[1], failure)
        case Reduce(combine, var):
            return bind(combine, var, *children)
    raise TypeError(f"{type(expr).__name__} has no children")


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Applies `rule` to every node, from the leaves up. It must bring in no new free variable."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = rule(rebuild(expr, [rewrite(child) for child in expr.children]))
        return done[expr]

    return rewrite


def substitute(expr: Expr, replacements: Mapping[Var, Expr]) -> Expr:
    return replace(expr, {var: new for var, new in replacements.items() if new is not var})


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replaces nodes that have free variables, all at once, renaming reductions' to avoid capture."""
    affected = frozenset().union(*(old.free for old in replacements))
    done = dict(replacements)

    def visit(expr: Expr) -> Expr:
        if not expr.free & affected:
            return expr
        if expr not in done:
            if isinstance(expr, Reduce):
                done[expr] = visit_reduction(expr)
            else:
                done[expr] = rebuild(expr, [visit(child) for child in expr.children])
        return done[expr]

    def visit_reduction(expr: Reduce) -> Expr:
        inner = {old: new for old, new in replacements.items() if old.free <= expr.free - {expr.var}}
        var = _variable_after(expr.free.union(*(new.free for new in inner.values())), expr.var.extent)
        if var is not expr.var:
            inner[expr.var] = var
        only, body = (replace(part, inner) for part in (expr.where, expr.body))
        return bind(expr.combine, var, visit(expr.start), visit(expr.stop), only, body)

    return visit(root)


CONSTRUCTORS.update(apply=apply, load=load)

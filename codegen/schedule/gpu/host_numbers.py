"""The scalar expressions that a GPU's host evaluates itself, with Python's numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from latebind.codegen.loops import host, terms
from latebind.codegen.loops.terms import Call, Extent, Local, Term
from latebind.lowering.tensor_ir.expr import Affine, Apply, Const, Convert, Division, Expr, Guard, Load, walk
from latebind.lowering.tensor_ir.printer import INFIX
from latebind.lowering.tensor_ir.values import Value, storage_of

_PYTHON_TYPES = (torch.bool, torch.int64, torch.float64)
_NAMED = "floor_div remainder minimum maximum floor ceil trunc sqrt where neg not abs"
_FUNCTIONS = frozenset([*INFIX, *_NAMED.split()])


def is_evaluable(expr: Expr, is_number: Callable[[Value], bool]) -> bool:
    """Whether Python can compute it, once the host knows its symbols."""

    def is_simple(part: Expr) -> bool:
        match part:
            case Load(value):
                return is_number(value)
            case Apply(function, arguments):
                return function in _FUNCTIONS and all(given.dtype in _PYTHON_TYPES for given in arguments)
            case Convert(_, target):
                return target in _PYTHON_TYPES
        return isinstance(part, Const | Affine | Division | Guard)

    return all(map(is_simple, walk([expr])))


def host_term(expr: Expr, received: Mapping[Expr, Local]) -> Term:
    """`received` has the numbers that the device has computed for the host."""

    def term(part: Expr) -> Term:
        if part in received:
            return received[part]
        match part:
            case Const(value):
                return terms.Literal(value, part.dtype)
            case Affine((), constant):
                return Extent(constant)
            case Affine(parts, constant):
                return terms.Linear([(term(atom), Extent(scale)) for atom, scale in parts], Extent(constant))
            case Division(position, divisor, remainder):
                function = "remainder" if remainder else "floor_div"
                return Call(function, [term(position), Extent(divisor)], torch.int64)
            case Load(value):
                return host.HeldBy(storage_of(value), part.dtype)
            case Convert(operand, target):
                return terms.Cast(term(operand), target)
            case Guard():  # The host's `where` evaluates only the side that it takes.
                return terms.select(*map(term, part.children))
            case Apply(function, arguments):
                return Call(function, [term(argument) for argument in arguments], part.dtype)
        raise TypeError(f"the host cannot evaluate {type(part).__name__}")

    return term(expr)

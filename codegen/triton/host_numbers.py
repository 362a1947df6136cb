"""Prints the scalar expressions that the host evaluates itself, as Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from latebind.codegen.triton import syntax
from latebind.lowering import sizes
from latebind.lowering.expr import Affine, Apply, Const, Convert, Division, Expr, Guard, Load, walk
from latebind.lowering.printer import INFIX, affine_text, bracketed
from latebind.lowering.sizes import Size
from latebind.lowering.values import Value

_PYTHON_TYPES = {torch.bool: "bool", torch.int64: "int", torch.float64: "float"}
_CALLED = frozenset(["div", "floor_div", "remainder", "minimum", "maximum", "floor", "ceil", "trunc", "sqrt"])
_FUNCTIONS = frozenset([*INFIX, *_CALLED, "where", "neg", "not", "abs"])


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


def size_text(size: Size, symbol: Callable[[sizes.Symbol], str] = lambda symbol: symbol.name) -> str:
    return sizes.to_text(size, symbol, ("numbers.floor_div", "min", "max"))


def number_text(expr: Expr, known: Mapping[Expr, str], memory: Callable[[Value], str]) -> str:
    def text(part: Expr) -> str:
        if part in known:
            return known[part]
        match part:
            case Const(value):
                return syntax.number(value)
            case Affine(terms, constant):
                return affine_text(
                    [(tight(atom), size_text(scale)) for atom, scale in terms], size_text(constant)
                )
            case Division(position, divisor, remainder):
                function = "remainder" if remainder else "floor_div"
                return f"numbers.{function}({text(position)}, {size_text(divisor)})"
            case Load(value):
                return f"numbers.held_by({memory(value)})"
            case Convert(operand, target):
                truncates = target == torch.int64 and operand.dtype.is_floating_point
                return f"{'numbers.to_integer' if truncates else _PYTHON_TYPES[target]}({text(operand)})"
            case Guard() | Apply("where"):
                condition, then, otherwise = map(tight, part.children)
                return f"{then} if {condition} else {otherwise}"
            case Apply("neg", (operand,)):
                return f"-{tight(operand)}"
            case Apply("abs", (operand,)):
                return f"abs({text(operand)})"
            case Apply("not", (operand,)):
                return f"{'not ' if operand.dtype == torch.bool else '~'}{tight(operand)}"
            case Apply(function, arguments) if function in _CALLED:
                return f"numbers.{function}({', '.join(map(text, arguments))})"
            case Apply(function, arguments):
                return f" {INFIX[function]} ".join(map(tight, arguments))
        raise TypeError(f"the host cannot evaluate {type(part).__name__}")

    def tight(part: Expr) -> str:
        return bracketed(text(part))

    return text(expr)

"""Gives a variable to the result of the call that a statement starts with.

Only a variable can hold values of different kinds, so `a, b = f(x)` and `y = f(x).sum()` are split in two.
"""

from __future__ import annotations

import ast
import itertools
from typing import Any

from latebind._control_flow.source import syntax

# The field of each kind of node that Python evaluates first.
_EVALUATED_FIRST: dict[type, str] = {
    **dict.fromkeys((ast.Assign, ast.Attribute, ast.Expr, ast.Return, ast.Subscript), "value"),
    ast.BinOp: "left",
    ast.Call: "func",
}


def name_results(function: Any) -> None:
    _Namer().generic_visit(function)


class _Namer(ast.NodeTransformer):
    def __init__(self) -> None:
        self.numbers = itertools.count()

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.expr | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if type(node) not in _EVALUATED_FIRST:
            return self.generic_visit(node)
        owner = node
        while field := _EVALUATED_FIRST.get(type(owner)):
            first = getattr(owner, field)
            if isinstance(first, ast.Call) and not (owner is node and _only_stores(node)):
                name = f"latebind_result_{next(self.numbers)}"
                setattr(owner, field, syntax.expression(name, first))
                (earlier,) = syntax.statements(f"{name} = CALL", node, CALL=first)
                return [*self.visit(earlier), node, *syntax.statements(f"del {name}", node)]
            owner = first
        return [node]


def _only_stores(node: Any) -> bool:
    if isinstance(node, ast.Assign):
        return all(isinstance(target, ast.Name) for target in node.targets)
    return isinstance(node, ast.Return)

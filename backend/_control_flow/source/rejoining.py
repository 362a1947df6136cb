"""Makes the paths of a branch rejoin at the end of its block, by copying what follows it into both sides.

That serves a branch which leaves an object in states that no single one can stand for, if the object is of
no use by then. A loop gets such a branch around it, on whether it takes a step, so that its first step can be
unrolled.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence
from typing import Any

from latebind._control_flow.source import syntax
from latebind._control_flow.source.definitions import parameters

_NESTED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
# Not loops, whose next step may read anything.
_BLOCKS = (ast.If, ast.With, ast.Try, ast.ExceptHandler)


class LastIf(ast.If):
    """An `if` that ends its block. Each side sets the variables that nothing reads later to None."""


def can_defer(function: Any, line: int) -> bool:
    if isinstance(function, ast.Lambda) or syntax.suspends(*function.body):
        return False
    return any(_holds(node, [line]) for node in function.body)


def defer(function: Any, lines: Collection[int], variables: Collection[str], runtime: ast.expr) -> None:
    """Changes a function in place. `lines` are those on which the branches and loops start."""
    scopes = (node for node in syntax.own_nodes(function.body) if isinstance(node, _NESTED))
    kept = {*_names_in([*scopes]), *parameters(function)[:1]}  # `super()` reads the first parameter.
    function.body = _Deferrer(lines, runtime).block(function.body, {*variables} - kept)


def _holds(node: ast.AST, lines: Collection[int]) -> bool:
    if isinstance(node, ast.If | ast.For | ast.While) and node.lineno in lines:
        return True
    return isinstance(node, _BLOCKS) and any(_holds(each, lines) for each in ast.iter_child_nodes(node))


def _names_in(nodes: Sequence[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _copies(body: Sequence[ast.AST]) -> list[Any]:
    return [syntax.copy_of(node) for node in body]


class _Deferrer:
    def __init__(self, lines: Collection[int], runtime: ast.expr) -> None:
        self.lines, self.runtime = lines, runtime

    def block(self, body: list[Any], dead: set[str]) -> list[Any]:
        """`dead` has the variables that nothing reads after this block."""
        for position, node in enumerate(body):
            if not _holds(node, self.lines):
                continue
            before, rest = body[:position], body[position + 1 :]
            if isinstance(node, ast.If):
                otherwise = self._copy(node.orelse + rest, dead)  # before `rest` is changed
                then = self.block(node.body + rest, dead)
                return [*before, _last_if(node.test, then, otherwise, dead, node)]
            if isinstance(node, ast.For | ast.While):
                return before + self._split_loop(node, rest, dead)
            self._look_inside(node, dead - _names_in(rest))
        return body

    def _copy(self, body: Sequence[ast.AST], dead: set[str]) -> list[Any]:
        return self.block(_copies(body), dead)

    def _look_inside(self, node: Any, dead: set[str]) -> None:
        parts = [*ast.iter_child_nodes(node)]
        for name in ("body", "orelse", "finalbody"):
            if inner := getattr(node, name, None):
                others = [part for part in parts if part not in inner]
                setattr(node, name, self.block(inner, dead - _names_in(others)))
        for handler in getattr(node, "handlers", ()):
            self._look_inside(handler, dead - _names_in(node.finalbody))

    def _split_loop(self, node: ast.For | ast.While, rest: list[Any], dead: set[str]) -> list[Any]:
        skipped, name = self._copy(node.orelse + rest, dead), f"latebind_loop_{node.lineno}"
        if isinstance(node, ast.For):
            start = syntax.statements(f"{name} = ITEMS", node, ITEMS=node.iter)
            test = syntax.expression(f"RUNTIME.may_have_items({name})", node, RUNTIME=self.runtime)
            node.iter = syntax.expression(name, node)
        else:  # The test is not made twice before the first step.
            start, (test,) = syntax.statements(f"{name} = True", node), _copies([node.test])
            node.test = syntax.expression(f"{name} or TEST", node, TEST=node.test)
            node.body[:0] = syntax.statements(f"{name} = False", node)
        return [*start, _last_if(test, [node, *self.block(rest, dead)], skipped, dead | {name}, node)]


def _last_if(test: ast.expr, then: list[Any], otherwise: list[Any], dead: set[str], at: ast.AST) -> LastIf:
    clearing = " = ".join([*sorted(dead), "None"])
    sides = [side + syntax.statements(clearing, at) for side in (then, otherwise)]
    return ast.copy_location(LastIf(test, *sides), at)

"""Moves the straight runs of statements in and around a function's loops into nested functions.

Dynamo cannot resume inside a loop, so a graph break there leaves the whole loop in eager. It can compile
these functions, each by itself, while the loops that call them stay Python's.
"""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Sequence
from typing import Any

from latebind._control_flow.source import syntax, usage
from latebind._control_flow.source.definitions import parameters
from latebind._control_flow.source.rewriting import BLOCK_PREFIX

_EXIT = "latebind_exit_"
# A nested function would see other variables than these look for.
_INTROSPECTION = frozenset({"_getframe", "currentframe", "eval", "exec", "locals", "vars"})
# Dynamo guards on the length of a list that grows, and would compile each step anew.
_GROWING = frozenset({"add", "append", "extend"})


def can_outline(function: ast.AST | None, line: int) -> bool:
    """Whether the line is in one of the function's own loops, and its meaning would not change."""
    if not isinstance(function, ast.FunctionDef) or syntax.suspends(*function.body):
        return False
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(function)}
    loops = (node for node in syntax.own_nodes(function.body) if isinstance(node, syntax.LOOPS))
    return names.isdisjoint(_INTROSPECTION) and any(x.lineno <= line <= (x.end_lineno or 0) for x in loops)


def outline(function: ast.FunctionDef, line: int) -> None:
    """Changes it in place. The loops that end before the line stay inside the runs of statements."""
    _Outliner(function, line).rewrite()


class _Outliner:
    def __init__(self, function: ast.FunctionDef, line: int) -> None:
        self._function, self._line, self._numbers = function, line, itertools.count()
        self._globals, self._nonlocals = (
            syntax.declared(function.body, x) for x in (ast.Global, ast.Nonlocal)
        )
        self._uses = _uses(function.body) + collections.Counter([*parameters(function), *self._nonlocals])

    def rewrite(self) -> None:
        function = self._function
        variables = syntax.bound_names(function.body) - self._globals - self._nonlocals
        body = [_Movable(parameters(function)).visit(node) for node in function.body]
        # The variables must be this function's, though only its blocks may assign to them.
        owned = f"if False: {' = '.join(sorted({*variables, _EXIT}))} = None"
        text = f"{self._declarations(self._nonlocals)}\n{owned}\nBODY"
        function.body = syntax.statements(text, function, BODY=self._block(body))

    def _declarations(self, nonlocals: set[str]) -> str:
        listed = (("global", self._globals), ("nonlocal", nonlocals))
        return "; ".join(f"{kind} {', '.join(sorted(names))}" for kind, names in listed if names) or "pass"

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for stays, group in itertools.groupby(body, self._stays):
            run = list(group)
            result += map(self._with_blocks_outlined, run) if stays else self._as_call(run)
        return result

    def _stays(self, node: ast.stmt) -> bool:
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            return usage.is_log_call(call) or getattr(call.func, "attr", None) in _GROWING
        loops = (each for each in syntax.own_nodes([node]) if isinstance(each, syntax.LOOPS))
        inner = (each for each in syntax.own_nodes([node]) if isinstance(each, ast.Expr) and each is not node)
        return any((loop.end_lineno or 0) >= self._line for loop in loops) or (
            not syntax.contains([node], *syntax.LOOPS) and any(map(self._stays, inner))
        )

    def _with_blocks_outlined(self, node: Any) -> Any:
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, name, self._block(value))
            elif (
                isinstance(value, list) and value and isinstance(value[0], ast.ExceptHandler | ast.match_case)
            ):
                setattr(node, name, list(map(self._with_blocks_outlined, value)))
        return node

    def _as_call(self, run: list[ast.stmt]) -> list[ast.stmt]:
        if not any(isinstance(x, ast.Call | ast.BinOp | ast.AugAssign) for x in syntax.own_nodes(run)):
            return run  # There is nothing to compile.
        name, exits = f"{BLOCK_PREFIX}{next(self._numbers)}", _Exits()
        shared = syntax.bound_names(run) - self._globals - self._temporaries(run)
        body = [exits.visit(node) for node in run]
        lines = [f"def {name}():", f" {self._declarations(shared)}", " BODY", f"{_EXIT} = {name}()"]
        for kind in sorted(exits.kinds):
            lines.append(
                f"if {_EXIT} and {_EXIT}[0] == {kind!r}: {kind} {f'{_EXIT}[1]' * (kind == 'return')}"
            )
        return syntax.statements("\n".join(lines), run[0], BODY=body)

    def _temporaries(self, run: Sequence[ast.stmt]) -> set[str]:
        """Those that the run sets before it reads them, and that nothing else uses. No graph returns them."""
        closures = [x for node in run for x in ast.walk(node) if isinstance(x, ast.Lambda | ast.FunctionDef)]
        found, seen, uses = set(), set(_uses(closures)), _uses(run)
        for node in run:
            if isinstance(node, ast.Assign):
                found |= syntax.bound_names(node.targets) - seen - set(_uses([node.value]))
            seen |= set(_uses([node]))
        return {name for name in found if uses[name] == self._uses[name]}


def _uses(nodes: Sequence[ast.AST]) -> collections.Counter[str]:
    return collections.Counter(x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name))


class _InOwnScope(ast.NodeTransformer):
    def visit_FunctionDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef


class _Movable(_InOwnScope):
    """Rewrites the statements that would mean something else in a nested function."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self._parameters = parameters

    def visit_Global(self, node: ast.stmt) -> Any:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(plain, node))

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", None) == "super" and not node.args and self._parameters:
            return syntax.expression(f"super(__class__, {self._parameters[0]})", node)
        return self.generic_visit(node)


class _Exits(_InOwnScope):
    """Turns each way out of a run of statements into a `return` that names it."""

    def __init__(self) -> None:
        self.kinds: set[str] = set()
        self._is_in_loop = False

    def _leave(self, kind: str, node: ast.stmt, value: ast.expr | None = None) -> Any:
        self.kinds.add(kind)
        return syntax.statements(f"return {kind!r}, VALUE", node, VALUE=value or ast.Constant(None))[0]

    def visit_Return(self, node: ast.Return) -> Any:
        return self._leave("return", node, node.value)

    def visit_Break(self, node: ast.Break) -> Any:
        return node if self._is_in_loop else self._leave("break", node)

    def visit_Continue(self, node: ast.Continue) -> Any:
        return node if self._is_in_loop else self._leave("continue", node)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        was_in_loop, self._is_in_loop = self._is_in_loop, True
        node.body = [*map(self.visit, node.body)]
        self._is_in_loop = was_in_loop
        node.orelse = [*map(self.visit, node.orelse)]
        return node

    visit_While = visit_For

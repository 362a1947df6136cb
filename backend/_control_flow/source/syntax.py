"""Questions about a function's syntax tree, and a way to write new pieces of one."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and all inside them, apart from the insides of nested functions and classes."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):  # whose target is its own
            yield from own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in own_nodes(nodes))


def suspends(*nodes: ast.AST) -> bool:
    return contains(nodes, ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)


def bound_names(body: Sequence[ast.AST]) -> set[str]:
    names: set[str | None] = set()
    for node in own_nodes(body):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.MatchMapping)):
            names.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return {name for name in names if name}


def names_read_first(node: ast.stmt) -> set[str]:
    """Those that a statement reads itself, outside any block of statements that it holds."""
    inner = (ast.stmt, ast.ExceptHandler, ast.match_case)
    parts = (
        part
        for child in ast.iter_child_nodes(node)
        if not isinstance(child, inner)
        for part in ast.walk(child)
    )
    names = [part for part in parts if isinstance(part, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or isinstance(node, ast.AugAssign)}


def declared(body: Sequence[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(body) if isinstance(node, kind) for name in node.names}


def may_exit(node: ast.AST) -> bool:
    """Whether a statement can return, or break or continue a loop around it."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return True
    if isinstance(node, LOOPS):
        return contains([node], ast.Return) or any(map(may_exit, node.orelse))
    return not isinstance(node, _SCOPES) and any(map(may_exit, ast.iter_child_nodes(node)))


def always_exits(body: Sequence[ast.stmt]) -> bool:
    return any(
        isinstance(node, ast.Return | ast.Break | ast.Continue)
        or (isinstance(node, ast.If) and always_exits(node.body) and always_exits(node.orelse))
        for node in body
    )


def only_compares(node: ast.AST) -> bool:
    """Whether it is like `a < b` or `(a < b).any()`, which has no effect if these are numbers or tensors."""
    match node:
        case ast.Call(ast.Attribute(inner, "any" | "all"), [], []) | ast.UnaryOp(ast.Not(), inner):
            return only_compares(inner)
        case ast.Compare(left, [_], [right]):
            return all(isinstance(each, ast.Name | ast.Constant) for each in (left, right))
    return False


def copy_of(tree: ast.AST) -> ast.AST:
    """`copy.deepcopy` would exceed the recursion limit on a long `elif` chain."""
    nodes = list(ast.walk(tree))
    copies = {id(node): copy.copy(node) for node in nodes}
    for twin in copies.values():
        for name, value in ast.iter_fields(twin):
            is_list = isinstance(value, list)
            setattr(
                twin, name, [copies.get(id(x), x) for x in value] if is_list else copies.get(id(value), value)
            )
    return copies[id(tree)]


def statements(text: str, at: ast.AST, **holes: Any) -> list[Any]:
    """Parses `text` as if it stood on the line of `at`. Each hole replaces the name that it is keyed by."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = at.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return _Filler(holes).visit(tree).body


def expression(text: str, at: ast.AST, **holes: Any) -> Any:
    return statements(text, at, **holes)[0].value


class _Filler(ast.NodeTransformer):
    def __init__(self, holes: dict[str, Any]) -> None:
        self.holes = holes

    def visit_Name(self, node: ast.Name) -> Any:
        return self.holes.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        hole = self.holes.get(getattr(node.value, "id", ""))
        return hole if isinstance(hole, list) else self.generic_visit(node)

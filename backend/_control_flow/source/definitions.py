"""Finds the syntax tree of a running function."""

from __future__ import annotations

import ast
import functools
import linecache
import types
from typing import Any

Definition = ast.FunctionDef | ast.Lambda


def parse_file(file: str, namespace: dict[str, Any]) -> ast.Module | None:
    return _parse("".join(linecache.getlines(file, namespace)))


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text) if text else None
    except SyntaxError:
        return None


@functools.lru_cache(maxsize=32)
def try_statements(tree: ast.Module) -> list[ast.Try | ast.TryStar]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar)]


@functools.lru_cache(maxsize=32)
def functions_in(tree: ast.AST) -> list[Definition]:
    return [node for node in ast.walk(tree) if isinstance(node, Definition)]


def parameters(node: Definition | ast.AsyncFunctionDef) -> list[str]:
    args = node.args
    listed = (*args.posonlyargs, *args.args, *args.kwonlyargs, args.vararg, args.kwarg)
    return [each.arg for each in listed if each is not None]


def find_definition(code: types.CodeType, namespace: dict[str, Any]) -> Definition | None:
    tree = parse_file(code.co_filename, namespace)
    found: list[Any] = [node for node in functions_in(tree) if _defines(node, code)] if tree else []
    if len(found) > 1:  # lambdas on one line
        spans = [span for span in code.co_positions() if span[2] or span[3]]
        found = [node for node in found if all(_covers(node.body, span) for span in spans)]
    return found[-1] if found else None


def _defines(node: Any, code: types.CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno


def _covers(node: Any, span: Any) -> bool:
    first_line, last_line, first_column, last_column = span
    starts_inside = (node.lineno, node.col_offset) <= (first_line, first_column)
    return starts_inside and (last_line, last_column) <= (node.end_lineno, node.end_col_offset)

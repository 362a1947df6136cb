"""Tells text that is only shown to a person from text that the program goes on to use.

While tracing, a number from data prints as a symbol's name, such as `u0`. That will do for a log line or
an error's message, and for nothing else.
"""

from __future__ import annotations

import ast
import functools
import re
import types
from typing import NoReturn

import torch

from latebind._control_flow.source import definitions, syntax, usage
from latebind._control_flow.source.usage import Owner, can_convert
from latebind._tracer.interruptions import NeedsConversion, Refusal, asking_frame, entry_frame, program_frames

_FORMATTING_METHODS = (
    *(kind.__repr__.__code__ for kind in (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Tensor)),
    torch.Tensor.__format__.__code__,
)
# Calls that take a message or a label.
_LABELLED = re.compile(r"_check\w*|_assert\w*|record_function|range_push|set_description|set_postfix\w*")
_FORMATTING = "latebind._control_flow.runtime.formatting"
# The standard library's ways of formatting. Its other modules print.
_FORMATTERS = ("string", "pprint", "reprlib", "json", "dataclasses", "collections")


def formats_symbols(code: types.CodeType) -> bool:
    return any(code is each for each in _FORMATTING_METHODS)


def check_formatting(frame: types.FrameType) -> None:
    """`frame` is about to turn a symbolic number or a fake tensor into text."""
    caller = frame.f_back
    while caller is not None and str(caller.f_globals.get("__name__")).partition(".")[0] in _FORMATTERS:
        caller = caller.f_back
    is_program = caller is not None and usage.owner_of(caller.f_globals) is not Owner.SYSTEM
    # `formatting.py` may format an object whose own `__repr__` shows a number.
    if not is_program and (caller is None or caller.f_globals.get("__name__") != _FORMATTING):
        return
    value = frame.f_locals[frame.f_code.co_varnames[0]]
    if (isinstance(value, torch.Tensor) or value.node.expr.free_symbols) and not is_only_shown():
        convert_or_refuse()


def convert_or_refuse() -> NoReturn:
    frame = asking_frame()
    if frame is not None and can_convert(frame):
        raise NeedsConversion(frame)
    refuse()


def refuse() -> NoReturn:
    raise Refusal(
        "cannot export this use of a string that depends on data.",
        "It can be logged or raised. One that holds a single integer can also be a subscript, or a name for "
        "getattr. Otherwise, test the number itself, or return it and format it after the call.",
    )


def is_only_shown() -> bool:
    """Whether the text that the program is making now can only end in a message."""
    frame = next(program_frames(), None)
    while frame is not None and frame is not entry_frame.get():
        if usage.owner_of(frame.f_globals) is Owner.SYSTEM:
            if frame.f_globals.get("__name__") in ("logging", "warnings") or _LABELLED.fullmatch(
                frame.f_code.co_name
            ):
                return True
        elif (tree := definitions.parse_file(frame.f_code.co_filename, frame.f_globals)) is not None:
            fate = _fate_at(tree, frame.f_lineno)
            if fate is not None:
                return fate
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _fate_at(tree: ast.Module, line: int) -> bool | None:
    """True if the text made on this line is only shown, False if it is used, None if it is returned."""
    scope: ast.AST = tree
    statements = []
    for node in ast.walk(tree):  # outermost first
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or line):
            scope = node if isinstance(node, ast.FunctionDef) else scope
            if (
                any(x.lineno <= line <= (x.end_lineno or line) for x in _own_expressions(node))
                or node.lineno == line
            ):
                statements.append(node)
    return _worst([_fate(node, scope, set()) for node in statements if _may_format(node)] or [False])


def _own_expressions(node: ast.stmt) -> list[ast.expr]:
    children = (x.context_expr if isinstance(x, ast.withitem) else x for x in ast.iter_child_nodes(node))
    return [child for child in children if isinstance(child, ast.expr)]


def _may_format(node: ast.stmt) -> bool:
    """False for the `if a > b:` of a one-line `if a > b: print(a)`."""
    return not isinstance(node, ast.If) or syntax.contains([node.test], ast.Call, ast.JoinedStr, ast.Mod)


def _worst(fates: list[bool | None]) -> bool | None:
    return False if False in fates else None if None in fates else True


def _is_message_call(node: ast.AST) -> bool:
    name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return usage.is_log_call(node) or bool(_LABELLED.fullmatch(name))


def _fate(node: ast.stmt, scope: ast.AST, seen: set[str]) -> bool | None:
    if isinstance(node, ast.Raise):
        return True
    if isinstance(node, ast.Assert):
        return not syntax.contains([node.test], ast.JoinedStr)
    if isinstance(node, ast.Return):
        return None
    if isinstance(node, ast.Expr | ast.With) and all(map(_is_message_call, _own_expressions(node))):
        return True
    if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) or isinstance(scope, ast.Module):
        return False
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = {getattr(target, "id", "") for target in targets}
    body = getattr(scope, "body", [])
    if "" in names or names & (syntax.declared(body, ast.Global) | syntax.declared(body, ast.Nonlocal)):
        return False
    new = names - seen
    seen |= new
    statements = (x for x in ast.walk(scope) if isinstance(x, ast.stmt))
    return _worst([_fate(x, scope, seen) for x in statements if syntax.names_read_first(x) & new])

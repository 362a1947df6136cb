"""Notices `isinstance(n, int)` and `type(x) is Tensor`, which only converted code answers as eager does."""

from __future__ import annotations

import ast
import inspect
import types
from typing import Any

import torch

from latebind._control_flow.source import definitions, usage
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._tracer.interruptions import COMPREHENSIONS, NeedsConversion, asking_frame

_NUMBER_TYPES = frozenset({"int", "float", "bool", "Integral", "Number", "Real"})
_TRACED_TYPES = frozenset({"int", "float", "bool", "Tensor"})
_GIVE_NUMBERS = frozenset({"shape", "size", "numel", "item", "len"})


class TypeTests:
    def __init__(self) -> None:
        self._operands: dict[types.CodeType, list[ast.expr]] = {}
        self._seen: set[types.CodeType] = set()

    def on_call(self, frame: types.FrameType) -> None:
        """The profiling hook sees no call of `type`, so a function that compares one is converted."""
        code = frame.f_code
        if "type" not in code.co_names or _TRACED_TYPES.isdisjoint(code.co_names) or code in self._seen:
            return
        self._seen.add(code)
        function = asking_frame()
        if (
            function
            and usage.owner_of(frame.f_globals) is not usage.Owner.SYSTEM
            and _compares_type(function)
        ):
            NeedsConversion(function)  # which registers itself

    def on_isinstance(self, frame: types.FrameType) -> None:
        """The profiling hook is not given the arguments, so each test in the function is looked at."""
        if _NUMBER_TYPES.isdisjoint(frame.f_code.co_names):
            return
        if usage.owner_of(frame.f_globals) is usage.Owner.SYSTEM:
            return
        function = frame
        while function.f_code.co_name in COMPREHENSIONS and function.f_back:
            function = function.f_back
        if function.f_code not in self._operands:
            self._operands[function.f_code] = _operands_in(function)
        if any(_may_be_symbolic(operand, frame) for operand in self._operands[function.f_code]):
            self._operands[function.f_code] = []
            NeedsConversion(function)  # which registers itself


def _operands_in(frame: types.FrameType) -> list[ast.expr]:
    definition = usage.can_convert(frame) and definitions.find_definition(frame.f_code, frame.f_globals)
    operands = []
    for node in ast.walk(definition) if definition else ():
        match node:
            case ast.Call(ast.Name("isinstance"), [operand, kinds]) if _names(kinds) & _NUMBER_TYPES:
                operands.append(operand)
    return operands


def _compares_type(frame: types.FrameType) -> bool:
    definition = usage.can_convert(frame) and definitions.find_definition(frame.f_code, frame.f_globals)
    for node in ast.walk(definition) if definition else ():
        match node:
            case ast.Compare(ast.Call(ast.Name("type")), _, [kinds]) if _names(kinds) & _TRACED_TYPES:
                return True
    return False


def _names(node: ast.AST) -> set[Any]:
    return {getattr(each, "id", None) or getattr(each, "attr", None) for each in ast.walk(node)}


def _may_be_symbolic(operand: ast.expr, frame: types.FrameType) -> bool:
    if isinstance(operand, ast.Name | ast.Attribute):
        return isinstance(_value(operand, frame), SYMBOLIC)
    if _names(operand) & _GIVE_NUMBERS:
        return True
    items: Any = _value(operand.value, frame) if isinstance(operand, ast.Subscript) else None
    if type(items) not in (list, tuple, torch.Size):
        items = dict.values(items) if isinstance(items, dict) else ()
    return any(isinstance(each, SYMBOLIC) for each in items)


def _value(node: ast.expr, frame: types.FrameType) -> Any:
    """None unless it can be read without running any of the program's code."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, frame), node.attr, None)
    return frame.f_locals.get(node.id) if isinstance(node, ast.Name) else None

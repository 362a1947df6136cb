"""Notes which attributes and globals a traced program may have read, from the functions that it calls.

An attribute counts as read on any object if a function that ran names it. Where a function computes the name,
the name is noted as it runs, or else all the attributes of the object count.
"""

from __future__ import annotations

import ast
import collections
import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from latebind._control_flow.runtime.variables import id_
from latebind._control_flow.source import definitions, usage
from latebind._control_flow.source.usage import Function
from latebind._tracer.interruptions import is_program_file

_MACHINERY = ("latebind", "mpmath", "numpy", "sympy", "torch")
_CONVERTED_LOOKUPS = "latebind._control_flow.runtime."
_BY_NAME = {getattr: "getattr", hasattr: "hasattr", vars: "vars", dir: "dir"}
# A function that names one of these may read any attribute of its variables.
_REFLECTION = frozenset({"__dict__", "__getattribute__", "__reduce_ex__", "__match_args__"})
_CALLED_FROM_C = ("backward", "forward", "setup_context")
# It reads `__dict__` only for its tables of parameters, buffers and modules, and it names those.
_MODULE_BASE = "torch.nn.modules.module"


@dataclass
class Reads:
    names: set[str] = field(default_factory=lambda: set(_CALLED_FROM_C))
    # The objects of which any attribute may have been read, by id. None if that goes for all objects.
    whole: dict[int, Any] | None = field(default_factory=dict)
    identified: dict[int, Any] = field(default_factory=dict)  # the objects whose `id` may have been taken
    functions: dict[tuple[int, int], Function] = field(default_factory=dict)  # those of the program

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code is id_.__code__:  # which converted code calls for `id`
            self.identified.update((id(x), x) for x in frame.f_locals.values())
        elif event == "call":
            function = Function(frame.f_code, frame.f_globals)
            if function.key not in self.functions and may_read_state(frame):
                self.functions[function.key] = function
                self.names |= _names(frame.f_code)
                if "attrgetter" in frame.f_code.co_names or "methodcaller" in frame.f_code.co_names:
                    self.whole = None
        elif event == "c_call" and (builtin := _by_name(argument)):
            self._on_lookup(frame, builtin)
        elif event == "c_call" and (argument is id or argument is hash) and is_programs(frame):
            self.identified.update((id(x), x) for x in _variables(frame))
        elif event == "return" and _is_reflective(frame):
            self._note_variables(frame)

    def _on_lookup(self, frame: types.FrameType, builtin: str) -> None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_CONVERTED_LOOKUPS) or module == _MODULE_BASE:
            self.names.update(x for x in frame.f_locals.values() if type(x) is str)
        elif may_read_state(frame):
            tree = definitions.parse_file(frame.f_code.co_filename, frame.f_globals)
            calls = _lookups(tree).get((builtin, frame.f_lineno), []) if tree else []
            for call in calls:
                self._note_call(call, frame)
            if not calls:  # It has no source, or calls the built-in by another name.
                self._note_variables(frame)

    def _note_call(self, call: ast.Call, frame: types.FrameType) -> None:
        owner, name = (_evaluated(call.args[n], frame) if n < len(call.args) else None for n in (0, 1))
        if type(name) is str:
            self.names.add(name)
        elif owner is not None and self.whole is not None:
            self.whole[id(owner)] = owner
        elif call.args:
            self.whole = None

    def _note_variables(self, frame: types.FrameType) -> None:
        held = _variables(frame)
        self.names.update(x for x in held if type(x) is str)
        if self.whole is not None:
            self.whole.update((id(x), x) for x in held)

    def names_read_of(self, owner: Any) -> set[str] | None:
        """None stands for all."""
        return None if self.whole is None or id(owner) in self.whole else self.names


def _by_name(builtin: Any) -> str | None:
    return _BY_NAME.get(builtin) if getattr(builtin, "__module__", None) == "builtins" else None


def _is_reflective(frame: types.FrameType) -> bool:
    if _REFLECTION.isdisjoint(frame.f_code.co_names):
        return False
    return may_read_state(frame) and frame.f_globals.get("__name__") != _MODULE_BASE


def _variables(frame: types.FrameType) -> list[Any]:
    """With those of their attributes that the function names."""
    values = list(frame.f_locals.values())
    tables = map(_attributes, values)
    return [*values, *(table[name] for table in tables for name in frame.f_code.co_names if name in table)]


def _attributes(value: Any) -> Any:
    has_dict = type(value).__dictoffset__ and not isinstance(value, type)
    return object.__getattribute__(value, "__dict__") if has_dict else {}


def is_programs(frame: types.FrameType) -> bool:
    """As against one of Python's own library, or of what tracing runs on."""
    return is_program_file(frame.f_code.co_filename) and may_read_state(frame)


def may_read_state(frame: types.FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _MACHINERY or (package == "torch" and is_program_file(frame.f_code.co_filename))


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    """A class pattern keeps the names of its attributes in a tuple."""
    in_tuples = (x for each in code.co_consts if type(each) is tuple for x in each if type(x) is str)
    return usage.names_in(code).union(in_tuples)


@functools.lru_cache(maxsize=4096)
def globals_named(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))


@functools.lru_cache(maxsize=32)
def _lookups(tree: ast.Module) -> dict[tuple[str, int], list[ast.Call]]:
    """The calls of `getattr` and its like, by the function's name and each of their lines."""
    found = collections.defaultdict(list)
    for node in _calls(tree):
        if isinstance(node.func, ast.Name) and node.func.id in _BY_NAME.values():
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[node.func.id, line].append(node)
    return found


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _evaluated(expression: ast.expr, frame: types.FrameType) -> Any:
    """None if that would repeat a call, or fails, as it may in a part of the line that has not run."""
    if isinstance(expression, ast.Constant):
        return expression.value
    if any(isinstance(node, ast.Call | ast.NamedExpr | ast.Starred) for node in ast.walk(expression)):
        return None
    try:
        return eval(compile(ast.Expression(expression), "<lookup>", "eval"), frame.f_globals, frame.f_locals)
    except Exception:
        return None

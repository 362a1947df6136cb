"""Finds out whether a function keeps a time limit, as in `if time.time() - start > limit: break`.

Dynamo compiles as a function runs, so the function would count the seconds of compiling and give up early.
"""

from __future__ import annotations

import dis
import itertools
import time
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, CodeType
from typing import Any

_ORDERINGS = ("<", "<=", ">", ">=")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF")


def line_of_time_limit(code: CodeType, names: Mapping[str, Any]) -> int | None:
    """The first line that compares a clock's reading, or a variable computed from one."""
    instructions = list(dis.get_instructions(code))
    readings = [each for each in instructions if _names_a_clock(each, names)]
    timed: set[str] = set()
    while readings and (more := _variables_from(readings, instructions) - timed):
        timed |= more
        loads = (each for each in instructions if each.opname.startswith(_VARIABLE_LOADS))
        readings += [each for each in loads if more.intersection(_variables(each))]
    comparisons = (each for each in instructions if each.opname == "COMPARE_OP" and each.argval in _ORDERINGS)
    found = next((each for each in comparisons if _contains_any(each, readings)), None)
    return found.positions.lineno if found and found.positions else None


def _names_a_clock(instruction: dis.Instruction, names: Mapping[str, Any]) -> bool:
    if instruction.opname == "LOAD_GLOBAL":
        value = names.get(instruction.argval)
        return value is time or (isinstance(value, BuiltinFunctionType) and value.__self__ is time)
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.argval in ("now", "utcnow", "default_timer")
    return (instruction.opname, instruction.argval) == ("IMPORT_NAME", "time")


def _variables_from(readings: Sequence[dis.Instruction], instructions: Sequence[dis.Instruction]) -> set[str]:
    """The variables that are assigned an expression with one of these readings in it."""
    return {
        _variables(store)[0]
        for value, store in itertools.pairwise(instructions)
        if store.opname.startswith(_VARIABLE_STORES) and _contains_any(value, readings)
    }


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may stand for two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _contains_any(expression: dis.Instruction, parts: Sequence[dis.Instruction]) -> bool:
    """The last instruction of an expression has the source position of the whole expression."""
    start, end = _span(expression)
    return any(start <= first and last <= end for first, last in map(_span, parts))


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first_line, last_line, first_column, last_column = (n or 0 for n in instruction.positions or (0,) * 4)
    return (first_line, first_column), (last_line, last_column)

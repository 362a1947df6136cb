"""Keeps Dynamo from compiling again whenever a resized image happens to fill its padded batch.

PyTorch asks that only to note whether a slice is contiguous. "No" is always safe, and needs no guard.
"""

from __future__ import annotations

import linecache
import sys
import types
from typing import Any

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes.abbreviations import Abbreviation
from latebind.lowering.torch_private import without_stride_floors

_LAYOUT_TESTS = ("check_contiguous_sizes_strides", "_is_non_overlapping_and_dense_or_false")
_DEPTH = 6  # how far below such a test its guard is evaluated


def install() -> None:
    intercept(SymNode, "guard_bool", _from_cpp)
    intercept(SymNode, "guard_or_false", _from_cpp)
    intercept(SymNode, "guard_or_true", _from_cpp)
    intercept(ShapeEnv, "evaluate_sym_node", _from_python)


def _is_coincidence(guard: Any) -> bool:
    if not (isinstance(guard, sympy.Eq | sympy.Ne) and guard.has(Abbreviation)):
        return False
    first, second = map(without_stride_floors, guard.args)
    return bool(first.free_symbols and second.free_symbols) and sympy.expand(first - second) != 0


def _from_cpp(original: Hook, guard: SymNode, file: str, line: int) -> bool:
    if _is_coincidence(guard.expr) and (file.endswith("Contiguity.h") or _tests_overlap(sys._getframe(2))):
        return isinstance(guard.expr, sympy.Ne)
    return original(guard, file, line)


def _tests_overlap(caller: types.FrameType) -> bool:
    return "_debug_has_internal_overlap(" in linecache.getline(caller.f_code.co_filename, caller.f_lineno)


def _from_python(original: Hook, shape_env: ShapeEnv, guard: SymNode, *args: Any, **kwargs: Any) -> Any:
    callers = (sys._getframe(depth).f_code.co_name for depth in range(1, _DEPTH + 1))
    if _is_coincidence(guard.expr) and any(name in _LAYOUT_TESTS for name in callers):
        return sympy.sympify(isinstance(guard.expr, sympy.Ne))
    return original(shape_env, guard, *args, **kwargs)

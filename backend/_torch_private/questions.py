"""What happens when PyTorch asks about a late size, or asserts something of one.

Inside the shape function of an operator that stays in the graph, neither matters: the operator decides
and checks for itself when the program runs, and its result is checked against the traced shape. A
decomposition replaces its operator, so what it asserts has to enter the graph.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from latebind._torch_private.gate import Hook, intercept
from latebind._torch_private.symbols import UnansweredQuestion, is_late, require, substitute

# Large, and divisible by every small number: no operator treats it specially.
_ORDINARY_SIZE = 5040
# These gradient formulas ask only to skip work or choose a layout. Their general path serves every size.
_FORMULAS_WITH_SHORTCUTS = frozenset(
    f"{name}Backward" for name in ("Addmm", "Cummax", "Cummin", "Cumsum", "Logcumsumexp", "Mm")
)


class Scope(enum.Enum):
    PROGRAM = enum.auto()
    SHAPE_FUNCTION = enum.auto()
    DECOMPOSITION = enum.auto()


_scope: ContextVar[Scope] = ContextVar("latebind_scope", default=Scope.PROGRAM)


@contextlib.contextmanager
def inside(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def install() -> None:
    intercept(ShapeEnv, "evaluate_expr", _evaluate)
    intercept(SymNode, "expect_true", _expect_true)


def _evaluate(original: Hook, shape_env: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(shape_env, question, *args, **kwargs)
    except UnansweredQuestion:
        if _scope.get() is Scope.SHAPE_FUNCTION or _is_choosing_a_shortcut():
            answer = substitute(shape_env, question, lambda _, is_late: _ORDINARY_SIZE if is_late else None)
            if isinstance(answer, sympy.logic.boolalg.BooleanAtom):
                return answer
        raise


def _is_choosing_a_shortcut() -> bool:
    step = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return step is not None and step.name().rstrip("0123456789") in _FORMULAS_WITH_SHORTCUTS


def _expect_true(original: Hook, claim: SymNode, *location: Any) -> bool:
    scope = _scope.get()
    if scope is not Scope.PROGRAM and is_late(torch.SymBool(claim)):
        if scope is Scope.DECOMPOSITION:
            require(torch.SymBool(claim), f"an operator's sizes must satisfy {claim.expr}")
        if not _defines_a_shape(claim.expr):
            return True
    return original(claim, *location)


def _defines_a_shape(claim: Any) -> bool:
    """Tracing cannot go on without knowing that sizes are equal, or that a number is not negative."""
    if isinstance(claim, sympy.And):
        return all(map(_defines_a_shape, claim.args))
    return isinstance(claim, sympy.Eq) or (isinstance(claim, (sympy.Ge, sympy.Le)) and claim.lts == 0)

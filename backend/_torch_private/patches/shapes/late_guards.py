"""What happens when PyTorch guards on a late size, or asserts something of one.

Inside the shape function of an operator that stays in the graph, neither matters: the operator decides
and checks for itself when the program runs, and its result is checked against the traced shape. A
decomposition replaces its operator, so what it asserts has to enter the graph. What a branch asserts
of a size from outside holds only if the branch runs, so tracing must not learn it.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.symbols import is_late, require, substitute

# Large, and divisible by every small number: no operator treats it specially.
_ORDINARY_SIZE = 5040
# These gradient formulas ask only to skip work or choose a layout. Their general path serves every size.
_FORMULAS_WITH_SHORTCUTS = frozenset(
    f"{name}Backward"
    for name in (
        "Addmm",
        "Cummax",
        "Cummin",
        "Cumsum",
        "Embedding",
        "LinalgDet",
        "LinalgPinv",
        "Logcumsumexp",
        "Mm",
    )
)
# This one compares rows with columns only to choose the cheaper order for its products.
_FORMULA_WITH_TWO_ORDERS = "LinalgPinvBackward"


class Stage(enum.Enum):
    """Whose code is being traced."""

    PROGRAM = enum.auto()
    SHAPE_FUNCTION = enum.auto()
    DECOMPOSITION = enum.auto()


_stage: ContextVar[Stage] = ContextVar("latebind_stage", default=Stage.PROGRAM)
_outer_symbols: ContextVar[frozenset[Any] | None] = ContextVar("latebind_outer_symbols", default=None)
_guard_on: ContextVar[Callable[[Any], bool] | None] = ContextVar("latebind_guard_on", default=None)
_is_asking_nothing: ContextVar[bool] = ContextVar("latebind_is_asking_nothing", default=False)


class GuardAsked(RuntimeError):
    """Under `asking_nothing`."""


@contextlib.contextmanager
def asking_nothing() -> Iterator[None]:
    """For a trial, in which no guard may fix a size or have a function converted."""
    token = _is_asking_nothing.set(True)
    try:
        yield
    finally:
        _is_asking_nothing.reset(token)


def before_asking() -> None:
    if _is_asking_nothing.get():
        raise GuardAsked


@contextlib.contextmanager
def preferring_guards(guard_on: Callable[[Any], bool]) -> Iterator[None]:
    """`guard_on(claim)` says whether the caller will check the claim before each call."""
    token = _guard_on.set(guard_on)
    try:
        yield
    finally:
        _guard_on.reset(token)


@contextlib.contextmanager
def inside(stage: Stage) -> Iterator[None]:
    token = _stage.set(stage)
    try:
        yield
    finally:
        _stage.reset(token)


@contextlib.contextmanager
def inside_region() -> Iterator[None]:
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    token = _outer_symbols.set(frozenset(shape_env.var_to_range) if shape_env else frozenset())
    try:
        yield
    finally:
        _outer_symbols.reset(token)


def current_stage() -> Stage:
    return _stage.get()


def is_inside_region() -> bool:
    return _outer_symbols.get() is not None


def install() -> None:
    intercept(SymNode, "expect_true", _expect_true)


def harmless_value(shape_env: ShapeEnv, guard: Any) -> Any:
    """The value of a guard at an ordinary size, where any value would serve. None elsewhere."""
    if _stage.get() is not Stage.SHAPE_FUNCTION:
        if (formula := _running_formula()) == _FORMULA_WITH_TWO_ORDERS and isinstance(
            guard, sympy.Le | sympy.Ge
        ):
            return sympy.false
        return _general_case(guard) if formula in _FORMULAS_WITH_SHORTCUTS else None
    if isinstance(guard, sympy.Lt) and guard.rhs == 0:  # A size such as `9 - count` is not negative either.
        return sympy.false
    value = substitute(shape_env, guard, lambda _, is_late: _ORDINARY_SIZE if is_late else None)
    return value if isinstance(value, sympy.logic.boolalg.BooleanAtom) else None


def _general_case(guard: Any) -> Any:
    """A size equals nothing in particular, and is above any constant.

    No value for the symbols would do, since it may make a size such as `n - count` or `count % 5` zero.
    """
    if isinstance(guard, sympy.Eq | sympy.Ne):
        return sympy.sympify(isinstance(guard, sympy.Ne))
    if isinstance(guard, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
        return sympy.true if guard.lts.is_number else sympy.false if guard.gts.is_number else None
    if isinstance(guard, sympy.And | sympy.Or | sympy.Not):
        values = [_general_case(each) for each in guard.args]
        return None if None in values else guard.func(*values)
    return None


def _running_formula() -> str | None:
    step = torch._C._current_autograd_node()
    return None if step is None else step.name().rstrip("0123456789")


def _expect_true(original: Hook, claim: SymNode, *location: Any) -> bool:
    stage, condition = _stage.get(), torch.SymBool(claim)
    if (guard_on := _guard_on.get()) is not None and guard_on(claim.expr):
        return True
    if not is_late(condition) or (stage is Stage.PROGRAM and not is_inside_region()):
        return original(claim, *location)
    is_conditional = not (_outer_symbols.get() or frozenset()).isdisjoint(free_unbacked_symbols(condition))
    if stage is Stage.DECOMPOSITION or (stage is Stage.PROGRAM and is_conditional):
        require(condition, f"the sizes of an operation must satisfy {claim.expr}")
    if is_conditional or not (stage is Stage.PROGRAM or _defines_a_shape(claim.expr)):
        return True
    return original(claim, *location)


def _defines_a_shape(claim: Any) -> bool:
    """Tracing cannot go on without knowing that sizes are equal, or that a number is not negative."""
    if isinstance(claim, sympy.And):
        return all(map(_defines_a_shape, claim.args))
    return isinstance(claim, sympy.Eq) or (isinstance(claim, (sympy.Ge, sympy.Le)) and claim.lts == 0)

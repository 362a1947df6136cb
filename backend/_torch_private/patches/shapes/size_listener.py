"""Tells export of each guard on a symbolic number that PyTorch cannot decide, and of each assertion."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch import SymFloat, SymInt
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from latebind._torch_private.patches.gate import Hook, intercept
from latebind._torch_private.patches.shapes import abbreviations, late_guards
from latebind._torch_private.symbols import Size, UndecidedGuard


class Listener(Protocol):
    def resolve(self, guard: Any) -> Any:
        """The value of a sympy expression that PyTorch could not find, or None."""

    def broadcast(self, first: Any, second: Any) -> None:
        """Two symbolic sizes are about to be broadcast together."""

    def computed(self, integer: SymInt) -> SymInt:
        """Takes the result of rounding, or of `min` or `max`, and may give another name for it."""

    def renamed(self, number: SymFloat) -> SymFloat:
        """A new symbol that stands for this float."""

    def dividing(self, divisor: SymInt | SymFloat) -> None:
        """Python is about to divide by a number that depends on data."""

    def asserted(self, claim: Any, learn: Callable[[], bool]) -> bool:
        """`learn()` makes PyTorch take the claim for true."""


_listener: ContextVar[Listener | None] = ContextVar("latebind_size_listener", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def note_broadcast(first: Size, second: Size) -> None:
    listener = _listener.get()
    if listener is not None and isinstance(first, SymInt) and isinstance(second, SymInt):
        listener.broadcast(first.node.expr, second.node.expr)


def note_division(divisor: SymInt | SymFloat) -> None:
    if (listener := _listener.get()) is not None:
        listener.dividing(divisor)


def is_listening() -> bool:
    return _listener.get() is not None


def renamed_float(number: SymFloat) -> SymFloat:
    """The same float under a new symbol, in place of its formula."""
    if (listener := _listener.get()) is not None:
        return listener.renamed(number)
    shape_env: Any = number.node.shape_env
    with shape_env.ignore_fresh_unbacked_symbols():
        return shape_env.create_unbacked_symfloat()


def install() -> None:
    abbreviations.install()
    intercept(ShapeEnv, "evaluate_expr", _evaluate)
    intercept(ShapeEnv, "guard_or_defer_runtime_assert", _assert)
    for name in ("ceil", "floor", "round", "sym_ite", "sym_max", "sym_min", "trunc"):
        intercept(SymNode, name, _compute)


def _compute(original: Hook, *args: Any) -> SymNode:
    result, listener = original(*args), _listener.get()
    if result.pytype is not int:
        return result
    if listener is None:
        return abbreviations.abbreviated(abbreviations.without_floats(SymInt(result))).node
    if late_guards.current_stage() is late_guards.Stage.SHAPE_FUNCTION:
        return result
    return listener.computed(SymInt(result)).node


def _evaluate(original: Hook, shape_env: ShapeEnv, guard: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(shape_env, guard, *args, **kwargs)
    except UndecidedGuard:
        value, listener = late_guards.harmless_value(shape_env, guard), _listener.get()
        if value is None and listener and late_guards.current_stage() is late_guards.Stage.PROGRAM:
            late_guards.before_asking()
            value = listener.resolve(shape_env.replace(guard))
        if value is None:
            raise
        return value


def _assert(original: Hook, shape_env: ShapeEnv, claim: Any, *args: Any, **kwargs: Any) -> bool:
    learn = functools.partial(original, shape_env, claim, *args, **kwargs)
    listener = _listener.get()
    return learn() if listener is None else listener.asserted(claim, learn)

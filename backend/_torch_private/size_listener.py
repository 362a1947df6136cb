"""Tells export what the traced program asks about a symbolic number, and what it asserts of one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch import SymFloat, SymInt
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from latebind._torch_private import abbreviations, questions
from latebind._torch_private.gate import Hook, intercept
from latebind._torch_private.symbols import Size, UnansweredQuestion


class Listener(Protocol):
    def answer(self, question: Any) -> Any:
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
    install()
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


@functools.cache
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
    if questions._scope.get() is questions.Scope.SHAPE_FUNCTION:
        return result
    return listener.computed(SymInt(result)).node


def _evaluate(original: Hook, shape_env: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(shape_env, question, *args, **kwargs)
    except UnansweredQuestion:
        listener = _listener.get()
        if listener is None or questions._scope.get() is not questions.Scope.PROGRAM:
            raise
        if (answer := listener.answer(shape_env.replace(question))) is None:
            raise
        return answer


def _assert(original: Hook, shape_env: ShapeEnv, claim: Any, *args: Any, **kwargs: Any) -> bool:
    learn = functools.partial(original, shape_env, claim, *args, **kwargs)
    listener = _listener.get()
    return learn() if listener is None else listener.asserted(claim, learn)

"""Reading variables and testing values, in converted code."""

from __future__ import annotations

import functools
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor

from latebind._control_flow.merge.branching import assume, decide
from latebind._control_flow.merge.growing_list import GrowingList
from latebind._control_flow.merge.joining import Fork
from latebind._control_flow.objects import watching
from latebind._control_flow.runtime.arrays import Array, tensor_of
from latebind._control_flow.values import Conflict, Either, Missing, Partial
from latebind._torch_private.fake_tensors import SYMBOLIC
from latebind._tracer.interface import active
from latebind._tracer.interruptions import Disagreement, Refusal
from latebind.lowering.errors import Location


def is_traced(value: Any) -> bool:
    """Whether it is a number or a tensor whose value may be unknown."""
    return isinstance(value, SYMBOLIC) or (isinstance(value, Tensor | Array) and active.get(None) is not None)


def truth(value: Any) -> Any:
    """`bool(value)`, left symbolic where it depends on data."""
    if isinstance(value := tensor_of(value), GrowingList):
        value = value.size()
    elif isinstance(value, Tensor) and is_traced(value):
        value = active.get().test(value if value.dtype == torch.bool else value != 0)
    if not isinstance(value, SYMBOLIC):
        return bool(value)
    return decide(value if isinstance(value, torch.SymBool) else value != 0)


def negation(condition: Any) -> Any:
    return torch.sym_not(condition)


def settled(value: Any) -> Any:
    """The value on the current path, as far as that decides it."""
    while isinstance(value, Either) and isinstance(side := decide(value.condition), bool):
        value = value.first if side else value.second
    if isinstance(value, Partial) and value.otherwise is None:
        present = decide(value.present)
        return value if not isinstance(present, bool) else settled(value.value) if present else None
    return value


def fork_of(value: Any) -> Fork | None:
    """The test that would tell which kind of value this is, if that is still open."""
    value = settled(value)
    if isinstance(value, Either):
        return Fork(value.condition, value.conflict.origin)
    if isinstance(value, Partial):
        return Fork(value.present, None) if value.otherwise is None else fork_of(value.value)
    return None


def read(value: Any, name: str, rejects_none: bool = False, location: Location | None = None) -> Any:
    if not isinstance(value, Conflict | Either | Partial):
        return value
    value, subject = settled(value), name if " " in name else f"`{name}`"
    if isinstance(conflict := value.conflict if isinstance(value, Either) else value, Conflict):
        problem = f"which is {conflict.difference}, depending on the data tested at {conflict.origin}"
        raise Disagreement(f"cannot export {subject}, {problem}.", conflict.advice, location)
    if not isinstance(value, Partial):
        return value
    if value.otherwise is None and not rejects_none:
        raise Disagreement(
            f"cannot export {subject}, which is None or not, depending on data.",
            "Use it under `is not None`, or give it a tensor, such as an empty one, on every path.",
            location,
        )
    absent = "unbound" if value.otherwise is Missing.UNBOUND else "None"
    assume(value.present, f"`{name}` is {absent} for these inputs")
    return read(value.value, name, rejects_none, location)


def operand(value: Any, name: str) -> Any:
    return read(value, name, rejects_none=True)


def is_none(value: Any, name: str) -> Any:
    value = settled(value)
    while isinstance(value, Partial) and value.otherwise is Missing.UNBOUND:
        assume(value.present, f"`{name}` is unbound for these inputs")
        value = value.value
    return negation(value.present) if isinstance(value, Partial) else read(value, name) is None


def _holds_symbols(value: Any) -> bool:
    return type(value) in (tuple, list, torch.Size) and any(isinstance(item, SYMBOLIC) for item in value)


def is_(first: Any, second: Any) -> Any:
    watcher = watching.current.get()
    if watcher is None or not (watcher.aliases.is_joined(first) or watcher.aliases.is_joined(second)):
        return first is second
    tracer, answer = active.get(), watcher.aliases.same(first, second)
    if answer is None or not tracer.can_compute(answer):
        refuse_identity()
    return decide(tracer.number(answer))


def is_not(first: Any, second: Any) -> Any:
    return negation(is_(first, second))


def id_(value: Any) -> int:
    if (watcher := watching.current.get()) and watcher.aliases.is_shared(value):
        refuse_identity()
    return id(value)


def refuse_identity() -> NoReturn:
    raise Refusal(
        "cannot export this test of identity: which object this is depends on data.",
        "Set a flag where the variable is assigned, and test that.",
    )


def eq(first: Any, second: Any) -> Any:
    if isinstance(first, GrowingList) or isinstance(second, GrowingList):
        return first == second
    are_alike = any(isinstance(first, kind) and isinstance(second, kind) for kind in (tuple, list))
    if not (are_alike and (_holds_symbols(first) or _holds_symbols(second))):
        return first == second
    if len(first) != len(second):
        return False
    return functools.reduce(operator.and_, (truth(eq(*pair)) for pair in zip(first, second, strict=True)))


def ne(first: Any, second: Any) -> Any:
    is_symbolic = _holds_symbols(first) or _holds_symbols(second)
    return negation(truth(eq(first, second))) if is_symbolic else first != second


def contains(item: Any, container: Any) -> Any:
    if isinstance(container, GrowingList):
        container = container.stacked()
    if isinstance(container, Tensor) and is_traced(container):
        return truth((container == item).any())
    is_listed = isinstance(container, tuple | list | set | frozenset | range)
    if is_listed and (isinstance(item, SYMBOLIC) or _holds_symbols(container) or _is_scalar(item, container)):
        return functools.reduce(operator.or_, (truth(eq(item, each)) for each in container), False)
    return item in container


def _is_scalar(item: Any, container: Any) -> bool:
    return isinstance(item, Tensor) and is_traced(item) and all(isinstance(x, int | float) for x in container)


def lacks(item: Any, container: Any) -> Any:
    return negation(contains(item, container))


class _Named:
    def __init__(self, name: str) -> None:
        self.name = name

    def __format__(self, _: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"{{{self.name}}}"


def shown(value: Any, name: str) -> Any:
    """For an exception's message, which is written before the value is known."""
    return _Named(name) if is_traced(value) or _holds_symbols(value) else value

"""The table of forms: ways to trace a call that ask nothing about a late size.

A form returns NotImplemented to leave the call to the next form, and in the end to PyTorch.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from latebind._torch_private.builtins import no_torch_function
from latebind._torch_private.decompositions import OpOverload
from latebind._torch_private.jagged import is_jagged
from latebind._torch_private.schemas import operator_name
from latebind._torch_private.symbols import is_late, tree_leaves

Function = Callable[..., Any]
Condition = Callable[[list[Any]], bool]
F = TypeVar("F", bound=Function)


def jagged(arguments: list[Any]) -> bool:
    return any(map(is_jagged, arguments))


def dense(arguments: list[Any]) -> bool:
    return not jagged(arguments)


def late(arguments: list[Any]) -> bool:
    return dense(arguments) and is_late(*arguments)


def on_cuda(arguments: list[Any]) -> bool:
    return dense(arguments) and any(isinstance(x, torch.Tensor) and x.is_cuda for x in arguments)


def late_or_on_cuda(arguments: list[Any]) -> bool:
    return late(arguments) or on_cuda(arguments)


@dataclass(frozen=True)
class Form:
    function: Function
    applies: Condition

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies(tree_leaves((args, kwargs))):
            return NotImplemented
        try:
            inspect.signature(self.function).bind(*args, **kwargs)
        except TypeError:  # another overload of the same function
            return NotImplemented
        return self.function(*args, **kwargs)


# Replace a call of PyTorch's Python API, above autograd.
CALL_FORMS: dict[Function | str, list[Form]] = defaultdict(list)
# Give the result's shape for an ATen operator, which stays in the graph as it is.
SHAPE_RULES: dict[str, Function] = {}
# Stand in for Python functions that no call form can reach, as they have no `__torch_function__` protocol.
REPLACEMENTS: dict[Function | str, Function] = {}


def forms_of(function: Function) -> list[Function]:
    name = operator_name(function)
    named = [functools.partial(each, function) for each in CALL_FORMS.get(name, ())] if name else []
    return [*CALL_FORMS.get(function, ()), *named]


def as_pytorch_does(function: Function, *args: Any) -> Any:
    """For a form: call a function without sending that call through the table again."""
    with no_torch_function():
        return function(*args)


def function_variants(*names: str) -> list[Function]:
    """The functions `torch.name` and the methods `Tensor.name` that exist."""
    found = (getattr(owner, name, None) for name in names for owner in (torch, torch.Tensor))
    return [function for function in found if inspect.isroutine(function)]


def form(*targets: Function | str, when: Condition = late) -> Callable[[F], F]:
    """Register a call form for these functions. A name stands for its `function_variants`.

    One such as "library::name" is an operator that may not be loaded yet. Its form takes it first.
    """

    def register(function: F) -> F:
        for target in targets:
            is_name = isinstance(target, str) and "::" not in target
            for variant in function_variants(str(target)) if is_name else [target]:
                CALL_FORMS[variant].append(Form(function, when))
        return function

    return register


def shape_rule(*operators: OpOverload | str, when: Condition = late) -> Callable[[F], F]:
    """Register a shape rule. A name stands for an operator of a library that may not be loaded yet."""

    def register(function: F) -> F:
        for operator in operators:
            SHAPE_RULES[operator if isinstance(operator, str) else operator.name()] = Form(function, when)
        return function

    return register


def replaces(target: Function | str) -> Callable[[F], F]:
    """A dotted name stands for a function of a library that may not be loaded yet."""

    def register(function: F) -> F:
        REPLACEMENTS[target] = function
        return function

    return register

"""Gives us the first word on the shape of each ATen call that involves a late size."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from latebind._torch_private.gate import Hook, intercept
from latebind._torch_private.symbols import is_late, tree_leaves

ShapeRules = Mapping[OpOverload, Callable[..., Any]]


def install(rules: ShapeRules) -> None:
    def dispatch(
        original: Hook,
        mode: FakeTensorMode,
        op: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if op in rules and all(kind is FakeTensor for kind in types):
            with mode:
                result = rules[op](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return original(mode, op, types, args, kwargs)

    intercept(FakeTensorMode, "dispatch", dispatch)

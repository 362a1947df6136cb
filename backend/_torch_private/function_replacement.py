"""Makes Dynamo trace a function of ours in place of one of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

from latebind._torch_private.gate import Hook, intercept


def install(replacements: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    def call(original: Hook, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        is_python = isinstance(callee, UserFunctionVariable)
        replacement = replacements.get(callee.fn if is_python else callee.value)
        if replacement is None:
            return original(callee, translator, args, kwargs)
        bound = callee.self_args() if is_python else []
        return UserFunctionVariable(replacement).call_function(translator, [*bound, *args], kwargs)  # type: ignore[arg-type]

    intercept(UserFunctionVariable, "call_function", call)
    intercept(TorchInGraphFunctionVariable, "call_function", call)
